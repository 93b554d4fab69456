// A fusion move: each node keeps its label or takes that of a proposal (Lempitsky et al., PAMI 2010). See
// local_search.h.
//
// A cut can represent only submodular edges. Flipping a node, which exchanges the meanings of its source and
// sink sides, turns its supermodular edges into submodular ones. Nodes are flipped greedily, which makes
// every edge submodular whenever that is possible, and the move is then exact. A remaining supermodular edge
// is replaced by a submodular upper bound that is tight at the current labels.
#pragma once

#include "custom_ops/expansion/incumbent.h"

namespace agriseg::expansion::AGRISEG_ISA {

class FusionMoves {
 public:
  FusionMoves(const PairwiseGraph& pairwise, Incumbent& incumbent)
      : pairwise_(pairwise),
        graph_(pairwise.graph()),
        incumbent_(incumbent),
        node_states_(graph_.nodes()),
        flipped_(graph_.nodes()),
        votes_(graph_.nodes()),
        binary_costs_(pairwise.edges()),
        flow_(graph_, 0, graph_.nodes()) {}

  // The proposal must contain no forbidden label. Returns whether the move was optimal.
  __attribute__((noinline)) bool Fuse(const Labels& proposal) {
    const Labels& labels = incumbent_.labels();
    for (int p : pairwise_.nodes) node_states_[p] = labels[p] == proposal[p] ? kFixed : kUnvisited;
    bool exact = true;
    for (int p : pairwise_.nodes) {
      if (node_states_[p] == kUnvisited) exact &= FuseComponent(p, proposal);
    }
    return exact;
  }

 private:
  enum NodeState : uint8_t { kFixed, kUnvisited, kQueued, kOriented };

  struct BinaryCosts {
    float costs[2][2];  // Indexed by whether the first node and the second node take the proposal.
  };

  // Solves the connected component of `start` among the nodes whose proposal differs from their label.
  bool FuseComponent(int start, const Labels& proposal) {
    const bool exact = OrientComponent(start, proposal);
    const int *first = component_.data(), *last = first + component_.size();
    const auto take_all = [&] {
      for (int p : component_) incumbent_.trial[p] = proposal[p];
    };
    take_all();
    if (component_.size() > 1) {
      const double gain_of_all = exact ? 0 : incumbent_.ComputeGain(first, last);
      flow_.Solve(component_, [&](int p) __attribute__((noinline)) { return LoadNode(p, proposal); });
      for (int p : component_) {
        if (flow_.IsOnSourceSide(p) == flipped_[p]) incumbent_.trial[p] = incumbent_.labels()[p];
      }
      if (gain_of_all > 0 && gain_of_all > incumbent_.ComputeGain(first, last)) take_all();
    }
    incumbent_.AcceptIfLower(first, last);
    return exact;
  }

  // Collects the component and decides which nodes to flip, in descending order of vote magnitude. Returns
  // whether every edge is submodular.
  bool OrientComponent(int start, const Labels& proposal) {
    const Labels& labels = incumbent_.labels();
    bool exact = true;
    component_.clear(), queue_.assign(1, {0, start}), votes_[start] = 0;
    while (!queue_.empty()) {
      std::pop_heap(queue_.begin(), queue_.end());
      const int p = queue_.back().second;
      queue_.pop_back();
      if (node_states_[p] == kOriented) continue;
      node_states_[p] = kOriented, flipped_[p] = votes_[p] < 0, component_.push_back(p);
      graph_.ForEachArc(p, [&](Arc arc) {
        const int q = arc.head;
        if (node_states_[q] == kFixed || node_states_[q] == kOriented) return;
        const TableView table = pairwise_.GetTable(arc);
        const float neither = table.GetCost(labels[p], labels[q]),
                    both = table.GetCost(proposal[p], proposal[q]),
                    tail_only = table.GetCost(proposal[p], labels[q]),
                    head_only = table.GetCost(labels[p], proposal[q]);
        binary_costs_[arc.edge] = {
            {{neither, arc.forward ? head_only : tail_only}, {arc.forward ? tail_only : head_only, both}}};
        const float attraction = (tail_only - neither) + (head_only - both),
                    vote = flipped_[p] ? -attraction : attraction;
        if (std::exchange(node_states_[q], kQueued) == kUnvisited) votes_[q] = 0;
        exact &= !(vote < 0 && votes_[q] > 0) && !(vote > 0 && votes_[q] < 0);
        queue_.emplace_back(Abs(votes_[q] += vote), q);
        std::push_heap(queue_.begin(), queue_.end());
      });
    }
    return exact;
  }

  // Returns p's gain on the source side, with allocations and capacities as in solver.h.
  float LoadNode(int p, const Labels& proposal) {
    const Labels& labels = incumbent_.labels();
    const int sink_label = flipped_[p] ? proposal[p] : labels[p],
              source_label = flipped_[p] ? labels[p] : proposal[p];
    double gain = double{pairwise_.GetUnary(p)[sink_label]} - pairwise_.GetUnary(p)[source_label];
    graph_.ForEachArc(p, [&](Arc arc) {
      if (node_states_[arc.head] == kFixed) {
        const TableView table = pairwise_.GetTable(arc);
        gain += double{table.GetCost(sink_label, labels[arc.head])} -
                table.GetCost(source_label, labels[arc.head]);
        return flow_.SetCapacity(arc.index, 0);
      }
      const int i = flipped_[arc.forward ? p : arc.head], j = flipped_[arc.forward ? arc.head : p];
      const auto& costs = binary_costs_[arc.edge].costs;
      const double neither = costs[i][j], both = costs[!i][!j] - neither;
      double first = costs[!i][j] - neither, second = costs[i][!j] - neither;
      const double violation = std::max(both - first - second, 0.0), first_fraction = i == j ? 0.5 : j;
      first += violation * first_fraction, second += violation * (1 - first_fraction);
      const double allocation = std::min(std::max(both / 2, both - second), first);
      gain -= arc.forward ? allocation : both - allocation;
      flow_.SetCapacity(arc.index,
                        std::max(arc.forward ? first - allocation : allocation - (both - second), 0.0));
    });
    return gain;
  }

  const PairwiseGraph& pairwise_;
  const EdgeList& graph_;
  Incumbent& incumbent_;
  std::vector<NodeState> node_states_;
  std::vector<uint8_t> flipped_;  // Whether the source side means that the node keeps its label.
  ScratchArray<float> votes_;     // For a queued node, the submodularity gained by not flipping it.
  ScratchArray<BinaryCosts> binary_costs_;
  MaxFlow<EdgeList> flow_;
  std::vector<int> component_;
  std::vector<std::pair<float, int>> queue_;  // A max-heap of (vote magnitude, node).
};

}  // namespace agriseg::expansion::AGRISEG_ISA
