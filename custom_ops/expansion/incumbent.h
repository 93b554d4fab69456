// The best labelling so far, which accepts a change only if it lowers the energy. See local_search.h.
#pragma once

#include "custom_ops/expansion/pairwise_graph.h"

namespace agriseg::expansion::AGRISEG_ISA {

class Incumbent {
 public:
  Incumbent(const PairwiseGraph& pairwise, const Labels& start)
      : trial(start), pairwise_(pairwise), labels_(start) {
    for (int p : pairwise.nodes) {
      energy_ += pairwise.GetUnary(p)[start[p]];
      pairwise.graph().ForEachArc(p, [&](Arc arc) {
        if (arc.forward) energy_ += pairwise.GetTable(arc).GetCost(start[p], start[arc.head]);
      });
    }
  }

  const Labels& labels() const { return labels_; }
  double energy() const { return energy_; }

  double ComputeGain(const int* nodes, const int* end) const {
    return pairwise_.ComputeGain(nodes, end, labels_, trial);
  }

  // Accepts the trial labels at these nodes if they lower the energy, or else resets them. Returns whether it
  // accepted.
  bool AcceptIfLower(const int* nodes, const int* end) {
    const double gain = ComputeGain(nodes, end);
    for (; nodes != end; ++nodes)
      gain > 0 ? labels_[*nodes] = trial[*nodes] : trial[*nodes] = labels_[*nodes];
    energy_ -= gain;
    return gain > 0;
  }

  // Changes one node at a time, until no such change lowers the energy.
  void RunIteratedConditionalModes() {
    std::vector<int> pending(pairwise_.nodes.rbegin(), pairwise_.nodes.rend());
    std::vector<uint8_t> is_pending(labels_.size(), true);
    while (!pending.empty()) {
      const int p = pending.back();
      pending.pop_back(), is_pending[p] = false;
      LabelCosts<0> costs(pairwise_.stride, pairwise_.GetUnary(p));
      pairwise_.graph().ForEachArc(p,
                                   [&](Arc arc) { pairwise_.AddEdgeCosts(arc, labels_[arc.head], costs); });
      trial[p] = costs.FindArgMin();
      if (trial[p] == labels_[p] || !AcceptIfLower(&p, &p + 1)) continue;
      pairwise_.graph().ForEachArc(p, [&](Arc arc) {
        if (!std::exchange(is_pending[arc.head], true)) pending.push_back(arc.head);
      });
    }
  }

  Labels trial;  // Equals the labels, except at the nodes of the next AcceptIfLower.

 private:
  const PairwiseGraph& pairwise_;
  Labels labels_;
  double energy_ = 0;
};

}  // namespace agriseg::expansion::AGRISEG_ISA
