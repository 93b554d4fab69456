// Random energies in all four input layouts, and slow reference methods to verify a labelling.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "custom_ops/expansion/expansion.h"
#include "custom_ops/max_flow.h"
#include "custom_ops/tests/test_runner.h"

namespace agriseg::test {

using Labels = std::vector<int32_t>;

enum class TableKind { kPotts, kTruncatedLinear, kMetric, kSubmodular, kAny };

struct EnergyConfig {
  int height, width, labels;
  bool grid, mixed;
  TableKind tables;
  bool integer_costs;       // Small integers: many ties, and no rounding.
  float smoothing = 1;      // The scale of edge costs relative to unaries.
  float scale = 1;          // A factor on every cost.
  float outlier_scale = 1;  // A factor on some unaries and some edges.
  bool has_excluded_values =
      false;  // Absent nodes, forbidden labels, and NaN wherever a value must be ignored.
  bool initial = false;
  bool forest = false;  // For an edge list, which may still have parallel edges and self-loops.
};

// One random instance.
struct Energy {
  Energy(const EnergyConfig& config, Random& random)
      : config(config), nodes(config.height * config.width), L(config.labels), present(new bool[nodes]) {
    const auto draw = [&] { return config.integer_costs ? random.DrawBelow(4) : 3 * random.DrawUniform(); };
    const auto outlier = [&] { return random.DrawOneIn(5) ? config.outlier_scale : 1; };
    for (int p = 0; p < nodes; ++p) {
      present[p] = !(config.has_excluded_values && random.DrawOneIn(8));
      const int allowed = random.DrawBelow(L);
      for (int a = 0; a < L; ++a) {
        const float cost = (2 * draw() - 2) * config.scale * (a == allowed ? 1 : outlier());
        unary.push_back(!present[p]                                                         ? NAN
                        : config.has_excluded_values && a != allowed && random.DrawOneIn(6) ? INFINITY
                                                                                            : cost);
      }
      initial.push_back(present[p] ? random.DrawBelow(L) : expansion::kAbsent);
    }

    for (int edge = 0; edge < 2 * nodes; ++edge) {
      const int p = edge / 2, q = p + (edge % 2 ? config.width : 1);
      const bool exists = config.grid ? (edge % 2 ? q < nodes : q % config.width != 0) : !random.DrawOneIn(8);
      endpoints.push_back(!exists ? -1 : config.grid ? p : random.DrawBelow(nodes));
      endpoints.push_back(!exists ? -1 : config.grid ? q : random.DrawBelow(nodes));
    }
    if (config.forest) {
      std::vector<int> parents(nodes);
      for (int p = 1; p < nodes; ++p) parents[p] = random.DrawBelow(p);
      for (int edge = 0; edge < 2 * nodes; ++edge) {
        const int p = endpoints[2 * edge];
        if (p >= 0) endpoints[2 * edge + 1] = random.DrawOneIn(8) ? p : parents[p];
        if (random.DrawOneIn(2)) std::swap(endpoints[2 * edge], endpoints[2 * edge + 1]);
      }
    }

    K = 1 + random.DrawBelow(3);
    for (int k = 0; k < K; ++k) AddTable(random);
    for (int edge = 0; edge < 2 * nodes; ++edge) {
      const float size = config.smoothing * config.scale * outlier();
      for (int k = 0; k < K; ++k) {
        const float sign = config.tables == TableKind::kAny && random.DrawOneIn(4) ? -1 : 1;
        weights.push_back(config.has_excluded_values && !EdgeExists(edge) ? NAN : sign * draw() * size / 4);
      }
    }
    FillDense();
  }

  // Must be called after a change to `tables` or `weights`.
  void FillDense() {
    dense.clear();
    for (int i = 0; !config.mixed && i < 2 * nodes * L * L; ++i)
      dense.push_back(GetCost(i / (L * L), i / L % L, i % L));
  }

  void AddTable(Random& random) {
    std::vector<float> table(L * L), row(L), column(L);
    const bool symmetric = random.DrawOneIn(2);
    for (int a = 0; a < L; ++a) row[a] = random.DrawBelow(5) - 2, column[a] = random.DrawBelow(5) - 2;
    for (int a = 0; a < L; ++a) {
      for (int b = 0; b < L; ++b) {
        const float step = config.integer_costs ? random.DrawBelow(3) / 2.0f : random.DrawUniform();
        float& cost = table[a * L + b];
        switch (config.tables) {
          case TableKind::kPotts:
            cost = a != b;
            break;
          case TableKind::kTruncatedLinear:
            cost = std::min(std::abs(a - b), 3);
            break;
          case TableKind::kMetric:
            cost = a == b ? 0 : b < a ? table[b * L + a] : 1 + step;
            break;
            // An asymmetric distance, plus terms that depend on only one label.
          case TableKind::kSubmodular:
            cost = (a == b ? 0 : 1 + step) + row[a] + column[b];
            break;
          case TableKind::kAny:
            cost = !symmetric ? 4 * step - 2 : a == b ? 0 : b < a ? table[b * L + a] : 4 * step;
            break;
        }
      }
    }
    tables.insert(tables.end(), table.begin(), table.end());
  }

