// An instance's labels and stored flows, from which the graph of a move is derived. See solver.h.
#pragma once

#include "custom_ops/expansion/edge_costs.h"
#include "custom_ops/expansion/label_costs.h"

namespace agriseg::expansion::AGRISEG_ISA {

constexpr int kMaxGroups = kMaxStride / kLanes;

template <class Graph, class Costs>
struct SolverState {
  SolverState(const Instance& instance, const Graph& graph)
      : instance(instance),
        graph(graph),
        costs(instance),
        stride(PadToLanes(instance.labels)),
        dual_limit(EstimateFlowLimit(instance)),
        labels(instance.nodes),
        has_duals(instance.edges),
        duals(instance.edges * stride) {}

  const float* GetUnary(size_t p) const { return instance.unary + p * instance.labels; }
  float* GetDuals(int edge) const { return &duals[edge * stride]; }

  struct EndpointLabels {
    int a, b;
  };
  EndpointLabels GetEndpointLabels(int p, Arc arc) const {
    return arc.forward ? EndpointLabels{labels[p], labels[arc.head]}
                       : EndpointLabels{labels[arc.head], labels[p]};
  }

  // Returns an edge's duals, or zeros. It selects by index, because a branch here is mispredicted half the
  // time.
  const float* GetDualsOrZeros(int edge) const {
    static constexpr float kZeros[kMaxStride] = {};
    const float* const rows[] = {kZeros, GetDuals(edge)};
    return rows[has_duals[edge]];
  }

  // Sets p's initial label, and returns whether that minimises its unary. Accepts invalid input.
  bool InitializeLabel(int p, int argmin) {
    if (!IsPresent(instance, p)) return labels[p] = kAbsent, true;
    const int initial_label = instance.initial ? instance.initial[p] : -1;
    const bool allowed =
        initial_label >= 0 && initial_label < instance.labels && GetUnary(p)[initial_label] < INFINITY;
    labels[p] = allowed ? initial_label : argmin;
    return !allowed || initial_label == argmin;
  }

  // An arc's allocation in a move. T is float for one α and Lanes for eight.
  template <class T>
  struct Allocation {
    T amount, maximum, both;  // The tail's allocation, its upper limit, and the total for both nodes.
  };

  // Returns a function from α to the arc's Allocation. kMetric assumes a metric table, which halves the work.
  template <class T, bool kMetric>
  auto MakeAllocationFunction(int p, Arc arc) const {
    static constexpr float kSigns[] = {-1, 1}, kDefaultFractions[2][2] = {{0.5f, 0.5f}, {1, 0}};
    const EndpointLabels endpoints = GetEndpointLabels(p, arc);
    const float* y = GetDualsOrZeros(arc.edge);
    const T current_dual = BroadcastAs<T>(y[endpoints.a]), sign = BroadcastAs<T>(kSigns[arc.forward]),
            default_fraction = BroadcastAs<T>(kDefaultFractions[has_duals[arc.edge]][arc.forward]);
    if constexpr (kMetric) {
      const float *from_tail = costs.GetRow(labels[p]), *from_head = costs.GetRow(labels[arc.head]);
      const T both = BroadcastAs<T>(-costs.template MixTables<float>(arc.edge, from_tail + labels[arc.head]));
      return [=, default_amount = both * default_fraction](int alpha) {
        const T unclamped = (LoadAs<T>(y + alpha) - current_dual) * sign + default_amount;
        const T head_only = costs.template MixTables<T>(arc.edge, from_tail + alpha);
        const bool same_label =
            Costs::kManyTables && from_tail == from_head;  // With few tables, a branch costs more.
        const T maximum =
            (same_label ? head_only : costs.template MixTables<T>(arc.edge, from_head + alpha)) + both;
        return Allocation<T>{Min(Max(unclamped, -head_only), maximum), maximum, both};
      };
    } else {
      return [=](int alpha) {
        const MoveCosts<T> move = costs.template GetMoveCosts<T>(arc.edge, endpoints.a, endpoints.b, alpha);
        if (Graph::kMayHaveSelfLoops && arc.head == p) return Allocation<T>{move.both, move.both, move.both};
        const T unclamped = (LoadAs<T>(y + alpha) - current_dual) * sign + move.both * default_fraction;
        const T high = arc.forward ? move.first : move.second,
                low = move.both - (arc.forward ? move.second : move.first);
        // If no allocation makes both capacities non-negative, the midpoint raises the two mixed costs
        // equally.
        const T middle = (low + high) * 0.5f, maximum = Max(high, middle);
        return Allocation<T>{Min(Max(unclamped, Min(low, middle)), maximum), maximum, move.both};
      };
    }
  }

