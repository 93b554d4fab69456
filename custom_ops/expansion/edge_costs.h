// Two representations of edge costs with one interface.
//
//   kMixed                           Whether edges mix shared tables. Only those are treated as metrics.
//   ValidateEdges(begin, end)        Validates a range of edges, and must precede other calls on them.
//                                    Returns whether each is a metric: it satisfies the triangle
//                                    inequality, is symmetric, and is 0 between equal labels.
//   satisfies_triangle_inequality()  Whether every validated table does.
//   GetMin(edge)                     A lower bound on the entries of the edge's table.
//   GetCost(edge, a, b)              One entry.
//   GetMoveCosts<T>(edge, a, b, α)   The MoveCosts of an edge whose nodes have the labels a and b.
#pragma once

#include "custom_ops/expansion/metric_check.h"

namespace agriseg::expansion::AGRISEG_ISA {

// The change in an edge's cost if its first node, its second node or both switch to α. T is float for one α
// and Lanes for eight.
template <class T>
struct MoveCosts {
  T first, second, both;
};

// A weighted sum of shared tables, never materialised per edge. kCount is the table count, or 0 if it is
// dynamic.
template <size_t kCount>
class MixedCosts {
 public:
  static constexpr bool kMixed = true, kManyTables = kCount == 0;

  explicit MixedCosts(const Instance& instance)
      : instance_(instance),
        tables_(*instance.shared),
        weights_(instance.edge_values),
        rows_(tables_.rows.data()),
        columns_(tables_.columns.data()),
        count_(tables_.count),
        labels_(instance.labels),
        stride_(tables_.stride) {}

  bool ValidateEdges(int begin, int end) {
    const Extremes extremes = FindExtremes(GetWeights(begin), (end - begin) * count(), tables_.max_weight);
    if (!extremes.within_limit) CheckEdgeValues(instance_, begin, end);
    const bool non_negative = extremes.within_limit && extremes.lowest >= 0;
    if (!(non_negative && tables_.satisfies_triangle_inequality)) CheckTriangleInequalityPerEdge(begin, end);
    return non_negative && tables_.are_distances && tables_.satisfies_triangle_inequality;
  }

  bool satisfies_triangle_inequality() const { return satisfies_triangle_inequality_; }

  float GetMin(int edge) const {
    float sum = 0;
    for (size_t k = 0; k < count(); ++k) {
      sum += Min(GetWeights(edge)[k] * tables_.lowest[k], GetWeights(edge)[k] * tables_.highest[k]);
    }
    return sum;
  }

  // Requires non-negative weights.
  float GetMax(int edge) const {
    float sum = 0;
    for (size_t k = 0; k < count(); ++k) sum += GetWeights(edge)[k] * tables_.highest[k];
    return sum;
  }

  float GetCost(int edge, int a, int b) const { return MixTables<float>(edge, GetRow(a) + b); }

  template <class T>
  MoveCosts<T> GetMoveCosts(int edge, int a, int b, int alpha) const {
    const T current = BroadcastAs<T>(GetCost(edge, a, b));
    return {MixTables<T>(edge, GetColumn(b) + alpha) - current,
            MixTables<T>(edge, GetRow(a) + alpha) - current,
            MixTables<T>(edge, tables_.diagonals.data() + alpha) - current};
  }

  // Returns the edge's weighted sum of one value (or eight) from each table. Tables are `stride` floats
  // apart.
  template <class T>
  T MixTables(int edge, const float* values) const {
    T sum = kCount ? LoadAs<T>(values) * GetWeights(edge)[0] : BroadcastAs<T>(0);
    for (size_t k = kCount ? 1 : 0; k < count(); ++k)
      sum = sum + LoadAs<T>(values + k * stride_) * GetWeights(edge)[k];
    return sum;
  }

  const float* GetRow(int a) const { return rows_ + a * count() * stride_; }

 private:
  __attribute__((noinline)) void CheckTriangleInequalityPerEdge(int begin, int end) {
    std::vector<float> table;
    for (int edge = begin; edge < end && satisfies_triangle_inequality_; ++edge) {
      const bool non_negative =
          std::all_of(GetWeights(edge), GetWeights(edge + 1), [](float weight) { return weight >= 0; });
      if ((non_negative && tables_.satisfies_triangle_inequality) || !IsInGraph(instance_, edge)) continue;
      table.assign(labels_ * labels_, 0);
      AddTable(instance_, edge, false, table.data());
      if (!SatisfiesTriangleInequality(table.data(), labels_)) satisfies_triangle_inequality_ = false;
    }
  }

  size_t count() const { return kCount ? kCount : count_; }
  const float* GetWeights(int edge) const { return weights_ + edge * count(); }
  const float* GetColumn(int b) const { return columns_ + b * count() * stride_; }

  const Instance& instance_;
  const SharedTables& tables_;
  const float *weights_, *rows_, *columns_;
  size_t count_, labels_, stride_;
  std::atomic<bool> satisfies_triangle_inequality_ = true;
};

// One table per edge.
class DenseCosts {
 public:
  static constexpr bool kMixed = false;

  explicit DenseCosts(const Instance& instance)
      : instance_(instance),
        tables_(instance.edge_values),
        labels_(instance.labels),
        lowest_(instance.edges) {}

  bool ValidateEdges(int begin, int end) {
    for (int edge = begin; edge < end; ++edge) {
      const Extremes extremes = FindExtremes(GetTable(edge), labels_ * labels_, kMaxEdgeCost);
      if (!extremes.within_limit) CheckEdgeValues(instance_, edge, edge + 1);
      lowest_[edge] = extremes.lowest;
      if (satisfies_triangle_inequality_ && !SatisfiesTriangleInequality(GetTable(edge), labels_) &&
          IsInGraph(instance_, edge))
        satisfies_triangle_inequality_ = false;
    }
    return false;
  }

  bool satisfies_triangle_inequality() const { return satisfies_triangle_inequality_; }

  float GetMin(int edge) const { return lowest_[edge]; }

  float GetCost(int edge, int a, int b) const { return GetTable(edge)[a * labels_ + b]; }

  template <class T>
  MoveCosts<T> GetMoveCosts(int edge, int a, int b, int alpha) const {
    const T current = BroadcastAs<T>(GetCost(edge, a, b));
    if constexpr (std::is_same_v<T, float>) {
      return {GetCost(edge, alpha, b) - current, GetCost(edge, a, alpha) - current,
              GetCost(edge, alpha, alpha) - current};
    } else {
      const float* table = GetTable(edge);
      const int count = labels_ - alpha;
      return {GatherUpTo(table + alpha * labels_ + b, labels_, count) - current,
              LoadUpTo(table + a * labels_ + alpha, count) - current,
              GatherUpTo(table + alpha * (labels_ + 1), labels_ + 1, count) - current};
    }
  }

 private:
  const float* GetTable(size_t edge) const { return tables_ + edge * labels_ * labels_; }

  const Instance& instance_;
  const float* tables_;
  int labels_;
  ScratchArray<float> lowest_;  // Valid after ValidateEdges.
  std::atomic<bool> satisfies_triangle_inequality_ = true;
};

}  // namespace agriseg::expansion::AGRISEG_ISA