  expansion::EnergyBatch ToEnergyBatch() const {
    const auto shape = [&](bool per_edge, Shape suffix) {
      Shape all =
          config.grid ? Shape{1, config.height, config.width} : Shape{1, per_edge ? 2 * nodes : nodes};
      if (config.grid && per_edge) all.push_back(2);
      for (int64_t size : suffix) all.push_back(size);
      return all;
    };
    expansion::EnergyBatch energies;
    energies.unary = {unary.data(), shape(false, {L})};
    energies.tables = {dense.data(), shape(true, {L, L})};
    if (config.mixed)
      energies.tables = {tables.data(), {K, L, L}}, energies.weights = {weights.data(), shape(true, {K})};
    if (!config.grid) energies.edges = {endpoints.data(), shape(true, {2})};
    if (config.initial) energies.initial = {initial.data(), shape(false, {})};
    if (config.has_excluded_values) energies.present = {present.get(), shape(false, {})};
    return energies;
  }

  Labels Solve(expansion::Options options = {-1, 1}, double* gap = nullptr) const {
    Labels labels(nodes * options.count);
    expansion::Solve(ToEnergyBatch(), options, labels.data(), gap);
    for (size_t i = 0; i < labels.size(); ++i)
      CHECK(present[i % nodes] ? labels[i] >= 0 && labels[i] < L : labels[i] == expansion::kAbsent);
    return labels;
  }

  Labels GetInitialLabels() const {
    Labels labels = initial;
    for (int p = 0; p < nodes; ++p) {
      if (!present[p] || (config.initial && unary[p * L + labels[p]] < INFINITY)) continue;
      labels[p] = std::min_element(&unary[p * L], &unary[p * L] + L) - &unary[p * L];
    }
    return labels;
  }

  bool EdgeExists(int edge) const {
    return endpoints[2 * edge] >= 0 && present[endpoints[2 * edge]] && present[endpoints[2 * edge + 1]];
  }

  float GetCost(int edge, int a, int b) const {
    float sum = 0;
    for (int k = 0; k < K; ++k) {
      const float weight = weights[edge * K + k], entry = tables[(k * L + a) * L + b];
      sum += weight == 0 || entry == 0 ? 0 : weight * entry;  // Either may be infinite.
    }
    return sum;
  }

  template <class Visit>
  void ForEachTerm(const Labels& before, const Labels& after, Visit visit) const {
    for (int p = 0; p < nodes; ++p) {
      if (present[p]) visit(unary[p * L + before[p]], unary[p * L + after[p]]);
    }
    for (int edge = 0; edge < 2 * nodes; ++edge) {
      const int p = endpoints[2 * edge], q = endpoints[2 * edge + 1];
      if (EdgeExists(edge)) visit(GetCost(edge, before[p], before[q]), GetCost(edge, after[p], after[q]));
    }
  }

  // Sums differences term by term, so that large unchanged terms cost no precision.
  double ComputeDelta(const Labels& before, const Labels& after) const {
    double change = 0;
    ForEachTerm(before, after, [&](double from, double to) { change += to - from; });
    return change;
  }

  double ComputeMagnitude(const Labels& labels) const {
    double sum = config.scale;
    ForEachTerm(labels, labels, [&](double cost, double) { sum += std::abs(cost); });
    return sum;
  }

  template <class Visit>
  void ForEachLabelling(Visit visit) const {
    Labels labels(nodes);
    for (int p = 0; p < nodes;) {
      visit(labels);
      for (p = 0; p < nodes && (!present[p] || ++labels[p] == L); ++p) labels[p] = 0;
    }
  }

  // The minimum energy delta over all labellings.
  double FindBestDelta(const Labels& labels) const {
    double best = 0;
    ForEachLabelling([&](const Labels& other) { best = std::min(best, ComputeDelta(labels, other)); });
    return best;
  }

  bool HasFiniteLabelling() const {
    bool found = false;
    ForEachLabelling([&](const Labels& labels) { found |= std::isfinite(ComputeMagnitude(labels)); });
    return found;
  }

