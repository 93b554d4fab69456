#include "custom_ops/expansion/expansion.h"

#include <algorithm>

#include "custom_ops/expansion/hard_constraints.h"
#include "custom_ops/parallel.h"

namespace agriseg::expansion {
namespace {

Shape Concatenate(Shape shape, const Shape& suffix) {
  for (int64_t size : suffix) shape.push_back(size);
  return shape;
}

void ExpectShape(const char* name, const Shape& shape, const Shape& expected, const char* rule) {
  if (shape == expected) return;
  ThrowInvalidArgument(name, " has shape ", FormatShape(shape), ", but must have shape ",
                       FormatShape(expected), ": ", rule, ".");
}

// Also accepts a batch axis of size 1, which is broadcast.
void ExpectShapeOrShared(const char* name, Shape shape, const Shape& expected, const char* rule) {
  if (shape.size() == expected.size() && shape[0] == 1) shape[0] = expected[0];
  ExpectShape(name, shape, expected, rule);
}

template <class T>
const T* GetBatchElement(const Array<const T>& array, int64_t index) {
  return array.data + (array.shape[0] == 1 ? 0 : index * (CountElements(array.shape) / array.shape[0]));
}

auto ChooseSolver([[maybe_unused]] const Options& options) {
#ifdef __x86_64__
  if (!options.portable && __builtin_cpu_supports("avx2")) return avx2::SolveInstance;
#endif
  return portable::SolveInstance;
}

void SolveWithHardConstraints(const Instance& instance, void (*solve)(const Instance&)) {
  try {
    if (!instance.shared || !instance.shared->infinite) return solve(instance);
  } catch (const InfiniteCost&) {
    // Detected by the solver's validation pass, so a finite energy needs no extra pass.
  }
  const FiniteInstance finite(instance);
  solve(finite.instance());
  if (instance.max_sweeps != 0) finite.CheckResults();
}

}  // namespace

Shape GetLabelsShape(const EnergyBatch& energies) {
  const Shape& unary = energies.unary.shape;
  if (unary.size() != (energies.edges ? 3 : 4)) {
    ThrowInvalidArgument("unary has shape ", FormatShape(unary),
                         ", but must be (B, H, W, L) on the grid, or (B, N, L) together with `edges`.");
  }
  const Shape nodes(unary.begin(), unary.end() - 1);
  const int64_t labels = unary.back();
  if (labels < 1 || labels > kMaxLabels) {
    ThrowInvalidArgument("unary has shape ", FormatShape(unary), ", but its last axis must hold 1 to ",
                         kMaxLabels, " labels.");
  }
  if (CountElements(Shape(nodes.begin() + 1, nodes.end())) > kMaxNodes) {
    ThrowInvalidArgument("unary has shape ", FormatShape(unary), ", but a frame may have at most ", kMaxNodes,
                         " nodes. Split it or scale it down.");
  }

  Shape edges = Concatenate(nodes, {2});
  if (energies.edges) {
    const Shape& endpoints = energies.edges->shape;
    if (endpoints.size() != 3 || (endpoints[0] != unary[0] && endpoints[0] != 1) ||
        endpoints[1] > kMaxEdges || endpoints[2] != 2) {
      ThrowInvalidArgument("edges has shape ", FormatShape(endpoints), ", but must be (", unary[0],
                           ", E, 2): two nodes for each of at most ", kMaxEdges,
                           " edges, in each frame of unary.");
    }
    edges = {unary[0], endpoints[1]};
  }

  const Shape& tables = energies.tables.shape;
  if (energies.weights) {
    if (tables.size() != 3 || tables[1] != labels || tables[2] != labels) {
      ThrowInvalidArgument("tables has shape ", FormatShape(tables), ", but with `weights` must be (K, ",
                           labels, ", ", labels, "): K shared tables over the labels of unary.");
    }
    ExpectShapeOrShared("weights", energies.weights->shape, Concatenate(edges, {tables[0]}),
                        "one weight for each edge and each of the tables");
  } else {
    ExpectShapeOrShared("tables", tables, Concatenate(edges, {labels, labels}),
                        "one table for each edge. To share (K, L, L) tables among edges, pass `weights`");
  }
  if (energies.initial) ExpectShape("initial", energies.initial->shape, nodes, "one label for each node");
  if (energies.present) ExpectShape("present", energies.present->shape, nodes, "one flag for each node");
  return nodes;
}

void Solve(const EnergyBatch& energies, const Options& options, int32_t* labels, double* gaps) {
  const Shape shape = GetLabelsShape(energies);
  if (!(options.diversity >= 0 && options.diversity <= kMaxEdgeCost))
    ThrowInvalidArgument("diversity is ", options.diversity, ", but must be from 0 to ", kMaxEdgeCost, ".");
  const int64_t batch = shape[0];
  if (gaps) std::fill_n(gaps, batch, 0.0);
  if (CountElements(shape) == 0) return;
  const int threads = GetThreadCount(options.threads);

  Instance prototype{};
  prototype.nodes = static_cast<int>(CountElements(shape) / batch);
  prototype.edges = energies.edges ? static_cast<int>(energies.edges->shape[1]) : 2 * prototype.nodes;
  prototype.labels = static_cast<int>(energies.unary.shape.back());
  prototype.width = energies.edges ? 0 : static_cast<int>(shape[2]);
  prototype.max_sweeps = options.max_sweeps;
  prototype.expansion_only = options.expansion_only;
  prototype.count = options.count, prototype.diversity = options.diversity;
  prototype.threads = static_cast<int>(std::max<int64_t>(1, threads / batch));
  std::optional<SharedTables> shared;
  if (energies.weights) {
    prototype.shared =
        &shared.emplace(energies.tables.data, static_cast<int>(energies.tables.shape[0]), prototype.labels);
  }
  // An empty tensor may have a null address, and a null `endpoints` denotes a grid.
  static constexpr int32_t kNoEndpoints[2] = {};

  const auto solve_instance = ChooseSolver(options);
  ParallelFor(batch, threads, [&](int64_t index) {
    Instance instance = prototype;
    instance.index = index;
    instance.unary = GetBatchElement(energies.unary, index);
    instance.edge_values = GetBatchElement(shared ? *energies.weights : energies.tables, index);
    if (energies.edges)
      instance.endpoints = instance.edges ? GetBatchElement(*energies.edges, index) : kNoEndpoints;
    if (energies.initial) instance.initial = GetBatchElement(*energies.initial, index);
    if (energies.present) instance.present = GetBatchElement(*energies.present, index);
    instance.result = labels + index * instance.count * instance.nodes;
    if (gaps) instance.gap = gaps + index;
    SolveWithHardConstraints(instance, solve_instance);
  });
}

}  // namespace agriseg::expansion
