// The canonical energy representation for local_search.h: a graph without self-loops or parallel edges, one
// table per edge, and unaries whose minimum is 0.
#pragma once

#include "custom_ops/expansion/label_costs.h"

namespace agriseg::expansion::AGRISEG_ISA {

using Labels = std::vector<uint8_t>;

// An edge's table, oriented from an arc's tail to its head. Up to seven floats past its end may be read.
struct TableView {
  const float* entries;
  float scale;
  bool tail_is_row;  // Whether the tail's label indexes the rows.
  int labels;

  float GetCost(int tail_label, int head_label) const {
    return entries[tail_is_row ? tail_label * labels + head_label : head_label * labels + tail_label] * scale;
  }

  // Returns the costs of eight consecutive tail labels. Lanes past the last label are undefined.
  Lanes GetColumn(int tail_label, int head_label) const {
    if (!tail_is_row) return Load(entries + head_label * labels + tail_label) * scale;
    return GatherUpTo(entries + tail_label * labels + head_label, labels, labels - tail_label) * scale;
  }
};

class PairwiseGraph {
 public:
  template <class Graph>
  PairwiseGraph(const Instance& instance, const Graph& input)
      : labels(instance.labels),
        stride(PadToLanes(labels)),
        instance_(instance),
        table_size_(labels * labels),
        unary_(size_t{1} * instance.nodes * stride),
        next_parallel_edge_(instance.edges),
        table_buffer_(table_size_ + kLanes) {
    for (int a = 0; a < stride; ++a) padding_[a] = a < labels ? -INFINITY : INFINITY;
    std::vector<int32_t> endpoints;
    std::vector<int> edge_to(instance.nodes, -1);
    endpoints.reserve(2 * instance.edges), edges_.reserve(instance.edges);
    for (int p = 0; p < instance.nodes; ++p) {
      if (!IsPresent(instance, p)) continue;
      nodes.push_back(p);
      const int first_edge = edges_.size();
      int self_loops = -1;
      input.ForEachArc(p, [&](Arc arc) {
        if (arc.head < p || HasZeroWeight(instance, arc.edge)) return;
        if (arc.head != p && edge_to[arc.head] < first_edge) {
          edge_to[arc.head] = edges_.size();
          edges_.push_back({nullptr, nullptr, 1, -1});
          endpoints.push_back(arc.forward ? p : arc.head), endpoints.push_back(arc.forward ? arc.head : p);
        }
        int& parallel_edges = arc.head == p ? self_loops : edges_[edge_to[arc.head]].parallel_edges;
        const bool reversed = arc.head != p && (endpoints[2 * edge_to[arc.head]] == p) != arc.forward;
        next_parallel_edge_[arc.edge] = parallel_edges, parallel_edges = 2 * arc.edge + reversed;
      });
      NormalizeUnary(p, self_loops);
    }
    graph_.emplace(instance.nodes, edges_.size(), endpoints.data(), nullptr);
    ResolveTables();
  }

  const EdgeList& graph() const { return *graph_; }
  int edges() const { return edges_.size(); }
  const float* GetUnary(size_t p) const { return &unary_[p * stride]; }  // Padded with +inf.

  // The result is valid until the next call.
  TableView GetTable(Arc arc) const {
    const Edge& edge = edges_[arc.edge];
    if (__builtin_expect(!edge.entries, false))
      return {BuildTable(edge.parallel_edges, table_buffer_.data()), 1, arc.forward, labels};
    if (arc.forward && edge.transposed) return {edge.transposed, edge.scale, false, labels};
    return {edge.entries, edge.scale, arc.forward, labels};
  }

  // Per-edge tables exceed the cache, so reading them is bound by memory latency.
  void Prefetch(Arc arc) const {
    const Edge& edge = edges_[arc.edge];
    if (edge.transposed || !edge.entries || labels > 2 * kLanes) return;
    for (size_t i = 0; i < table_size_; i += 16) __builtin_prefetch(edge.entries + i);
  }

