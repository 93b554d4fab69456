#include "custom_ops/expansion/instance.h"

#include <algorithm>
#include <cmath>
#include <string>

#define AGRISEG_ISA portable
#include "custom_ops/expansion/metric_check.h"

namespace agriseg::expansion {
namespace {

std::string FormatNodeIndex(const Instance& instance, int node) {
  const std::string batch = std::to_string(instance.index) + ", ";
  if (instance.endpoints) return batch + std::to_string(node);
  return batch + std::to_string(node / instance.width) + ", " + std::to_string(node % instance.width);
}

void CheckTable(const float* table, int labels, const std::string& index) {
  for (int i = 0; i < labels * labels; ++i) {
    if (std::abs(table[i]) <= kMaxEdgeCost) continue;
    ThrowInvalidArgument("tables[", index, ", ", i / labels, ", ", i % labels, "] is ", table[i],
                         ", but an edge cost must be within ±", kMaxEdgeCost,
                         ", or +inf to forbid its pair of labels.");
  }
}

}  // namespace

std::string FormatEdgeIndex(const Instance& instance, int edge) {
  return instance.endpoints ? FormatNodeIndex(instance, edge)
                            : FormatNodeIndex(instance, edge / 2) + ", " + std::to_string(edge % 2);
}

std::pair<int, int> GetEndpoints(const Instance& instance, int edge) {
  if (instance.endpoints) return {instance.endpoints[2 * edge], instance.endpoints[2 * edge + 1]};
  return {edge / 2, edge / 2 + (edge % 2 ? instance.width : 1)};
}

bool IsInGraph(const Instance& instance, int edge) {
  const auto [first, second] = GetEndpoints(instance, edge);
  const bool exists = instance.endpoints ? first >= 0
                      : edge % 2         ? second < instance.nodes
                                         : second % instance.width != 0;
  return exists && IsPresent(instance, first) && IsPresent(instance, second);
}

void AddTable(const Instance& instance, int64_t edge, bool transposed, float* __restrict sum) {
  const int64_t labels = instance.labels, size = labels * labels;
  if (!instance.shared) {
    const float* table = instance.edge_values + edge * size;
    for (int a = 0; a < labels; ++a) {
      for (int b = 0; b < labels; ++b)
        sum[a * labels + b] += table[transposed ? b * labels + a : a * labels + b];
    }
    return;
  }
  const float* table = (transposed ? instance.shared->transposed : instance.shared->tables).data();
  for (int k = 0; k < instance.shared->count; ++k, table += size) {
    const float weight = instance.edge_values[edge * instance.shared->count + k];
    for (int i = 0; weight != 0 && i < size; ++i) sum[i] += weight * table[i];
  }
}

SharedTables::SharedTables(const float* input_tables, int count, int labels)
    : input_tables(input_tables),
      count(count),
      stride(PadToLanes(labels)),
      tables(size_t{1} * count * labels * labels + kLanes),
      transposed(tables.size()),
      rows(size_t{1} * labels * count * stride),
      columns(rows.size()),
      diagonals(size_t{1} * count * stride) {
  const size_t K = count, L = labels;
  std::replace_copy(input_tables, input_tables + K * L * L, tables.begin(), INFINITY, 0.0f);
  infinite = std::find(input_tables, input_tables + K * L * L, INFINITY) != input_tables + K * L * L;
  const auto at = [&](size_t k, size_t a, size_t b) { return tables[(k * L + a) * L + b]; };
  double max_magnitude_sum = 0;
  for (size_t k = 0; k < K; ++k) {
    const float* table = &tables[k * L * L];
    CheckTable(table, labels, std::to_string(k));
    satisfies_triangle_inequality =
        satisfies_triangle_inequality && portable::SatisfiesTriangleInequality(table, labels);
    lowest.push_back(*std::min_element(table, table + L * L));
    highest.push_back(*std::max_element(table, table + L * L));
    max_magnitude_sum += std::max(-lowest[k], highest[k]);
    for (size_t a = 0; a < L; ++a) {
      for (size_t b = 0; b < L; ++b) {
        const float cost = at(k, a, b);
        rows[(a * K + k) * stride + b] = columns[(b * K + k) * stride + a] = cost;
        transposed[(k * L + b) * L + a] = cost;
        are_distances &= a == b ? cost == 0 : cost >= 0 && cost == at(k, b, a);
      }
      diagonals[k * stride + a] = at(k, a, a);
    }
  }
  max_weight = static_cast<float>(kMaxEdgeCost / std::max(max_magnitude_sum, 1e-6));

  for (int d = 1; d < labels; ++d) {
    std::vector<float> diagonal(K * stride);
    bool below_highest = false;
    for (size_t k = 0; k < K; ++k) {
      for (size_t a = 0; a < L; ++a)
        below_highest |= (diagonal[k * stride + a] = at(k, a, (a + d) % L)) < highest[k];
    }
    if (!below_highest) continue;
    offsets.push_back(d);
    offset_diagonals.insert(offset_diagonals.end(), diagonal.begin(), diagonal.end());
  }
}

float EstimateFlowLimit(const Instance& instance) {
  constexpr int kSamples = 32;
  float differences[kSamples] = {};
  int count = 0;
  for (int i = 0; i < kSamples; ++i) {
    const int node = SampleNode(instance, i);
    const float* costs = instance.unary + int64_t{node} * instance.labels;
    const float difference = std::abs(costs[i % instance.labels] - costs[(i + 1) % instance.labels]);
    if (IsPresent(instance, node) && difference > 0 && difference < INFINITY)
      differences[count++] = difference;
  }
  // The lower quartile ignores large costs that emulate forbidden labels. Flow scales with a region's
  // perimeter.
  std::nth_element(differences, differences + count / 4, differences + count);
  return differences[count / 4] * 64 * std::sqrt(static_cast<float>(instance.nodes));
}

void CheckNodes(const Instance& instance, int begin, int end) {
  for (int node = begin; node < end; ++node) {
    if (!IsPresent(instance, node)) continue;
    const float* costs = instance.unary + int64_t{node} * instance.labels;
    for (int label = 0; label < instance.labels; ++label) {
      if (costs[label] > -INFINITY) continue;
      ThrowInvalidArgument(
          "unary[", FormatNodeIndex(instance, node), ", ", label, "] is ", costs[label],
          ", but a cost must be finite, or +inf to forbid its label. If a network produced it, check whether "
          "training has diverged.");
    }
    if (*std::min_element(costs, costs + instance.labels) == INFINITY) {
      ThrowInvalidArgument(
          "unary[", FormatNodeIndex(instance, node),
          "] is +inf for every label, but a node needs an allowed label. Allow one, or exclude the node "
          "with `present`.");
    }
    if (instance.initial && (instance.initial[node] < 0 || instance.initial[node] >= instance.labels)) {
      ThrowInvalidArgument("initial[", FormatNodeIndex(instance, node), "] is ", instance.initial[node],
                           ", but labels must be from 0 to ", instance.labels - 1,
                           ". Pass a valid label, or exclude the node with `present`.");
    }
  }
}

void CheckEdgeValues(const Instance& instance, int begin, int end) {
  for (int edge = begin; edge < end; ++edge) {
    if (!IsInGraph(instance, edge)) continue;
    if (!instance.shared) {
      const float* table = instance.edge_values + int64_t{edge} * instance.labels * instance.labels;
      if (std::count(table, table + instance.labels * instance.labels, INFINITY)) throw InfiniteCost();
      CheckTable(table, instance.labels, FormatEdgeIndex(instance, edge));
      continue;
    }
    for (int k = 0; k < instance.shared->count; ++k) {
      const float weight = instance.edge_values[int64_t{edge} * instance.shared->count + k];
      if (std::abs(weight) <= instance.shared->max_weight) continue;
      if (weight == INFINITY) throw InfiniteCost();
      ThrowInvalidArgument(
          "weights[", FormatEdgeIndex(instance, edge), ", ", k, "] is ", weight,
          ", but with these tables a weight must be within ±", instance.shared->max_weight,
          ", or +inf for a hard constraint. Scale the energy down, or check whether training has diverged.");
    }
  }
}

void CheckEndpoints(const Instance& instance) {
  int any_invalid = 0;  // A branch-free first pass.
  for (int edge = 0; edge < instance.edges; ++edge) {
    const int32_t first = instance.endpoints[2 * edge], second = instance.endpoints[2 * edge + 1],
                  nodes = instance.nodes;
    any_invalid |= ((first & second) != -1) & (((first | second) < 0) | (first >= nodes) | (second >= nodes));
  }
  if (!any_invalid) return;
  for (int edge = 0; edge < instance.edges; ++edge) {
    const int32_t first = instance.endpoints[2 * edge], second = instance.endpoints[2 * edge + 1];
    if (first == -1 && second == -1) continue;
    if (std::min(first, second) >= 0 && std::max(first, second) < instance.nodes) continue;
    ThrowInvalidArgument(
        "edges[", FormatEdgeIndex(instance, edge), "] is (", first, ", ", second,
        "), but node indices must be from 0 to ", instance.nodes - 1,
        ". Pass two valid indices, or (-1, -1) for padding. With `edges`, unary is (N, L) or (B, N, L).");
  }
}

}  // namespace agriseg::expansion
