// α-expansion that reuses each label's flow between moves and visits only nodes that gain by switching.
//
// In a move, every node keeps its label or switches to α. For an edge, let `first`, `second` and `both` be
// the change in its cost if those of its nodes switch. Allocate a part s of `both` to the first node as its
// cost of switching, and the rest to the second node. The remainder is an arc in each direction, with the
// capacities first - s and second - (both - s). A node's gain is the decrease in its unary minus its
// allocations. The optimal move is a minimum cut in which positive gains are supplies and negative gains are
// demands.
//
// Sending flow along an edge is equivalent to changing s. The solver therefore stores no graph, only each
// edge's allocations, as duals y with s = y[α] - y[label of the first node]. In that form they remain nearly
// optimal when labels change (Komodakis, Tziritas and Paragios, CVPR 2007). After a move to α, no node gains
// by switching to α until it or a neighbour changes label. Hence:
//
//  - Gains are computed for eight labels at once, and only around nodes that changed (solver_state.h,
//    region_solver.h).
//  - At a label boundary, nearly every label has gains that nearby nodes can absorb. One pass in each
//    direction propagates them for all labels at once, which leaves little flow to route (region_solver.h).
//  - A move starts from the few nodes with a positive gain, and loads others lazily (max_flow.h).
//  - When no gain is positive, the duals certify that no move lowers the energy, so no final sweep is needed.
//
// If no allocation makes both capacities non-negative, the move minimises an upper bound that is tight at the
// current labels. Each move is verified in double before it is applied, so the energy never increases.
//
// A large grid is first solved in horizontal bands with fixed outer rows, which are then merged. The bands
// depend only on the grid size, so the labels do not depend on the thread count.
//
// If the initial labels are far from the solution, message passing first provides better labels and duals
// (message_passing.h).
//
// Moves are exact only if every table satisfies the triangle inequality (metric_check.h), and even then they
// converge to a local minimum. Other tables continue in local_search.h, which also solves forests exactly and
// computes the lower bound. Infinite edge costs are first replaced by a big-M cost (hard_constraints.h).
//
// For diverse labellings, each node's previous label is penalised and the same state is solved again.
#pragma once

#include "custom_ops/expansion/local_search.h"
#include "custom_ops/expansion/message_passing.h"
#include "custom_ops/expansion/region_solver.h"

namespace agriseg::expansion::AGRISEG_ISA {

template <class Graph, class Costs>
class Solver {
 public:
  Solver(const Instance& instance, const Graph& graph)
      : instance_(instance), graph_(graph), state_(instance, graph) {}

  // Writes the instance's result. Returns whether the solver should restart from it: very large flows, caused
  // by edge costs that the new labels no longer incur, erase the precision of the unaries, and a restart
  // discards those flows.
  bool Run() {
    if (!NeedsWarmStart()) return SolveBands(true);
    RegionSolver(state_, 0, instance_.nodes).Initialize(false);
    // The cost of a sweep is linear in the label count, and that of a message pass grows far more slowly.
    PassMessages(std::clamp(instance_.labels / 4, 3, 8));
    return SolveBands(false);
  }

  // Like Run after the unaries have changed, starting from the previous labels and flows.
  bool Resume() {
    if (8 * change_count_ > instance_.nodes && IsMessagePassingCheap()) PassMessages(1);
    const bool needs_restart = SolveBands(false);
    change_count_ = 0;
    for (int p = 0; p < instance_.nodes; ++p) change_count_ += instance_.result[p] != instance_.initial[p];
    return needs_restart;
  }

  bool satisfies_triangle_inequality() const { return state_.costs.satisfies_triangle_inequality(); }

 private:
  static constexpr int kMinBandNodes = 24000,
                       kMinBandRows = 32;  // Smaller bands cost more to merge than they save.

  bool SolveBands(bool initialize) {
    std::vector<int> boundaries = GetBandBoundaries();
    ParallelFor(boundaries.size() - 1, instance_.threads, [&](int64_t i) {
      RegionSolver band(state_, boundaries[i], boundaries[i + 1]);
      initialize ? band.Initialize(true) : band.MarkDirty(boundaries[i], boundaries[i + 1]);
      band.RunSweeps();
    });
    while (boundaries.size() > 2) boundaries = MergeBands(boundaries);

    const std::vector<uint8_t>& labels = state_.labels;
    const bool needs_restart =
        state_.lost_precision && instance_.max_sweeps < 0 &&
        !(instance_.initial && std::equal(labels.begin(), labels.end(), instance_.initial));
    std::copy(labels.begin(), labels.end(), instance_.result);
    return needs_restart;
  }

  // Returns the first node of each band, followed by the node count.
  std::vector<int> GetBandBoundaries() const {
    const int rows = instance_.nodes / graph_.max_offset();
    int bands = std::min(instance_.nodes / kMinBandNodes, rows / kMinBandRows) / 2 * 2;
    if (bands == 0 || instance_.max_sweeps >= 0) bands = 1;  // Sweeps are counted over the entire grid.
    std::vector<int> boundaries;
    for (int64_t i = 0; i <= bands; ++i) boundaries.push_back(i * rows / bands * graph_.max_offset());
    return boundaries;
  }

  // Solves groups of adjacent bands as one, starting at their boundaries. Returns the remaining boundaries.
  std::vector<int> MergeBands(const std::vector<int>& boundaries) {
    constexpr size_t kBandsPerMerge = 4;
    std::vector<int> remaining;
    for (size_t i = 0; i + 1 < boundaries.size(); i += kBandsPerMerge) remaining.push_back(boundaries[i]);
    remaining.push_back(boundaries.back());
    ParallelFor(remaining.size() - 1, instance_.threads, [&](int64_t i) {
      RegionSolver merged(state_, remaining[i], remaining[i + 1]);
      for (size_t j = i * kBandsPerMerge + 1; boundaries[j] < remaining[i + 1]; ++j) {
        merged.MarkDirty(boundaries[j] - graph_.max_offset(), boundaries[j] + graph_.max_offset());
      }
      merged.RunSweeps();
    });
    return remaining;
  }

