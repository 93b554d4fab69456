#include "custom_ops/slic/lab_image.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "custom_ops/array.h"

namespace agriseg::slic {
namespace {

// Tristimulus values are integer multiples of 1 / kWhite, which resolves the darkest greys.
constexpr int kWhite = 1 << 14;

struct LookupTables {
  LookupTables() {
    // The rows compute X, Y and Z relative to the white point.
    constexpr double kFromLinear[3][3] = {
        {0.433953, 0.376219, 0.189828}, {0.212671, 0.715160, 0.072169}, {0.017758, 0.109477, 0.872765}};
    for (int value = 0; value < 256; ++value) {
      const double fraction = value / 255.0;
      const double linear = fraction > 0.04045 ? std::pow((fraction + 0.055) / 1.055, 2.4) : fraction / 12.92;
      for (int channel = 0; channel < 3; ++channel) {
        for (int axis = 0; axis < 3; ++axis) {
          const uint64_t contribution = std::lround(kFromLinear[axis][channel] * linear * kWhite);
          xyz[channel][value] |= contribution << (16 * axis);
        }
      }
    }
    for (int value = 0; value < kWhite + 3; ++value) {
      const double fraction = static_cast<double>(value) / kWhite;
      cube_root[value] =
          static_cast<float>(fraction > 0.008856 ? std::cbrt(fraction) : 7.787 * fraction + 16.0 / 116);
    }
  }

  uint64_t xyz[3][256] = {};    // A channel's contributions to X, Y and Z, packed in 16 bits each.
  float cube_root[kWhite + 3];  // Three rounded terms can exceed kWhite.
};

}  // namespace

LabImage::LabImage(int height, int width)
    : height(height),
      width(width),
      pitch((width + kBlock - 1) / kBlock * kBlock),
      l(GetRowOffset(height)),
      a(GetRowOffset(height)),
      b(GetRowOffset(height)) {}

LabImage LabImage::FromRgb(const float* rgb, int height, int width) {
  static const LookupTables tables;
  LabImage image(height, width);
  std::vector<int32_t> levels(3 * static_cast<size_t>(width));
  for (int y = 0; y < height; ++y, rgb += levels.size()) {
    int has_non_finite = 0;
    for (size_t i = 0; i < levels.size(); ++i) {
      has_non_finite |= !(std::fabs(rgb[i]) <= std::numeric_limits<float>::max());
    }
    if (has_non_finite)
      ThrowInvalidArgument("images contains NaN or an infinity in row ", y,
                           ", but must be RGB from 0 to 255.");
    for (size_t i = 0; i < levels.size(); ++i) {
      levels[i] = static_cast<int32_t>(std::min(std::max(rgb[i] + 0.5f, 0.0f), 255.0f));
    }
    const int32_t* level = levels.data();
    for (size_t offset = image.GetRowOffset(y); offset < image.GetRowOffset(y) + width;
         ++offset, level += 3) {
      const uint64_t xyz = tables.xyz[0][level[0]] + tables.xyz[1][level[1]] + tables.xyz[2][level[2]];
      const float fx = tables.cube_root[xyz & 0xFFFF], fy = tables.cube_root[xyz >> 16 & 0xFFFF];
      image.l[offset] = 116 * fy - 16;
      image.a[offset] = 500 * (fx - fy);
      image.b[offset] = 200 * (fy - tables.cube_root[xyz >> 32]);
    }
  }
  return image;
}

LabImage LabImage::Subsample(int stride) const {
  const int first = stride / 2;
  LabImage sample((height - first + stride - 1) / stride, (width - first + stride - 1) / stride);
  for (int y = 0; y < sample.height; ++y) {
    size_t source = GetRowOffset(first + y * stride) + first;
    for (size_t destination = sample.GetRowOffset(y); destination < sample.GetRowOffset(y) + sample.width;
         ++destination, source += stride) {
      sample.l[destination] = l[source], sample.a[destination] = a[source], sample.b[destination] = b[source];
    }
  }
  return sample;
}

}  // namespace agriseg::slic