  // A node's gain from switching to each label.
  template <int kGroups>
  struct Gains {
    explicit Gains(int stride) : amounts(stride), magnitudes(stride) {}

    LabelCosts<kGroups> amounts, magnitudes;  // A magnitude is the sum of the node's absolute allocations.

    // Bit i is set if the node gains by switching to α + i.
    unsigned GetPositiveMask(int alpha) {
      return GreaterMask(amounts[alpha], magnitudes[alpha] * kRelativeTolerance);
    }
  };

  // Returns whether p gains by switching to any label.
  template <bool kMetric, int kGroups>
  bool FindGains(int p, Gains<kGroups>& gains) const {
    const float* unary = GetUnary(p);
    gains.amounts.ForEach([&](Lanes& amount, int alpha) {
      const bool full = alpha + kLanes < kGroups * kLanes;
      amount = Broadcast(unary[labels[p]]) - LoadUpTo(unary + alpha, full ? kLanes : instance.labels - alpha);
      gains.magnitudes[alpha] = Broadcast(0);
    });
    graph.ForEachArc(p, [&](Arc arc) {
      const auto allocation_at = MakeAllocationFunction<Lanes, kMetric>(p, arc);
      gains.amounts.ForEach([&](Lanes& amount, int alpha) {
        const Lanes allocation = allocation_at(alpha).amount;
        amount = amount - allocation, gains.magnitudes[alpha] = gains.magnitudes[alpha] + Abs(allocation);
      });
    });
    unsigned any = 0;
    gains.amounts.ForEach([&](Lanes, int alpha) { any |= gains.GetPositiveMask(alpha); });
    return any;
  }

  // Sends a fraction of p's gains along an arc, for all labels at once and up to the capacities. Returns
  // whether any flow was sent.
  template <bool kMetric, int kGroups>
  bool PushFlow(int p, Arc arc, float fraction, Gains<kGroups>& gains) {
    const auto allocation_at = MakeAllocationFunction<Lanes, kMetric>(p, arc);
    float* y = GetDuals(arc.edge);
    Lanes sent = Broadcast(0), largest = Broadcast(0);
    gains.amounts.ForEach([&](Lanes& amount, int alpha) {
      const Allocation<Lanes> allocation = allocation_at(alpha);
      const Lanes next = Min(allocation.amount + Max(amount, Broadcast(0)) * fraction, allocation.maximum),
                  flow = next - allocation.amount;
      // The allocation for the first node's current label is 0.
      Store(y + alpha, arc.forward ? next : allocation.both - next);
      amount = amount - flow, gains.magnitudes[alpha] = gains.magnitudes[alpha] + flow;
      sent = Max(flow, sent), largest = Max(Max(Abs(next), Abs(allocation.both)), largest);
    });
    has_duals[arc.edge] = true;
    if (GreaterMask(largest, Broadcast(dual_limit))) lost_precision.store(true, std::memory_order_relaxed);
    return GreaterMask(sent, Broadcast(0));
  }

