#include "custom_ops/expansion/hard_constraints.h"

#include <algorithm>
#include <cmath>

namespace agriseg::expansion {
namespace {

// Returns the maximum minus the minimum of the finite values.
double ComputeFiniteRange(const float* values, size_t count) {
  double lowest = INFINITY, highest = -INFINITY;
  for (const float* value = values; value != values + count; ++value) {
    if (std::isfinite(*value))
      lowest = std::min<double>(lowest, *value), highest = std::max<double>(highest, *value);
  }
  return std::max(highest - lowest, 0.0);
}

// Returns a cost above the difference between the finite energies of any two labellings.
float ComputeBigM(const Instance& instance) {
  const size_t labels = instance.labels, size = labels * labels;
  double sum = 0;
  for (int p = 0; p < instance.nodes; ++p) {
    if (IsPresent(instance, p))
      sum += ComputeFiniteRange(instance.unary + p * labels, labels) + instance.count * instance.diversity;
  }
  for (int edge = 0; edge < instance.edges; ++edge) {
    if (!IsInGraph(instance, edge)) continue;
    if (!instance.shared) {
      const float* table = instance.edge_values + edge * size;
      // The big-M cost replaces an entry rather than adding to it, so absolute values matter.
      for (size_t i = 0; i < size; ++i) sum += std::isfinite(table[i]) ? 2 * std::abs(table[i]) : 0;
      continue;
    }
    const SharedTables& shared = *instance.shared;
    for (int k = 0; k < shared.count; ++k) {
      const double weight = std::abs(instance.edge_values[int64_t{edge} * shared.count + k]);
      if (std::isfinite(weight)) sum += weight * (shared.highest[k] - shared.lowest[k]);
    }
  }
  return sum > 0 ? std::min(2 * sum, kMaxEdgeCost / 1024.0) : 1;
}

bool IsForbidden(const Instance& instance, int64_t edge, int a, int b) {
  const int64_t size = instance.labels * instance.labels, entry = a * instance.labels + b;
  if (!instance.shared) return instance.edge_values[edge * size + entry] == INFINITY;
  for (int k = 0; k < instance.shared->count; ++k) {
    if (instance.edge_values[edge * instance.shared->count + k] *
            instance.shared->input_tables[k * size + entry] ==
        INFINITY)
      return true;
  }
  return false;
}

}  // namespace

FiniteInstance::FiniteInstance(const Instance& original) : original_(original), instance_(original) {
  if (original.endpoints) CheckEndpoints(original);
  const float big_m = ComputeBigM(original);
  if (original.shared) {
    ReplaceInSharedTables(big_m);
  } else {
    edge_values_.assign(original.edge_values,
                        original.edge_values + int64_t{original.edges} * original.labels * original.labels);
    std::replace(edge_values_.begin(), edge_values_.end(), INFINITY, big_m);
  }
  instance_.edge_values = edge_values_.data();
}

// Each table with infinite entries gets an indicator table, which is 1 at those entries and 0 elsewhere.
void FiniteInstance::ReplaceInSharedTables(float big_m) {
  const SharedTables& shared = *original_.shared;
  const size_t size = original_.labels * original_.labels, original_count = shared.count;
  std::vector<float> tables(shared.tables.begin(), shared.tables.begin() + original_count * size);
  std::vector<size_t> constrained_tables;            // The tables with infinite entries.
  std::vector<float> big_m_weights(original_count);  // The replacement for an infinite weight.
  for (size_t k = 0; k < original_count; ++k) {
    const float* table = shared.input_tables + k * size;
    float min_positive = INFINITY;
    for (size_t i = 0; i < size; ++i)
      min_positive = table[i] > 0 ? std::min(min_positive, table[i]) : min_positive;
    big_m_weights[k] = big_m / min_positive;
    if (std::find(table, table + size, INFINITY) == table + size) continue;
    constrained_tables.push_back(k);
    for (size_t i = 0; i < size; ++i) tables.push_back(table[i] == INFINITY);
  }
  const size_t count = original_count + constrained_tables.size();
  instance_.shared = &shared_.emplace(tables.data(), count, original_.labels);

  edge_values_.resize(original_.edges * count);
  for (int edge = 0; edge < original_.edges; ++edge) {
    if (!IsInGraph(original_, edge)) continue;
    const float* weights = original_.edge_values + edge * original_count;
    float* finite = &edge_values_[edge * count];
    for (size_t k = 0; k < original_count; ++k) {
      if (weights[k] == INFINITY && shared.lowest[k] < 0) {
        ThrowInvalidArgument("weights[", FormatEdgeIndex(original_, edge), ", ", k,
                             "] is inf, but its table has an entry of ", shared.lowest[k],
                             ", which would cost -inf. Set the table to 0 at the allowed pairs.");
      }
      finite[k] = weights[k] == INFINITY ? std::min(big_m_weights[k], shared_->max_weight / 2) : weights[k];
    }
    for (size_t i = 0; i < constrained_tables.size(); ++i) {
      const size_t k = constrained_tables[i];
      if (weights[k] < 0) {
        ThrowInvalidArgument(
            "weights[", FormatEdgeIndex(original_, edge), ", ", k, "] is ", weights[k],
            ", but its table has an infinite entry, which would cost -inf. Use a non-negative weight.");
      }
      finite[original_count + i] = weights[k] > 0 ? big_m : 0;
    }
  }
}

void FiniteInstance::CheckResults() const {
  for (int64_t round = 0; round < original_.count; ++round) {
    const int32_t* labels = original_.result + round * original_.nodes;
    for (int edge = 0; edge < original_.edges; ++edge) {
      if (!IsInGraph(original_, edge)) continue;
      const auto [first, second] = GetEndpoints(original_, edge);
      if (!IsForbidden(original_, edge, labels[first], labels[second])) continue;
      ThrowInvalidArgument(original_.shared ? "weights[" : "tables[", FormatEdgeIndex(original_, edge),
                           "] forbids the labels (", labels[first], ", ", labels[second],
                           "), but no labelling was found that avoids every infinite cost. If there is one, ",
                           "pass it as `initial`. To get the best compromise, use large finite costs.");
    }
  }
}

}  // namespace agriseg::expansion
