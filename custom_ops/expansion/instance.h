// One energy of a batch, in the solver's input representation.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "custom_ops/expansion/expansion.h"

namespace agriseg::expansion {

// Labels are processed in SIMD vectors of eight.
inline constexpr int kLanes = 8;
constexpr int PadToLanes(int labels) { return (labels + kLanes - 1) / kLanes * kLanes; }
inline constexpr int kMaxStride = PadToLanes(kMaxLabels);

// The K shared tables, stored once per batch in each layout that the solver reads. A trailing label axis is
// padded with zeros to `stride`. In all arrays except `input_tables`, +inf is replaced by 0.
struct SharedTables {
  SharedTables(const float* input_tables, int count, int labels);

  const float* input_tables;
  int count, stride;
  std::vector<float> tables;           // [k][a][b], followed by eight zeros
  std::vector<float> transposed;       // [k][b][a], likewise
  std::vector<float> rows;             // [a][k][b] = table k at (a, b)
  std::vector<float> columns;          // [b][k][a]
  std::vector<float> diagonals;        // [k][a] = table k at (a, a)
  std::vector<float> lowest, highest;  // [k]

  // Each d > 0 for which some table's entry (a, (a + d) mod L) is below that table's maximum.
  std::vector<int> offsets;
  std::vector<float> offset_diagonals;  // [offset][k][a] = table k at (a, a + d)

  float max_weight;           // Weights up to this magnitude keep every edge cost within kMaxEdgeCost.
  bool are_distances = true;  // Every table is symmetric, non-negative and zero on its diagonal.
  bool satisfies_triangle_inequality = true;  // For every table; see metric_check.h.
  bool infinite = false;                      // Some entry is +inf.
};

struct Instance {
  int64_t index;  // The index in the batch.
  int nodes, edges, labels;
  int width;  // The grid width, or 0 for an edge list.
  const float* unary;
  const SharedTables* shared;  // Null with one table per edge.
  const float* edge_values;    // Each edge's weights, or its table.
  const int32_t* endpoints;    // Null on the grid.
  const int32_t* initial;      // May be null.
  const bool* present;         // May be null.
  int max_sweeps, threads;
  bool expansion_only;
  int count;  // The number of labellings.
  float diversity;
  int32_t* result;  // [labelling][node]
  double* gap;      // Null unless a bound is requested.
};

inline bool IsPresent(const Instance& instance, int node) {
  return !instance.present || instance.present[node];
}

inline bool HasZeroWeight(const Instance& instance, int64_t edge) {
  if (!instance.shared) return false;
  const int count = instance.shared->count;
  for (int k = 0; k < count; ++k) {
    if (instance.edge_values[edge * count + k] != 0) return false;
  }
  return true;
}

// Whether an edge is not padding, lies inside the grid and joins nodes that are present.
bool IsInGraph(const Instance& instance, int edge);
std::pair<int, int> GetEndpoints(const Instance& instance, int edge);

// Adds an edge's table, or its transpose, to the L × L floats of `sum`.
void AddTable(const Instance& instance, int64_t edge, bool transposed, float* sum);

// Formats an edge's leading indices as in Python.
std::string FormatEdgeIndex(const Instance& instance, int edge);

// Returns the i-th node of a low-discrepancy sequence, which is uniform for any grid width.
inline int SampleNode(const Instance& instance, uint32_t i) {
  return uint64_t{i * 2654435769u} * instance.nodes >> 32;
}

// Estimates from a sample the largest flow that the unaries alone can cause. Accepts invalid values.
float EstimateFlowLimit(const Instance& instance);

// The solver's vectorised validation only detects that a value may be invalid. These functions examine a
// range of nodes or edges, skip terms that are not in the graph, and throw at the first invalid value. An
// edge cost of +inf throws InfiniteCost, after which the instance is solved as a FiniteInstance.
struct InfiniteCost {};
void CheckNodes(const Instance& instance, int begin, int end);
void CheckEdgeValues(const Instance& instance, int begin, int end);
void CheckEndpoints(const Instance& instance);

// solver.h is compiled once for each instruction set.
namespace portable {
void SolveInstance(const Instance& instance);
}
namespace avx2 {
void SolveInstance(const Instance& instance);
}

}  // namespace agriseg::expansion