  // Returns p's gain from switching to α, and calls set_capacity(arc, capacity) on its arcs.
  template <bool kMetric, class SetCapacity>
  __attribute__((noinline, flatten)) float LoadNode(int p, int alpha, SetCapacity set_capacity) const {
    float gain = GetUnary(p)[labels[p]] - GetUnary(p)[alpha], magnitude = 0;
    graph.ForEachArc(p, [&](Arc arc) {
      const Allocation<float> allocation = MakeAllocationFunction<float, kMetric>(p, arc)(alpha);
      set_capacity(arc.index, allocation.maximum - allocation.amount);
      gain -= allocation.amount, magnitude += Abs(allocation.amount);
    });
    // The gain may overflow if a unary is near FLT_MAX, and a flow must be finite.
    return Abs(gain) > magnitude * kRelativeTolerance ? Min(gain, 1e38f) : 0;
  }

  // Records that the move to α sent `flow` along an arc from p.
  template <bool kMetric>
  __attribute__((noinline, flatten)) void StoreFlow(int p, Arc arc, int alpha, float flow) {
    const EndpointLabels endpoints = GetEndpointLabels(p, arc);
    const Allocation<float> allocation = MakeAllocationFunction<float, kMetric>(p, arc)(alpha);
    float* y = GetDuals(arc.edge);
    if (!has_duals[arc.edge]) {
      const auto allocation_at = MakeAllocationFunction<Lanes, kMetric>(p, arc);
      for (int label = 0; label < instance.labels; label += kLanes)
        Store(y + label, allocation_at(label).both * 0.5f);
      if (Abs(costs.GetCost(arc.edge, endpoints.a, endpoints.b)) > dual_limit)
        lost_precision.store(true, std::memory_order_relaxed);
      y[endpoints.a] = 0;
      has_duals[arc.edge] = true;
    }
    y[alpha] = y[endpoints.a] +
               (arc.forward ? allocation.amount + flow : allocation.both - (allocation.amount + flow));
    if (Max(Abs(y[alpha]), Abs(y[endpoints.a])) > dual_limit)
      lost_precision.store(true, std::memory_order_relaxed);
  }

  // Whether the energy, summed in double, decreases if each node q takes the label next(q). `changed` lists
  // the nodes whose label would change.
  template <class GetNextLabel>
  __attribute__((flatten)) bool LowersEnergy(const std::vector<int>& changed, GetNextLabel next) const {
    double change = 0, magnitude = 0;
    const auto add = [&](double before, double after) {
      change += after - before, magnitude += std::abs(after - before);
    };
    for (int p : changed) {
      const int tail_label = next(p);
      add(GetUnary(p)[labels[p]], GetUnary(p)[tail_label]);
      graph.ForEachArc(p, [&](Arc arc) {
        const int head_label = next(arc.head);
        if (!arc.forward && head_label != labels[arc.head]) return;  // Counted at the other endpoint.
        const EndpointLabels endpoints = GetEndpointLabels(p, arc);
        add(costs.GetCost(arc.edge, endpoints.a, endpoints.b),
            arc.forward ? costs.GetCost(arc.edge, tail_label, head_label)
                        : costs.GetCost(arc.edge, head_label, tail_label));
      });
    }
    return change < -1e-12 * magnitude;
  }

  const Instance& instance;
  const Graph& graph;
  Costs costs;
  const size_t stride;
  const float dual_limit;
  std::atomic<bool> lost_precision = false;  // Whether some dual has exceeded `dual_limit`.
  std::atomic<bool> metric = true;           // Whether ValidateEdges found every edge to be a metric.
  std::vector<uint8_t> labels;  // Never a forbidden label; kAbsent at a node that is not present.
  std::vector<uint8_t>
      has_duals;              // Per edge. Without duals, a move's cost is allocated equally to both nodes.
  ScratchArray<float> duals;  // [edge][label]: y, where the first node's unclamped allocation is y[α] - y[a].
};

}  // namespace agriseg::expansion::AGRISEG_ISA
