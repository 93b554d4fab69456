#include "custom_ops/slic/slic.h"
#include "custom_ops/tensorflow/kernel.h"

namespace agriseg::tensorflow {
namespace {

class SuperpixelsKernel {
 public:
  explicit SuperpixelsKernel(const Attributes& attributes) {
    options_.compactness = attributes.GetFloat("compactness");
    options_.iterations = attributes.GetInt("iterations");
    options_.threads = attributes.GetInt("threads");
  }

  void Compute(KernelContext& context) const {
    const auto images = context.NextInput<float>();
    const auto count = context.NextInput<int32_t>();
    if (!count.shape.empty())
      ThrowInvalidArgument("count has shape ", FormatShape(count.shape), ", but must be one number.");
    slic::Options options = options_;
    options.count = *count.data;
    slic::ComputeSuperpixels(images, options, context.NextOutput<int32_t>(slic::GetRegionsShape(images)));
  }

 private:
  slic::Options options_;
};

[[maybe_unused]] const bool registered = Register<SuperpixelsKernel>(
    "AgrisegSuperpixels", {"images: float", "count: int32"}, {"regions: int32"},
    {"compactness: float = 10", "iterations: int = 10", "threads: int >= 0 = 0"}, InferShapeFromInput<1>);

}  // namespace
}  // namespace agriseg::tensorflow
