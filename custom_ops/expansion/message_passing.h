// A warm start for energies whose unary minima are mostly wrong, such as those of stereo matching.
//
// From such labels, the first sweep of expansions relabels every node several times. A few passes of
// sequential tree-reweighted message passing (TRW-S; Kolmogorov, PAMI 2006) approach the solution at a
// fraction of that cost, because they are vectorised over labels. An edge's last message also initialises its
// duals, which routes most of the flow. Correctness does not depend on the messages: any duals are valid, and
// the labels are accepted only if they lower the energy.
#pragma once

#include "custom_ops/expansion/solver_state.h"

namespace agriseg::expansion::AGRISEG_ISA {

// Requires shared tables with `are_distances`.
template <class Graph, class Costs>
class MessagePassing {
 public:
  explicit MessagePassing(SolverState<Graph, Costs>& state)
      : state_(state),
        tables_(*state.instance.shared),
        label_count_(state.instance.labels),
        proposal_(state.labels) {}

  // Continues from the existing duals.
  void Run(int rounds) {
    for (int edge = 0; edge < state_.instance.edges; ++edge) {
      if (!std::exchange(state_.has_duals[edge], true))
        std::fill_n(state_.GetDuals(edge), state_.stride, 0.0f);
    }
    const int nodes = state_.instance.nodes;
    for (; rounds > 0; --rounds) {
      for (int p = 0; p < nodes; ++p) VisitNode<true>(p, false);
      for (int p = nodes - 1; p >= 0; --p) VisitNode<false>(p, rounds == 1);
    }
    for (int edge = 0; edge < state_.instance.edges; ++edge) {
      if (!FindExtremes(state_.GetDuals(edge), label_count_, state_.dual_limit).within_limit)
        state_.lost_precision = true;
    }

    std::vector<int> changed;
    for (int p = 0; p < nodes; ++p) {
      if (proposal_[p] != state_.labels[p]) changed.push_back(p);
    }
    if (state_.LowersEnergy(changed, [&](int p) { return proposal_[p]; })) state_.labels.swap(proposal_);
  }

 private:
  static constexpr float kForbiddenCost = 1e38f;  // The finite replacement for +inf.

  // An edge's duals are the message to its first node, and their negation the message to its second.
  static Lanes OrientDuals(Lanes value, Arc arc) { return arc.forward ? value : Broadcast(0) - value; }

  template <bool kAscending>
  __attribute__((flatten)) void VisitNode(int p, bool select_label) {
    if (state_.labels[p] == kAbsent) return;
    const auto is_later = [&](Arc arc) {
      return kAscending ? Graph::IsAscending(p, arc) : Graph::IsDescending(p, arc);
    };
    int later_count = 0, earlier_count = 0;
    state_.graph.ForEachArc(p,
                            [&](Arc arc) { later_count += is_later(arc), earlier_count += !is_later(arc); });
    const float fraction = 1.0f / std::max({later_count, earlier_count, 1});

    alignas(32) float belief[kMaxStride];
    for (int a = 0; a < label_count_; a += kLanes) {
      Lanes sum = LoadUpTo(state_.GetUnary(p) + a, label_count_ - a);
      state_.graph.ForEachArc(p, [&](Arc arc) {
        const Lanes y = Load(state_.GetDuals(arc.edge) + a);
        sum = arc.forward ? sum + y : sum - y;
      });
      Store(belief + a, sum * fraction);
    }
    if (select_label) SelectLabel(p, is_later);
    state_.graph.ForEachArc(p, [&](Arc arc) {
      if (is_later(arc)) SendMessage(arc, belief);
    });
  }

  // Selects p's best label, conditioned on the labels of earlier nodes and the messages of later ones.
  template <class IsLater>
  void SelectLabel(int p, IsLater is_later) {
    for (int a = 0; a < label_count_; a += kLanes) {
      Lanes sum = LoadUpTo(state_.GetUnary(p) + a, label_count_ - a);
      state_.graph.ForEachArc(p, [&](Arc arc) {
        if (Graph::kMayHaveSelfLoops && arc.head == p) return;
        sum = sum + (is_later(arc) ? OrientDuals(Load(state_.GetDuals(arc.edge) + a), arc)
                                   : state_.costs.template MixTables<Lanes>(
                                         arc.edge, state_.costs.GetRow(proposal_[arc.head]) + a));
      });
      Store(costs_ + a, sum);
    }
    const int best = ArgMin(costs_, PadToLanes(label_count_));
    if (costs_[best] < INFINITY) proposal_[p] = best;
  }

  // The message is the minimum, over the sender's labels, of its cost plus the edge cost. Entries equal to a
  // table's maximum are covered by one clamp, which leaves no diagonal of a Potts table to scan and two of a
  // truncated linear one.
  void SendMessage(Arc arc, const float* belief) {
    float* y = state_.GetDuals(arc.edge);
    Lanes minimum = Broadcast(kForbiddenCost);
    // Descending, so that the second copy overwrites the padding of the first.
    for (int a = PadToLanes(label_count_) - kLanes; a >= 0; a -= kLanes) {
      const Lanes cost = Min(arc.forward ? Load(belief + a) - Load(y + a) : Load(belief + a) + Load(y + a),
                             Broadcast(kForbiddenCost));
      Store(costs_ + a, cost), Store(costs_ + label_count_ + a, cost);
      minimum = Min(minimum, cost);
    }
    const size_t offsets = tables_.offsets.size();
    minimum = Broadcast(ReduceMin(minimum));
    const float highest = state_.costs.GetMax(arc.edge);
    for (int a = 0; a < label_count_; a += kLanes) {
      Lanes message = Load(costs_ + a);
      const float* diagonal = tables_.offset_diagonals.data() + a;
      for (size_t i = 0; i < offsets; ++i, diagonal += tables_.diagonals.size()) {
        message = Min(message, Load(costs_ + a + tables_.offsets[i]) +
                                   state_.costs.template MixTables<Lanes>(arc.edge, diagonal));
      }
      message = Min(message - minimum, Broadcast(highest));
      Store(y + a, arc.forward ? Broadcast(0) - message : message);
    }
  }

  SolverState<Graph, Costs>& state_;
  const SharedTables& tables_;
  const int label_count_;
  std::vector<uint8_t> proposal_;
  // A node's costs. SendMessage stores two consecutive copies, so that label indices wrap around.
  alignas(32) float costs_[2 * kMaxStride] = {};
};

}  // namespace agriseg::expansion::AGRISEG_ISA