  // The minimum energy delta over single-node changes.
  double FindBestSingleNodeDelta(const Labels& labels) const {
    std::vector<double> costs(unary.begin(), unary.end());
    for (int edge = 0; edge < 2 * nodes; ++edge) {
      const int p = endpoints[2 * edge], q = endpoints[2 * edge + 1];
      for (int a = 0; EdgeExists(edge) && a < L; ++a) {
        costs[p * L + a] += GetCost(edge, a, p == q ? a : labels[q]);
        if (p != q) costs[q * L + a] += GetCost(edge, labels[p], a);
      }
    }
    double best = 0;
    for (int i = 0; i < nodes * L; ++i) {
      if (present[i / L]) best = std::min(best, costs[i] - costs[i / L * L + labels[i / L]]);
    }
    return best;
  }

  // The minimum energy delta over all expansion moves, by enumeration.
  double FindBestMoveByEnumeration(const Labels& labels) const {
    double best = 0;
    for (int alpha = 0; alpha < L; ++alpha) {
      for (int subset = 1; subset < 1 << nodes; ++subset) {
        Labels moved = labels;
        for (int p = 0; p < nodes; ++p) moved[p] = present[p] && subset >> p & 1 ? alpha : labels[p];
        best = std::min(best, ComputeDelta(labels, moved));
      }
    }
    return best;
  }

  // The same, with Kolmogorov and Zabih's graph construction, rebuilt in full for each label.
  double FindBestMoveByCuts(const Labels& labels) const {
    const EdgeList graph(nodes, 2 * nodes, endpoints.data(), present.get());
    double best = 0;
    for (int alpha = 0; alpha < L; ++alpha) {
      std::vector<int> all;
      std::vector<float> gain(nodes), capacity(2 * nodes);
      for (int p = 0; p < nodes; ++p) {
        if (present[p]) all.push_back(p), gain[p] = unary[p * L + labels[p]] - unary[p * L + alpha];
      }
      for (int edge = 0; edge < 2 * nodes; ++edge) {
        if (!EdgeExists(edge)) continue;
        const int p = endpoints[2 * edge], q = endpoints[2 * edge + 1], a = labels[p], b = labels[q];
        gain[p] -= GetCost(edge, alpha, b) - GetCost(edge, a, b);
        gain[q] -= GetCost(edge, alpha, alpha) - GetCost(edge, alpha, b);
        capacity[edge] = GetCost(edge, a, alpha) + GetCost(edge, alpha, b) - GetCost(edge, a, b) -
                         GetCost(edge, alpha, alpha);
      }
      MaxFlow flow(graph, 0, nodes);
      flow.Solve(all, [&](int p) {
        graph.ForEachArc(p, [&](Arc arc) {
          flow.SetCapacity(arc.index, arc.forward ? 0 : std::max(capacity[arc.edge], 0.0f));
        });
        return gain[p];
      });
      Labels moved = labels;
      for (int p : all) moved[p] = flow.IsOnSourceSide(p) ? alpha : labels[p];
      best = std::min(best, ComputeDelta(labels, moved));
    }
    return best;
  }

  EnergyConfig config;
  int nodes, L, K;
  std::unique_ptr<bool[]> present;
  std::vector<float> unary, tables, weights, dense;
  std::vector<int32_t> endpoints, initial;
};

template <class T>
T DrawChoice(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random.DrawBelow(choices.size())];
}

// Draws any of the four layouts, with tables for which every move is exact.
inline EnergyConfig DrawConfig(Random& random, int height, int width, int labels) {
  EnergyConfig config{height,
                      width,
                      labels,
                      random.DrawOneIn(2),
                      random.DrawOneIn(2),
                      TableKind(random.DrawBelow(4)),
                      random.DrawOneIn(2)};
  config.smoothing = DrawChoice(random, {0.0f, 0.25f, 1.0f, 1.0f, 4.0f});
  config.has_excluded_values = random.DrawOneIn(3);
  config.initial = random.DrawOneIn(3);
  return config;
}

inline EnergyConfig DrawTinyConfig(Random& random) {
  const int height = 1 + random.DrawBelow(3), width = 1 + random.DrawBelow(height == 1 ? 7 : 5 - height);
  return DrawConfig(random, height, width, DrawChoice(random, {1, 2, 3, 4, 7, 8, 9, 17}));
}

inline double GetTolerance(const Energy& energy, const Labels& labels) {
  return energy.config.integer_costs && energy.config.outlier_scale == 1
             ? 0
             : 1e-5 * energy.ComputeMagnitude(labels);
}

}  // namespace agriseg::test