  bool IsMessagePassingCheap() const {
    constexpr int kMinNodes = 1024, kMaxDiagonals = 256;
    return Costs::kMixed && instance_.shared->are_distances && instance_.nodes >= kMinNodes &&
           instance_.shared->offsets.size() * instance_.shared->count <= kMaxDiagonals;
  }

  void PassMessages(int rounds) {
    if constexpr (Costs::kMixed) MessagePassing(state_).Run(rounds);
  }

  // Whether more than a third of a sample of nodes have a positive gain at the initial labels.
  bool NeedsWarmStart() {
    if (instance_.max_sweeps == 0 || !IsMessagePassingCheap()) return false;
    const int samples = instance_.endpoints && instance_.nodes < 4096
                            ? 16
                            : 96;  // More samples would slow a small graph measurably.
    const auto initialize = [&](int p) {
      state_.InitializeLabel(p, ArgMin(state_.GetUnary(p), instance_.labels));
    };
    int gaining_count = 0;
    for (int i = 0; i < samples; ++i) {
      const int p = SampleNode(instance_, i);
      initialize(p);
      if (state_.labels[p] == kAbsent) continue;
      graph_.ForEachArc(p, [&](Arc arc) { initialize(arc.head); });
      typename SolverState<Graph, Costs>::template Gains<0> gains(state_.stride);
      gaining_count += state_.template FindGains<false>(p, gains);
    }
    return 3 * gaining_count > samples;
  }

  const Instance& instance_;
  const Graph& graph_;
  SolverState<Graph, Costs> state_;
  int change_count_ = 0;  // Labels changed by the last Resume, as an estimate for the next.
};

// Whether the edges with non-zero weight form no cycle. Self-loops and parallel edges are not cycles.
template <class Graph>
bool IsForest(const Instance& instance, const Graph& graph) {
  std::vector<bool> visited(instance.nodes);
  ScratchArray<int> parents(instance.nodes);
  std::vector<int> tree;
  bool has_cycle = false;
  for (int root = 0; root < instance.nodes && !has_cycle; ++root) {
    if (visited[root]) continue;
    tree.assign(1, root), visited[root] = true, parents[root] = root;
    for (size_t i = 0; i < tree.size() && !has_cycle; ++i) {
      const int p = tree[i];
      graph.ForEachArc(p, [&](Arc arc) {
        const int q = arc.head;
        if (q == p || q == parents[p] || HasZeroWeight(instance, arc.edge)) return;
        if (!visited[q]) visited[q] = true, parents[q] = p, tree.push_back(q);
        has_cycle |= parents[q] != p;
      });
    }
  }
  return !has_cycle;
}

// Advances an instance to its next labelling, adding `diversity` to each node's previous label (DivMBest).
inline void AddDiversityPenalty(Instance& instance, float* unary) {
  if (instance.unary != unary)
    std::copy_n(instance.unary, size_t{1} * instance.nodes * instance.labels, unary);
  for (size_t p = 0; p < size_t(instance.nodes); ++p) {
    if (instance.result[p] != kAbsent) unary[p * instance.labels + instance.result[p]] += instance.diversity;
  }
  instance.unary = unary, instance.initial = instance.result, instance.result += instance.nodes;
}

template <class Costs, class Graph>
void SolveWithCosts(Instance instance, const Graph& graph) {
  const bool may_search = !instance.expansion_only && instance.max_sweeps != 0,
             is_forest = may_search && IsForest(instance, graph);
  if (is_forest) instance.max_sweeps = 0;  // No moves are needed, but initialisation validates the input.
  ScratchArray<float> penalized_unary(instance.count > 1 ? size_t{1} * instance.nodes * instance.labels : 0);
  std::optional<Solver<Graph, Costs>> solver;
  for (int round = 0; round < instance.count; ++round) {
    if (round) AddDiversityPenalty(instance, penalized_unary.data());
    for (bool needs_restart = solver && solver->Resume(); needs_restart || !solver;
         needs_restart = solver.emplace(instance, graph).Run()) {
      if (needs_restart) instance.initial = instance.result;
    }
    if (!is_forest && !instance.gap && (!may_search || solver->satisfies_triangle_inequality())) continue;
    solver.reset();
    RunLocalSearch(instance, PairwiseGraph(instance, graph), is_forest);
  }
}

template <class Graph>
void DispatchOnCosts(const Instance& instance, const Graph& graph) {
  if (!instance.shared) return SolveWithCosts<DenseCosts>(instance, graph);
  if (instance.shared->count == 1) return SolveWithCosts<MixedCosts<1>>(instance, graph);
  if constexpr (std::is_same_v<Graph, Grid>) {  // The deep SSVM's form.
    if (instance.shared->count == 2) return SolveWithCosts<MixedCosts<2>>(instance, graph);
  }
  SolveWithCosts<MixedCosts<0>>(instance, graph);
}

void SolveInstance(const Instance& instance) {
  if (!instance.endpoints)
    return DispatchOnCosts(instance, Grid(instance.nodes, instance.width, instance.present));
  CheckEndpoints(instance);
  DispatchOnCosts(instance, EdgeList(instance.nodes, instance.edges, instance.endpoints, instance.present));
}

}  // namespace agriseg::expansion::AGRISEG_ISA
