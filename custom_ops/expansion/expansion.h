// α-expansion for a batch of pairwise energies, on a 4-connected grid or on any graph.
// solver.h explains the method.
#pragma once

#include <cstdint>
#include <optional>

#include "custom_ops/array.h"

namespace agriseg::expansion {

inline constexpr int kAbsent = 255;  // The label of a node that is not present.
inline constexpr int kMaxLabels = 255;
inline constexpr int64_t kMaxNodes = int64_t{1} << 27;  // Per frame. Arc indices have 32 bits.
inline constexpr int64_t kMaxEdges = int64_t{1} << 28;
inline constexpr float kMaxEdgeCost = 1e32f;  // Sums of edge costs must stay finite in float32.

// In the shapes, "nodes" is (H, W) or (N), and "edges" is (H, W, 2) or (E). B is 1 for an input that is
// shared by the batch.
struct EnergyBatch {
  Array<const float> unary;   // (B, nodes, L); +inf forbids a label.
  Array<const float> tables;  // (B, edges, L, L), or (K, L, L) with weights; +inf forbids a pair.
  std::optional<Array<const float>>
      weights;  // (B, edges, K); +inf forbids the pairs with a positive table entry.
  std::optional<Array<const int32_t>> edges;    // (B, E, 2); a row of -1 is padding. Default: the grid.
  std::optional<Array<const int32_t>> initial;  // (B, nodes). Default: each node's lowest-cost label.
  std::optional<Array<const bool>> present;     // (B, nodes)
};

struct Options {
  int max_sweeps = -1;          // Negative: until no move lowers the energy.
  int threads = 0;              // Passed to GetThreadCount.
  bool portable = false;        // Uses only the baseline instruction set. The labels are identical.
  bool expansion_only = false;  // Skips local_search.h, for models that were trained without it.
  int count = 1;                // The number of labellings. Each adds `diversity` to the cost of its labels.
  float diversity = 0;
};

// Returns (B, nodes). Throws std::invalid_argument if the input shapes are inconsistent.
Shape GetLabelsShape(const EnergyBatch& energies);

// Fills `labels`, (B, count, nodes), and unless null `gaps`, (B), with an upper bound on the last labelling's
// energy minus the optimum. Throws std::invalid_argument, naming the input, on an invalid shape or value.
void Solve(const EnergyBatch& energies, const Options& options, int32_t* labels, double* gaps = nullptr);

}  // namespace agriseg::expansion
