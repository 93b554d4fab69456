// The linear relaxation of any pairwise energy, by sequential tree-reweighted message passing (TRW-S;
// Kolmogorov, PAMI 2006 and 2015). See local_search.h.
//
// Each arc stores a dual: the cost per label that has been moved from its edge to its tail. This
// reparameterisation changes no labelling's energy, so the sum of all node and edge minima is a lower bound.
// A visit moves the min-marginals of a node's edges into the node and then distributes them to its later
// edges, which never lowers the bound.
//
// A visit also proposes the node's best label, conditioned on the labels of earlier nodes. If that label does
// not also minimise the node's belief, the node is in conflict. Without conflicts, the proposal's energy
// equals the bound. After the first pass, therefore, only nodes near a conflict are visited.
#pragma once

#include "custom_ops/expansion/pairwise_graph.h"

namespace agriseg::expansion::AGRISEG_ISA {

class Relaxation {
 public:
  Relaxation(const PairwiseGraph& pairwise, const Labels& start)
      : pairwise_(pairwise),
        graph_(pairwise.graph()),
        proposal_(start),
        activity_(start.size(), 1),
        is_tight_(2 * pairwise.edges()),
        node_minima_(start.size()),
        edge_minima_(pairwise.edges()),
        duals_(is_tight_.size() * pairwise.stride) {
    std::fill_n(duals_.data(), is_tight_.size() * pairwise.stride, 0.0f);
  }

  // Runs one pass, reversing the direction of the last. The next visits nodes within `radius` edges of a
  // conflict. With `max_product`, each later edge receives the node's full belief, which is belief
  // propagation and invalidates the bound until the next TRW-S pass. Returns the number of visits.
  int RunPass(int radius, bool max_product) {
    ascending_ = !ascending_, radius_ = radius, max_product_ = max_product;
    int visits = 0;
    DispatchOnGroupCount(pairwise_.stride, [&](auto groups) {
      for (size_t i = 0, count = pairwise_.nodes.size(); i < count; ++i) {
        const int p = pairwise_.nodes[ascending_ ? i : count - 1 - i];
        if (activity_[p]) VisitNode<groups>(p), ++visits;
      }
    });
    return visits;
  }

  bool IsActive(int p) const { return activity_[p]; }
  const Labels& proposal() const { return proposal_; }
  double bound() const { return bound_; }  // Valid after the first pass, up to rounding.

  // Returns an upper bound on the energy of `labels` minus the optimum. It is summed in double and valid for
  // any duals.
  double ComputeGap(const Labels& labels) const {
    double gap = 0;
    for (int p : pairwise_.nodes) {
      double costs[kMaxLabels];
      std::copy_n(pairwise_.GetUnary(p), pairwise_.labels, costs);
      graph_.ForEachArc(p, [&](Arc arc) {
        for (int a = 0; a < pairwise_.labels; ++a)
          costs[a] += costs[a] < INFINITY ? GetDuals(arc.index)[a] : 0;
        if (!arc.forward) return;
        const TableView table = pairwise_.GetTable(arc);
        const float *tail_duals = GetDuals(arc.index), *head_duals = GetDuals(arc.reverse_index);
        const auto reparameterized_cost = [&](int a, int b) {
          return double{table.GetCost(a, b)} - tail_duals[a] - head_duals[b];
        };
        double lowest = INFINITY;
        for (int a = 0; a < pairwise_.labels; ++a) {
          for (int b = 0; b < pairwise_.labels; ++b) lowest = std::min(lowest, reparameterized_cost(a, b));
        }
        gap += reparameterized_cost(labels[p], labels[arc.head]) - lowest;
      });
      gap += costs[labels[p]] - *std::min_element(costs, costs + pairwise_.labels);
    }
    return gap;
  }

 private:
  // Below 1, or else rounding could make a high-cost label attain the node's minimum.
  static constexpr float kDistributedFraction = 1 - 0x1p-17f;

  float* GetDuals(size_t arc) const { return &duals_[arc * pairwise_.stride]; }
  bool IsLater(int p, Arc arc) const { return ascending_ == (arc.head > p); }

