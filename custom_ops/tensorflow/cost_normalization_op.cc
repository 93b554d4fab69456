#include "custom_ops/cost_normalization.h"
#include "custom_ops/tensorflow/kernel.h"

namespace agriseg::tensorflow {
namespace {

template <class T>
class CostNormalizationKernel {
 public:
  explicit CostNormalizationKernel(const Attributes& attributes) : axes_(attributes.GetInt("axes")) {}

  void Compute(KernelContext& context) const {
    const auto [costs, shape] = context.NextInput<T>();
    const Shape group_shape(shape.end() - std::min(axes_, shape.size()), shape.end());
    NormalizeCosts(costs, CountElements(shape), CountElements(group_shape), context.NextOutput<float>(shape));
  }

 private:
  size_t axes_;  // The number of trailing axes that form one node's or one table's costs.
};

[[maybe_unused]] const bool registered =
    Register<CostNormalizationKernel<double>>("AgrisegLevelReals", {"costs: double"}, {"levelled: float"},
                                              {"axes: int >= 1"}, InferShapeFromInput<0>) &&
    Register<CostNormalizationKernel<int64_t>>("AgrisegLevelIntegers", {"costs: int64"}, {"levelled: float"},
                                               {"axes: int >= 1"}, InferShapeFromInput<0>);

}  // namespace
}  // namespace agriseg::tensorflow
