// A minimum-cut solver that visits only the part of the graph that flow reaches.
//
// Each node has an excess: a supply if positive, a demand if negative. Search trees grow from the supply
// nodes along arcs with residual capacity. When a tree reaches a demand node, flow is augmented along the
// tree path, and nodes that this disconnects from their root become orphans and seek a new parent, as in
// Boykov and Kolmogorov (PAMI 2004). Unlike in that algorithm, no tree grows from the sink, so the caller
// loads a node lazily when a tree first reaches it. The final trees are the smallest source side of a
// minimum cut.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "custom_ops/graph.h"
#include "custom_ops/scratch.h"

namespace agriseg {

template <class Graph>
class MaxFlow {
 public:
  // Operates on the nodes [begin, end). A node with an arc out of that range must have infinite demand.
  MaxFlow(const Graph& graph, int begin, int end)
      : graph_(graph),
        states_(begin, end),
        nodes_(begin, end),
        arc_flows_(graph.GetFirstArc(begin), graph.GetFirstArc(end)) {
    std::fill_n(states_.data(), end - begin, State::kUnloaded);
  }

  // `sources` must contain every node of positive excess, and may contain others. load(p), called at most
  // once per node, returns p's excess and, unless that is -inf, calls SetCapacity on each arc that leaves p.
  template <class Load>
  __attribute__((noinline)) void Solve(const std::vector<int>& sources, Load load) {
    for (int p : loaded_) states_[p] = State::kUnloaded;
    loaded_.clear();
    timestamp_ = 0;
    const auto ensure_loaded = [&](int p) {
      if (states_[p] == State::kUnloaded) AddNode(p, load(p));
    };
    // Sources are processed in small batches, so that their trees stay in the cache.
    for (auto source = sources.begin(); source != sources.end();) {
      while (source != sources.end() && next_active_.size() < kSourceBatchSize) ensure_loaded(*source++);
      while (!next_active_.empty()) {
        active_.swap(next_active_);
        for (int p : active_) GrowTree(p, ensure_loaded);
        active_.clear();
      }
    }
  }

  void SetCapacity(int arc, float capacity) { arc_flows_[arc] = {capacity, 0}; }

  // The results of the last Solve. GetFlow is valid for arcs whose capacity was set.
  const std::vector<int>& loaded() const { return loaded_; }
  bool IsOnSourceSide(int p) const { return states_[p] >= State::kInTree; }
  float GetFlow(int arc) const { return arc_flows_[arc].flow; }

 private:
  static constexpr size_t kSourceBatchSize = 32;
  static constexpr int kRoot = -1, kOrphan = -2;

  // kFree: loaded, in no tree, and without positive excess. kActive: in a tree, and its arcs may lead to free
  // nodes. kInTree: every arc with residual capacity leads to a node in a tree.
  enum class State : uint8_t { kUnloaded, kFree, kInTree, kActive };

  struct Node {
    float excess;                 // Positive only at a root, and zero elsewhere in a tree.
    int parent;                   // In a tree: a node, kRoot, or kOrphan until AdoptOrphan runs.
    int parent_arc, reverse_arc;  // The arc from the parent, which has residual capacity, and its reverse.
    int64_t timestamp;            // The augmentation after which `depth` was the exact distance to a root.
    int depth;
  };

  // Stored separately, because a residual of a very large capacity would lose the flow to rounding.
  struct ArcFlow {
    float capacity;
    float flow;  // At most `capacity`, and the negation of the reverse arc's flow.
  };

  float GetResidual(int arc) const { return arc_flows_[arc].capacity - arc_flows_[arc].flow; }

  void AddNode(int p, float excess) {
    loaded_.push_back(p);
    nodes_[p] = {excess, kRoot, 0, 0, 0, 0};
    states_[p] = State::kFree;
    if (excess > 0) Activate(p);
  }

  void Activate(int p) {
    if (states_[p] == State::kActive) return;
    states_[p] = State::kActive;
    next_active_.push_back(p);
  }