  template <int kGroups>
  __attribute__((noinline, flatten)) void VisitNode(int p) {
    LabelCosts<kGroups> belief(pairwise_.stride, pairwise_.GetUnary(p));
    int later_count = 0, earlier_count = 0;
    double bound_increase = 0;
    graph_.ForEachArc(p, [&](Arc arc) {
      IsLater(p, arc) ? ++later_count, pairwise_.Prefetch(arc) : void(++earlier_count);
      if (is_tight_[arc.index]) return belief.Add(GetDuals(arc.index));
      LabelCosts<kGroups> message(pairwise_.stride);
      const float lowest = pairwise_.ComputeMessage(arc, GetDuals(arc.reverse_index), message);
      message.StoreTo(GetDuals(arc.index)), belief.Add(GetDuals(arc.index));
      bound_increase += double{lowest} - std::exchange(edge_minima_[arc.edge], lowest);
      is_tight_[arc.index] = true, is_tight_[arc.reverse_index] = false;
    });
    const float lowest = belief.GetMin();
    bound_ += bound_increase + lowest - std::exchange(node_minima_[p], lowest);

    const int before = proposal_[p];
    const bool is_consistent = ProposeLabel<kGroups>(p, belief.FindArgMin());
    const int activity = activity_[p] =
        is_consistent ? std::max(activity_[p] - 1, proposal_[p] == before ? int{max_product_} : 2)
                      : radius_ + 1;
    const float fraction =
        max_product_ ? 1 : kDistributedFraction / std::max({later_count, earlier_count, 1});
    belief.ForEach([&](Lanes& lanes, int) { lanes = (lanes - Broadcast(lowest)) * fraction; });
    graph_.ForEachArc(p, [&](Arc arc) {
      activity_[arc.head] = std::max<int>(activity_[arc.head], activity - 1);
      if (!IsLater(p, arc)) return;
      float* duals = GetDuals(arc.index);
      belief.ForEach([&](Lanes lanes, int a) { Store(duals + a, Load(duals + a) - lanes); });
      is_tight_[arc.index] = is_tight_[arc.reverse_index] = false;
    });
  }

  // Returns whether p is free of conflict.
  template <int kGroups>
  bool ProposeLabel(int p, int best) {
    bool is_consistent = true;
    graph_.ForEachArc(p, [&](Arc arc) {
      if (IsLater(p, arc)) return;
      const int other = proposal_[arc.head];
      // The same operation order as ComputeMessage, so that a tie is exact.
      const float cost = pairwise_.GetTable(arc).GetCost(best, other) - GetDuals(arc.reverse_index)[other];
      is_consistent &= cost - edge_minima_[arc.edge] <= GetDuals(arc.index)[best];
    });
    if (is_consistent) return proposal_[p] = best, true;

    LabelCosts<kGroups> costs(pairwise_.stride, pairwise_.GetUnary(p));
    graph_.ForEachArc(p, [&](Arc arc) {
      IsLater(p, arc) ? costs.Add(GetDuals(arc.index))
                      : pairwise_.AddEdgeCosts(arc, proposal_[arc.head], costs);
    });
    proposal_[p] = costs.FindArgMin();
    return false;
  }

  const PairwiseGraph& pairwise_;
  const EdgeList& graph_;
  Labels proposal_;
  // Not uint8_t, which may alias anything and would force reloads after each store.
  std::vector<uint16_t>
      activity_;  // A node is visited while this is positive. It decays with distance and time.
  std::vector<uint16_t>
      is_tight_;  // For each arc, whether its edge's min-marginals at the tail are all equal.
  std::vector<float> node_minima_, edge_minima_;
  ScratchArray<float> duals_;  // [arc][label]. It is -inf after a node distributes a forbidden label's cost.
  double bound_ = 0;           // The sum of the node and edge minima.
  bool ascending_ = false, max_product_ = false;
  int radius_ = 0;
};

}  // namespace agriseg::expansion::AGRISEG_ISA