  // Computes the min-sum message: for each tail label, the minimum over head labels of the edge cost minus
  // `head_duals`. Subtracts the message's minimum and returns it.
  template <int kGroups>
  float ComputeMessage(Arc arc, const float* head_duals, LabelCosts<kGroups>& message) const {
    const TableView table = GetTable(arc);
    if (table.tail_is_row) {
      LabelCosts<kGroups> costs(stride);
      costs.ForEach(
          [&](Lanes& lanes, int b) { lanes = MaskPadding(Broadcast(0) - Load(head_duals + b), b); });
      message.ForEach([&](Lanes& lanes, int a) {
        Lanes rows[kLanes];
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) {
          rows[i] = Broadcast(INFINITY);
          if (a + i >= labels) continue;
          const float* row = table.entries + (a + i) * labels;
          costs.ForEach(
              [&](Lanes cost, int b) { rows[i] = Min(Load(row + b) * table.scale + cost, rows[i]); });
        }
        lanes = ReduceMinOfRows(rows);
      });
    } else {
      const float limit = kGroups ? 0 : ComputeDualThreshold(edges_[arc.edge], head_duals);
      message.ForEach([&](Lanes& lanes, int) { lanes = Broadcast(INFINITY); });
      for (int b = 0; b < labels; ++b) {
        if (!kGroups && head_duals[b] < limit) continue;
        const float* row = table.entries + b * labels;
        message.ForEach([&](Lanes& lanes, int a) {
          lanes = Min(Load(row + a) * table.scale - Broadcast(head_duals[b]), lanes);
        });
      }
    }
    message.ForEach([&](Lanes& lanes, int a) { lanes = MaskPadding(lanes, a); });
    const float lowest = message.GetMin();
    message.ForEach([&](Lanes& lanes, int) { lanes = lanes - Broadcast(lowest); });
    return lowest;
  }

  // Adds the edge cost of each tail label, for a fixed `head_label`.
  template <int kGroups>
  void AddEdgeCosts(Arc arc, int head_label, LabelCosts<kGroups>& costs) const {
    const TableView table = GetTable(arc);
    costs.ForEach(
        [&](Lanes& lanes, int a) { lanes = MaskPadding(lanes + table.GetColumn(a, head_label), a); });
  }

  // Returns the energy decrease, summed in double, between labellings that differ only among the `changed`
  // nodes. Returns 0 for an increase, or a decrease within rounding error.
  __attribute__((noinline)) double ComputeGain(const int* changed, const int* end, const Labels& before,
                                               const Labels& after) const {
    double gain = 0, magnitude = 0;
    const auto add = [&](double from, double to) { gain += from - to, magnitude += std::abs(from - to); };
    for (; changed != end; ++changed) {
      const int p = *changed;
      if (before[p] == after[p]) continue;
      add(GetUnary(p)[before[p]], GetUnary(p)[after[p]]);
      graph().ForEachArc(p, [&](Arc arc) {
        if (!arc.forward && before[arc.head] != after[arc.head]) return;  // Counted at the other endpoint.
        const TableView table = GetTable(arc);
        add(table.GetCost(before[p], before[arc.head]), table.GetCost(after[p], after[arc.head]));
      });
    }
    return gain > 1e-12 * magnitude ? gain : 0;
  }

  const int labels, stride;
  std::vector<int> nodes;  // The nodes that are present, in order.

 private:
  struct Edge {
    const float *entries,
        *transposed;  // Null if the table is rebuilt on each use; null if no transpose is stored.
    float scale;
    int parallel_edges;  // The head of a linked list of input edges, each encoded as 2 × edge + is_reversed.
  };

  // Sets the lanes past the last label, which may be NaN, to +inf.
  Lanes MaskPadding(Lanes values, int start) const { return Max(values, Load(padding_ + start)); }

