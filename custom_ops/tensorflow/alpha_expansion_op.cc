// Three ops with the same energy inputs: minimisation, diverse labellings and the optimality gap.
#include <optional>

#include "custom_ops/expansion/expansion.h"
#include "custom_ops/tensorflow/kernel.h"

namespace agriseg::tensorflow {
namespace {

class EnergyKernel {
 public:
  explicit EnergyKernel(const Attributes& attributes)
      : num_weights_(attributes.GetInt("num_weights")),
        num_edges_(attributes.GetInt("num_edges")),
        num_initial_(attributes.GetInt("num_initial")),
        num_present_(attributes.GetInt("num_present")) {
    options_.threads = attributes.GetInt("threads");
  }

 protected:
  expansion::EnergyBatch ReadEnergyBatch(KernelContext& context) const {
    expansion::EnergyBatch energies;
    energies.unary = context.NextInput<float>();
    energies.tables = context.NextInput<float>();
    energies.weights = ReadOptionalInput<float>(context, num_weights_);
    energies.edges = ReadOptionalInput<int32_t>(context, num_edges_);
    energies.initial = ReadOptionalInput<int32_t>(context, num_initial_);
    energies.present = ReadOptionalInput<bool>(context, num_present_);
    return energies;
  }

  expansion::Options options_;

 private:
  // TensorFlow has no optional inputs, so each is a list of zero or one tensors.
  template <class T>
  static std::optional<Array<const T>> ReadOptionalInput(KernelContext& context, int count) {
    if (count > 1)
      ThrowInvalidArgument("An optional input is a list of at most one tensor, but got ", count, ".");
    return count ? std::optional(context.NextInput<T>()) : std::nullopt;
  }

  int num_weights_, num_edges_, num_initial_, num_present_;
};

struct AlphaExpansionKernel : EnergyKernel {
  explicit AlphaExpansionKernel(const Attributes& attributes) : EnergyKernel(attributes) {
    options_.max_sweeps = attributes.GetInt("max_sweeps");
    options_.expansion_only = !attributes.GetInt("search");
  }

  void Compute(KernelContext& context) const {
    const expansion::EnergyBatch energies = ReadEnergyBatch(context);
    expansion::Solve(energies, options_, context.NextOutput<int32_t>(expansion::GetLabelsShape(energies)));
  }
};

struct DiverseLabellingsKernel : EnergyKernel {
  explicit DiverseLabellingsKernel(const Attributes& attributes) : EnergyKernel(attributes) {
    options_.count = attributes.GetInt("count");
  }

  void Compute(KernelContext& context) const {
    const expansion::EnergyBatch energies = ReadEnergyBatch(context);
    const auto diversity = context.NextInput<float>();
    if (!diversity.shape.empty())
      ThrowInvalidArgument("diversity has shape ", FormatShape(diversity.shape), ", but must be one number.");
    expansion::Options options = options_;
    options.diversity = *diversity.data;
    Shape shape = expansion::GetLabelsShape(energies);
    shape.insert(shape.begin() + 1, options.count);
    expansion::Solve(energies, options, context.NextOutput<int32_t>(shape));
  }
};

struct EnergyGapKernel : EnergyKernel {
  using EnergyKernel::EnergyKernel;

  void Compute(KernelContext& context) const {
    const expansion::EnergyBatch energies = ReadEnergyBatch(context);
    const Shape shape = expansion::GetLabelsShape(energies);
    int32_t* labels = context.NextOutput<int32_t>(shape);
    expansion::Solve(energies, options_, labels, context.NextOutput<double>({shape[0]}));
  }
};

template <class Kernel>
bool RegisterEnergyOp(const char* name, Specs inputs, Specs outputs, Specs attributes, ShapeFunction shape) {
  inputs.insert(inputs.begin(),
                {"unary: float", "tables: float", "weights: num_weights * float", "edges: num_edges * int32",
                 "initial: num_initial * int32", "present: num_present * bool"});
  attributes.insert(attributes.end(),
                    {"num_weights: int >= 0", "num_edges: int >= 0", "num_initial: int >= 0",
                     "num_present: int >= 0", "threads: int >= 0 = 0"});
  return Register<Kernel>(name, inputs, outputs, attributes, shape);
}

// `search` defaults to 0, so that a graph saved without that attribute produces the same labels.
[[maybe_unused]] const bool registered =
    RegisterEnergyOp<AlphaExpansionKernel>("AgrisegAlphaExpansion", {}, {"labels: int32"},
                                           {"max_sweeps: int >= -1 = -1", "search: int >= 0 = 0"},
                                           InferShapeFromInput<1>) &&
    RegisterEnergyOp<DiverseLabellingsKernel>("AgrisegDiverseLabellings", {"diversity: float"},
                                              {"labels: int32"}, {"count: int >= 1"},
                                              TF_ShapeInferenceContextSetUnknownShape) &&
    RegisterEnergyOp<EnergyGapKernel>("AgrisegEnergyGap", {}, {"labels: int32", "gaps: double"}, {},
                                      TF_ShapeInferenceContextSetUnknownShape);

}  // namespace
}  // namespace agriseg::tensorflow
