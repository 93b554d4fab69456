// Two graph representations with one interface. An edge is two arcs, each the reverse of the other.
//
//   kMayHaveSelfLoops    Whether an arc's head can equal its tail.
//   IsAscending(p, arc)  Whether the arc leads from p to a higher node index; IsDescending, to a lower one.
//   max_offset()         The largest index difference along an arc. Node ranges split at its multiples.
//   GetFirstArc(p)       Arcs that leave the nodes [p, q) have the indices [GetFirstArc(p), GetFirstArc(q)).
//   GetFirstEdge(p)      The same for the edges that start at those nodes.
//   ForEachArc           Visits each arc that leaves a node.
//   ForEachArcWhere      Visits the arcs that satisfy a predicate. The predicates are evaluated first and
//                        without branching, because their results are unpredictable.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "custom_ops/scratch.h"

namespace agriseg {

struct Arc {
  int index, head, reverse_index, edge;
  bool forward;  // Whether the arc leaves the edge's first node.
};

// A 4-connected grid in row-major order. Edge 2p joins p to its right and edge 2p + 1 to the node below.
class Grid {
 public:
  // Nodes that are not `present`, which may be null, have no arcs.
  Grid(int nodes, int width, const bool* present)
      : width_(width), steps_{1, width, -1, -width}, arc_masks_(nodes, 15) {
    for (int p = 0; p < nodes; p += width) arc_masks_[p] &= ~4, arc_masks_[p + width - 1] &= ~1;
    for (int p = 0; p < width; ++p) arc_masks_[p] &= ~8, arc_masks_[nodes - 1 - p] &= ~2;
    for (int p = 0; present && p < nodes; ++p) {
      if (present[p]) continue;
      ForEachArc(p, [&](Arc arc) { arc_masks_[arc.head] &= ~(1 << arc.reverse_index % 4); });
      arc_masks_[p] = 0;
    }
  }

  static constexpr bool kMayHaveSelfLoops = false;
  static bool IsAscending(int, Arc arc) { return arc.forward; }
  static bool IsDescending(int, Arc arc) { return !arc.forward; }
  int nodes() const { return static_cast<int>(arc_masks_.size()); }
  int max_offset() const { return width_; }
  int GetFirstArc(int p) const { return 4 * p; }
  int GetFirstEdge(int p) const { return 2 * p; }

  template <class Visit>
  __attribute__((always_inline)) void ForEachArc(int p, Visit visit) const {
    const int arc_mask = arc_masks_[p], below = p + width_, above = p - width_;
    if (arc_mask & 1) visit(Arc{4 * p, p + 1, 4 * (p + 1) + 2, 2 * p, true});
    if (arc_mask & 2) visit(Arc{4 * p + 1, below, 4 * below + 3, 2 * p + 1, true});
    if (arc_mask & 4) visit(Arc{4 * p + 2, p - 1, 4 * (p - 1), 2 * (p - 1), false});
    if (arc_mask & 8) visit(Arc{4 * p + 3, above, 4 * above + 1, 2 * above + 1, false});
  }

  template <class Predicate, class Visit>
  __attribute__((always_inline)) void ForEachArcWhere(int p, Predicate predicate, Visit visit) const {
    unsigned selected = 0;
    ForEachArc(p, [&](Arc arc) { selected |= unsigned{predicate(arc)} << (arc.index - 4 * p); });
    for (; selected; selected &= selected - 1) {
      const int direction = __builtin_ctz(selected), head = p + steps_[direction];
      visit(Arc{4 * p + direction, head, 4 * head + (direction ^ 2), 2 * std::min(p, head) + (direction & 1),
                direction < 2});
    }
  }

