// SLIC superpixels (Achanta et al., PAMI 2012): k-means on colour and position, in which each centre is
// compared only with nearby pixels. There are two differences from the paper:
//   - Centres are fitted on a subsample of the pixels, and only the last pass visits all pixels.
//   - A disconnected fragment merges with the neighbour closest in colour, not the one scanned last.
#pragma once

#include <cstdint>

#include "custom_ops/array.h"

namespace agriseg::slic {

inline constexpr int64_t kMaxPixels = int64_t{1} << 27;  // Per frame.

struct Options {
  int count = 1000;        // The maximum number of regions per frame.
  float compactness = 10;  // The CIELAB distance that is equivalent to one region's width.
  int iterations = 10;
  int threads = 0;  // Passed to GetThreadCount.
};

// Returns (B, H, W). Throws std::invalid_argument unless `images` is (B, H, W, 3) and within kMaxPixels.
Shape GetRegionsShape(const Array<const float>& images);

// Fills `regions`, (B, H, W), from sRGB values that are rounded and clipped to [0, 255]. Each region is
// 4-connected, and a frame's ids are consecutive from 0 in raster order. Throws std::invalid_argument on an
// invalid option or a non-finite value.
void ComputeSuperpixels(const Array<const float>& images, const Options& options, int32_t* regions);

}  // namespace agriseg::slic
