// A planar image in CIELAB.
#pragma once

#include <cstddef>
#include <vector>

namespace agriseg::slic {

// Rows are padded to a multiple of this many pixels, so that loops over them need no scalar tail.
inline constexpr int kBlock = 4;

struct LabImage {
  LabImage(int height, int width);

  // From interleaved sRGB, under D65. Throws std::invalid_argument if a value is not finite.
  static LabImage FromRgb(const float* rgb, int height, int width);

  // Every `stride`-th pixel of every `stride`-th row, from (stride / 2, stride / 2).
  LabImage Subsample(int stride) const;

  size_t GetRowOffset(int y) const { return static_cast<size_t>(y) * pitch; }

  int height, width, pitch;
  std::vector<float> l, a, b;
};

}  // namespace agriseg::slic