  // Sets marks[p - begin] for a superset of the nodes p that have a neighbour with another label.
  void MarkBoundaries(const uint8_t* __restrict labels, int begin, int end, uint8_t* __restrict marks) const {
    const int width = width_, first = std::clamp(width, begin, end),
              last = std::clamp(nodes() - width, first, end);
    for (int p = begin; p < first; ++p) marks[p - begin] |= 1;
    for (int p = first; p < last; ++p) {
      const uint8_t label = labels[p];
      marks[p - begin] |= (label != labels[p - 1]) | (label != labels[p + 1]) | (label != labels[p - width]) |
                          (label != labels[p + width]);
    }
    for (int p = last; p < end; ++p) marks[p - begin] |= 1;
  }

 private:
  int width_, steps_[4];
  std::vector<uint8_t> arc_masks_;  // Bits 0 to 3: whether the node has an arc right, down, left and up.
};

// An arbitrary graph. Edges may repeat, and a self-loop is a single arc.
class EdgeList {
 public:
  // `endpoints` has two nodes for each edge, or -1 twice for padding. `present` may be null.
  EdgeList(int nodes, int edges, const int32_t* endpoints, const bool* present)
      : edges_(edges), first_arcs_(nodes + 2), arcs_(2 * size_t(edges)) {
    const auto exists = [&](int p, int q) { return p >= 0 && (!present || (present[p] && present[q])); };
    for (int edge = 0; edge < edges; ++edge) {
      const int p = endpoints[2 * edge], q = endpoints[2 * edge + 1];
      if (exists(p, q)) ++first_arcs_[p + 2], first_arcs_[q + 2] += p != q;
    }
    for (int p = 2; p < nodes + 2; ++p) first_arcs_[p] += first_arcs_[p - 1];
    first_arcs_.pop_back();
    // first_arcs_[p + 1] is a cursor that advances from p's first arc to the end of its arcs.
    for (int edge = 0; edge < edges; ++edge) {
      const int p = endpoints[2 * edge], q = endpoints[2 * edge + 1];
      if (!exists(p, q)) continue;
      const int forward_arc = first_arcs_[p + 1]++,
                backward_arc = p == q ? forward_arc : first_arcs_[q + 1]++;
      arcs_[backward_arc] = {p, forward_arc, 2 * edge};
      arcs_[forward_arc] = {q, backward_arc, 2 * edge + 1};
    }
  }

  static constexpr bool kMayHaveSelfLoops = true;
  static bool IsAscending(int p, Arc arc) { return arc.head > p; }
  static bool IsDescending(int p, Arc arc) { return arc.head < p; }
  int nodes() const { return static_cast<int>(first_arcs_.size()) - 1; }
  int max_offset() const { return nodes(); }
  int GetFirstArc(int p) const { return first_arcs_[p]; }
  int GetFirstEdge(int p) const { return p ? edges_ : 0; }

  template <class Visit>
  __attribute__((always_inline)) void ForEachArc(int p, Visit visit) const {
    for (int index = first_arcs_[p], end = first_arcs_[p + 1]; index < end; ++index) visit(GetArc(index));
  }

  template <class Predicate, class Visit>
  __attribute__((always_inline)) void ForEachArcWhere(int p, Predicate predicate, Visit visit) const {
    for (int first = first_arcs_[p], end = first_arcs_[p + 1]; first < end; first += 32) {
      uint32_t selected = 0;
      for (int i = 0; i < std::min(32, end - first); ++i)
        selected |= uint32_t{predicate(GetArc(first + i))} << i;
      for (; selected; selected &= selected - 1) visit(GetArc(first + __builtin_ctz(selected)));
    }
  }

 private:
  struct StoredArc {
    int head, reverse_index, edge_and_forward;
  };

  Arc GetArc(int index) const {
    const StoredArc& arc = arcs_[index];
    return {index, arc.head, arc.reverse_index, arc.edge_and_forward >> 1, bool(arc.edge_and_forward & 1)};
  }

  int edges_;
  std::vector<int> first_arcs_;  // The arcs that leave p are [first_arcs_[p], first_arcs_[p + 1]).
  ScratchArray<StoredArc> arcs_;
};

}  // namespace agriseg