  template <class EnsureLoaded>
  void GrowTree(int p, EnsureLoaded ensure_loaded) {
    if (states_[p] != State::kActive) return;
    states_[p] = State::kInTree;
    const auto leaves_tree = [&](Arc arc) -> bool {
      return int{!IsOnSourceSide(arc.head)} & (GetResidual(arc.index) > 0);
    };
    graph_.ForEachArcWhere(p, leaves_tree, [&](Arc arc) {
      while (int{IsOnSourceSide(p)} & leaves_tree(arc)) {
        ensure_loaded(arc.head);
        Node& head = nodes_[arc.head];
        if (head.excess > 0) return;
        head = {head.excess, p, arc.index, arc.reverse_index, nodes_[p].timestamp, nodes_[p].depth + 1};
        if (head.excess == 0) return Activate(arc.head);
        Augment(arc.head);
      }
    });
  }

  // Sends the bottleneck flow from the root to `sink`, a free node whose parent is set.
  __attribute__((noinline)) void Augment(int sink) {
    float amount = -nodes_[sink].excess;
    int root = sink;
    for (; nodes_[root].parent != kRoot; root = nodes_[root].parent)
      amount = std::min(amount, GetResidual(nodes_[root].parent_arc));
    amount = std::min(amount, nodes_[root].excess);

    nodes_[sink].excess += amount;
    for (int p = sink; p != root;) {
      const int parent = nodes_[p].parent;
      ArcFlow& parent_arc = arc_flows_[nodes_[p].parent_arc];
      parent_arc.flow =
          amount < parent_arc.capacity - parent_arc.flow ? parent_arc.flow + amount : parent_arc.capacity;
      arc_flows_[nodes_[p].reverse_arc].flow = -parent_arc.flow;
      if (parent_arc.flow >= parent_arc.capacity && p != sink) MarkOrphan(p);
      p = parent;
    }
    if ((nodes_[root].excess -= amount) <= 0) MarkOrphan(root);

    ++timestamp_;
    std::reverse(orphans_.begin(), orphans_.end());
    for (size_t i = 0; i < orphans_.size(); ++i) AdoptOrphan(orphans_[i]);
    orphans_.clear();
  }

  void MarkOrphan(int p) {
    nodes_[p].parent = kOrphan;
    orphans_.push_back(p);
  }

  // Returns the distance from `start` to its root, or INT32_MAX if the path contains an orphan.
  int ComputeDepth(int start) {
    int depth = 0, ancestor = start;
    for (; nodes_[ancestor].timestamp != timestamp_ && nodes_[ancestor].parent >= 0;
         ancestor = nodes_[ancestor].parent)
      ++depth;
    if (nodes_[ancestor].parent == kOrphan) return INT32_MAX;
    depth += nodes_[ancestor].depth;
    for (int p = start, d = depth; p != ancestor; p = nodes_[p].parent)
      nodes_[p].timestamp = timestamp_, nodes_[p].depth = d--;
    return depth;
  }

  // Gives p the neighbour nearest to a root as its parent, or else frees it and orphans its children.
  void AdoptOrphan(int p) {
    Node best{0, kOrphan, 0, 0, timestamp_, INT32_MAX};
    const auto can_be_parent = [&](Arc arc) -> bool {
      return int{IsOnSourceSide(arc.head)} & (GetResidual(arc.reverse_index) > 0);
    };
    graph_.ForEachArcWhere(p, can_be_parent, [&](Arc arc) {
      const int depth = ComputeDepth(arc.head);
      if (depth < best.depth - 1) best = {0, arc.head, arc.reverse_index, arc.index, timestamp_, depth + 1};
    });
    nodes_[p] = best;
    if (best.parent != kOrphan) return;
    states_[p] = State::kFree;
    const auto in_tree = [&](Arc arc) { return IsOnSourceSide(arc.head); };
    graph_.ForEachArcWhere(p, in_tree, [&](Arc arc) {
      if (GetResidual(arc.reverse_index) > 0) Activate(arc.head);
      if (nodes_[arc.head].parent == p) MarkOrphan(arc.head);
    });
  }

  const Graph& graph_;
  ScratchArray<State> states_;
  ScratchArray<Node> nodes_;         // Valid for loaded nodes.
  ScratchArray<ArcFlow> arc_flows_;  // Valid for the arcs that leave loaded nodes.
  std::vector<int> loaded_, orphans_;
  std::vector<int> active_, next_active_;  // All kActive nodes: the current BFS level and the next.
  int64_t timestamp_ = 0;
};

}  // namespace agriseg