  // Labels with a lower dual cannot attain a message's minimum, which prunes most of a large label set.
  float ComputeDualThreshold(const Edge& edge, const float* head_duals) const {
    if (!edge.transposed) return -INFINITY;
    const size_t k = (edge.entries - instance_.shared->tables.data()) / table_size_;
    Lanes minimum = Broadcast(INFINITY);
    for (int b = 0; b < labels; b += kLanes)
      minimum = Min(MaskPadding(Broadcast(0) - Load(head_duals + b), b), minimum);
    return -ReduceMin(minimum) -
           Abs(edge.scale) * (instance_.shared->highest[k] - instance_.shared->lowest[k]);
  }

  void NormalizeUnary(int p, int self_loops) {
    constexpr float kMaxUnary = 1e37f;  // Leaves headroom for adding edge costs.
    const float* input = instance_.unary + size_t{1} * p * labels;
    float* unary = &unary_[size_t{1} * p * stride];
    const Lanes lowest = Broadcast(input[ArgMin(input, labels)] * 0.5f);  // Halved to avoid overflow.
    for (int a = 0; a < labels; a += kLanes) {
      const Lanes half = LoadUpTo(input + a, labels - a) * 0.5f - lowest;
      // The second term is +inf for a forbidden label, and otherwise not above the first.
      Store(unary + a, Max(Min(half, Broadcast(kMaxUnary / 2)) * 2, half * 0x1p-8f));
    }
    if (self_loops < 0) return;
    BuildTable(self_loops, table_buffer_.data());
    for (int a = 0; a < labels; ++a) unary[a] += table_buffer_[a * (labels + 1)];
  }

  // Points each edge to its table in the input if possible, and caches other tables up to kMaxCachedFloats.
  void ResolveTables() {
    constexpr size_t kMaxCachedFloats = kMaxPooledBytes / 2 / sizeof(float);
    const SharedTables* shared = instance_.shared;
    std::vector<Edge*> to_build;
    for (Edge& edge : edges_) {
      const size_t input = edge.parallel_edges / 2;
      if (next_parallel_edge_[input] < 0 && !shared &&
          (instance_.edges - input - 1) * table_size_ >= kLanes) {
        edge.entries = instance_.edge_values + input * table_size_;
      } else if (next_parallel_edge_[input] < 0 && shared) {
        const float *first = instance_.edge_values + input * shared->count, *last = first + shared->count;
        const auto is_nonzero = [](float weight) { return weight != 0; };
        const float* first_nonzero = std::find_if(first, last, is_nonzero);
        const size_t start = (first_nonzero - first) * table_size_;
        if (std::none_of(first_nonzero + 1, last, is_nonzero))
          edge = {&shared->tables[start], &shared->transposed[start], *first_nonzero, edge.parallel_edges};
      }
      if (!edge.entries && (to_build.size() + 1) * table_size_ <= kMaxCachedFloats) to_build.push_back(&edge);
    }
    float* next = cached_tables_.emplace(to_build.size() * table_size_ + kLanes).data();
    std::fill_n(next + to_build.size() * table_size_, kLanes, 0.0f);
    for (Edge* edge : to_build) edge->entries = BuildTable(edge->parallel_edges, next), next += table_size_;
  }

  // Sums the tables of a linked list of input edges.
  __attribute__((noinline)) const float* BuildTable(int parallel_edge, float* sum) const {
    std::fill_n(sum, table_size_, 0.0f);
    for (; parallel_edge >= 0; parallel_edge = next_parallel_edge_[parallel_edge / 2])
      AddTable(instance_, parallel_edge / 2, parallel_edge % 2, sum);
    return sum;
  }

  const Instance& instance_;
  const size_t table_size_;  // L × L.
  ScratchArray<float> unary_;
  ScratchArray<int> next_parallel_edge_;
  std::vector<Edge> edges_;
  std::optional<EdgeList> graph_;
  std::optional<ScratchArray<float>> cached_tables_;
  mutable std::vector<float> table_buffer_;
  float padding_[kMaxStride];
};

}  // namespace agriseg::expansion::AGRISEG_ISA
