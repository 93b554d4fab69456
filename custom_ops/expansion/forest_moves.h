// A move that relabels the nodes of a random induced forest while all other labels are fixed. Dynamic
// programming finds the optimal move. See local_search.h.
#pragma once

#include "custom_ops/expansion/incumbent.h"

namespace agriseg::expansion::AGRISEG_ISA {

class ForestMoves {
 public:
  ForestMoves(const PairwiseGraph& pairwise, Incumbent& incumbent)
      : pairwise_(pairwise),
        graph_(pairwise.graph()),
        incumbent_(incumbent),
        node_states_(graph_.nodes(), kExcluded),
        parent_arcs_(graph_.nodes()),
        subtree_costs_(size_t{1} * graph_.nodes() * pairwise.stride) {}

  // The forest is a maximal acyclic subset of `nodes`, so it contains all of them if they form no cycle.
  __attribute__((noinline)) void ApplyMove(const std::vector<int>& nodes) {
    if (nodes.empty()) return;
    for (int p : nodes) node_states_[p] = kCandidate;
    for (size_t i = 0, first = DrawBelow(nodes.size()); i < nodes.size(); ++i) {
      const int root = nodes[(first + i) % nodes.size()];
      if (node_states_[root] == kCandidate)
        GrowTree(root), DispatchOnGroupCount(pairwise_.stride, [&](auto groups) { SolveTree<groups>(); });
    }
  }

 private:
  // kFrontier: the node has one neighbour in the tree, so it may be added. With two it is kExcluded.
  enum NodeState : uint8_t { kCandidate, kFrontier, kExcluded, kInTree };

  // A linear congruential generator, so that results are identical on every platform.
  size_t DrawBelow(size_t count) {
    return ((random_state_ = random_state_ * 6364136223846793005u + 1) >> 32) * count >> 32;
  }
  float* GetSubtreeCosts(size_t p) const { return &subtree_costs_[p * pairwise_.stride]; }

  void GrowTree(int root) {
    constexpr size_t kWindowSize =
        16;  // Drawing among recent nodes improves locality and lengthens branches.
    tree_.clear(), frontier_.assign(1, root), node_states_[root] = kFrontier;
    while (!frontier_.empty()) {
      std::swap(frontier_.end()[-1 - DrawBelow(std::min(frontier_.size(), kWindowSize))], frontier_.back());
      const int p = frontier_.back();
      frontier_.pop_back();
      if (node_states_[p] != kFrontier) continue;
      node_states_[p] = kInTree, tree_.push_back(p);
      graph_.ForEachArc(p, [&](Arc arc) {
        NodeState& node_state = node_states_[arc.head];
        if (node_state == kFrontier) node_state = kExcluded;
        if (node_state != kCandidate) return;
        node_state = kFrontier, frontier_.push_back(arc.head);
        parent_arcs_[arc.head] = {arc.reverse_index, p, arc.index, arc.edge, !arc.forward};
      });
    }
  }

  template <int kGroups>
  __attribute__((noinline, flatten)) void SolveTree() {
    const int stride = pairwise_.stride;
    for (int p : tree_) {
      LabelCosts<kGroups> costs(stride, pairwise_.GetUnary(p));
      graph_.ForEachArc(p, [&](Arc arc) {
        if (node_states_[arc.head] != kInTree)
          pairwise_.AddEdgeCosts(arc, incumbent_.labels()[arc.head], costs);
      });
      costs.StoreTo(GetSubtreeCosts(p));
    }
    for (size_t i = tree_.size() - 1; i > 0; --i) {
      const int p = tree_[i];
      const Arc parent_arc = parent_arcs_[p];
      alignas(32) float negated_costs[kMaxStride];
      LabelCosts<kGroups>(stride, GetSubtreeCosts(p)).ForEach([&](Lanes lanes, int a) {
        Store(negated_costs + a, Broadcast(0) - lanes);
      });
      LabelCosts<kGroups> message(stride);
      pairwise_.ComputeMessage(
          {parent_arc.reverse_index, p, parent_arc.index, parent_arc.edge, !parent_arc.forward},
          negated_costs, message);
      message.Add(GetSubtreeCosts(parent_arc.head)), message.StoreTo(GetSubtreeCosts(parent_arc.head));
    }
    for (int p : tree_) {
      LabelCosts<kGroups> costs(stride, GetSubtreeCosts(p));
      if (p != tree_[0])
        pairwise_.AddEdgeCosts(parent_arcs_[p], incumbent_.trial[parent_arcs_[p].head], costs);
      incumbent_.trial[p] = costs.FindArgMin(), node_states_[p] = kExcluded;
    }
    incumbent_.AcceptIfLower(tree_.data(), tree_.data() + tree_.size());
  }

  const PairwiseGraph& pairwise_;
  const EdgeList& graph_;
  Incumbent& incumbent_;
  std::vector<NodeState> node_states_;  // All kExcluded between moves.
  ScratchArray<Arc> parent_arcs_;       // Each node's arc to its parent.
  ScratchArray<float> subtree_costs_;   // The minimum cost of a node's subtree, for each of its labels.
  std::vector<int> tree_, frontier_;    // In `tree_`, parents precede their children.
  uint64_t random_state_ = 1;
};

}  // namespace agriseg::expansion::AGRISEG_ISA
