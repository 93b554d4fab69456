#include "custom_ops/slic/slic.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "custom_ops/parallel.h"
#include "custom_ops/slic/connectivity.h"
#include "custom_ops/slic/lab_image.h"

namespace agriseg::slic {
namespace {

constexpr float kSearchRadius = 1.25f;       // In cells of the initial grid.
constexpr float kMinSamplesPerCell = 5;      // Along each axis, when centres are fitted.
constexpr float kMinRegionFraction = 0.25f;  // A component below this fraction of a cell is always merged.
constexpr float kMaxCompactness = 1e6f;

struct Center {
  float l = 0, a = 0, b = 0, y = 0, x = 0;
};

// The size of a cell of the initial grid, in pixels of the image being clustered.
struct Cell {
  float height, width;
};

// Assigns to `cluster` the pixels of one row that are nearer to it than to their current centre.
// Auto-vectorised.
void AssignRow(const float* __restrict l, const float* __restrict a, const float* __restrict b,
               const float* __restrict x_distances, float y_distance, Center center, int32_t cluster,
               int blocks, float* __restrict min_distances, int32_t* __restrict clusters) {
  for (int x = 0; x < blocks * kBlock; ++x) {
    const float dl = l[x] - center.l, da = a[x] - center.a, db = b[x] - center.b;
    const float distance = (dl * dl + da * da) + (db * db + (x_distances[x] + y_distance));
    const int32_t nearer = -static_cast<int32_t>(distance < min_distances[x]);
    clusters[x] ^= (clusters[x] ^ cluster) & nearer;
    min_distances[x] = distance < min_distances[x] ? distance : min_distances[x];
  }
}

class Clustering {
 public:
  Clustering(const LabImage& image, Cell cell, float compactness)
      : image_(image),
        cell_(cell),
        weight_(compactness * compactness / (cell.height * cell.width)),
        min_distances_(image.l.size()),
        x_distances_(image.pitch),
        clusters_(image.l.size()) {}

  // Assigns each pixel to the nearest centre within the search radius. Other pixels keep their cluster.
  const int32_t* AssignPixels(const std::vector<Center>& centers) {
    std::fill(min_distances_.begin(), min_distances_.end(), std::numeric_limits<float>::infinity());
    for (int32_t cluster = 0; cluster < static_cast<int32_t>(centers.size()); ++cluster) {
      const Center center = centers[cluster];
      const auto [top, bottom] = GetSearchRange(center.y, kSearchRadius * cell_.height, image_.height);
      const auto [start, end] = GetSearchRange(center.x, kSearchRadius * cell_.width, image_.width);
      const int left = start / kBlock * kBlock, blocks = (end - left + kBlock - 1) / kBlock;
      for (int x = 0; x < blocks * kBlock; ++x) {
        x_distances_[x] = weight_ * (left + x - center.x) * (left + x - center.x);
      }
      for (int y = top; y < bottom; ++y) {
        const size_t offset = image_.GetRowOffset(y) + left;
        AssignRow(&image_.l[offset], &image_.a[offset], &image_.b[offset], x_distances_.data(),
                  weight_ * (y - center.y) * (y - center.y), center, cluster, blocks, &min_distances_[offset],
                  &clusters_[offset]);
      }
    }
    return clusters_.data();
  }

  // Moves each centre that has pixels to their mean.
  void UpdateCenters(std::vector<Center>& centers) const {
    struct Sum {
      float l = 0, a = 0, b = 0, count = 0, y = 0, x = 0;
    };
    std::vector<Sum> sums(centers.size());
    for (int y = 0; y < image_.height; ++y) {
      for (int x = 0; x < image_.width; ++x) {
        const size_t offset = image_.GetRowOffset(y) + x;
        Sum& sum = sums[clusters_[offset]];
        sum = {sum.l + image_.l[offset],
               sum.a + image_.a[offset],
               sum.b + image_.b[offset],
               sum.count + 1,
               sum.y + y,
               sum.x + x};
      }
    }
    for (size_t cluster = 0; cluster < centers.size(); ++cluster) {
      const auto [l, a, b, count, y, x] = sums[cluster];
      if (count > 0) centers[cluster] = {l / count, a / count, b / count, y / count, x / count};
    }
  }

  // Initialises one cluster for each cell of a grid.
  void InitializeGrid(int rows, int columns) {
    std::vector<int32_t> column_by_x(image_.width);
    for (int x = 0; x < image_.width; ++x) column_by_x[x] = int64_t{x} * columns / image_.width;
    for (int y = 0; y < image_.height; ++y) {
      const int32_t first = int64_t{y} * rows / image_.height * columns;
      for (int x = 0; x < image_.width; ++x) clusters_[image_.GetRowOffset(y) + x] = first + column_by_x[x];
    }
  }

 private:
  // Returns the non-empty range of pixels within `radius` of `center_position`.
  static std::pair<int, int> GetSearchRange(float center_position, float radius, int size) {
    const int start = std::clamp(static_cast<int>(center_position - radius + 1), 0, size - 1);
    return {start, std::clamp(static_cast<int>(center_position + radius + 1), start + 1, size)};
  }

  const LabImage& image_;
  const Cell cell_;
  const float weight_;  // The weight of squared pixel distance relative to squared colour distance.
  std::vector<float> min_distances_, x_distances_;
  std::vector<int32_t> clusters_;
};

std::vector<Center> FitCenters(const LabImage& image, int rows, int columns, Cell cell,
                               const Options& options) {
  const int stride =
      std::max(1, static_cast<int>(std::min(cell.height, cell.width) / kMinSamplesPerCell + 0.5f));
  const LabImage sample = image.Subsample(stride);
  Clustering clustering(sample, {cell.height / stride, cell.width / stride}, options.compactness);
  std::vector<Center> centers(static_cast<size_t>(rows) * columns);
  clustering.InitializeGrid(rows, columns);
  clustering.UpdateCenters(centers);
  for (int iteration = 1; iteration < options.iterations; ++iteration) {
    clustering.AssignPixels(centers);
    clustering.UpdateCenters(centers);
  }
  for (Center& center : centers) {
    center.y = center.y * stride + stride / 2;
    center.x = center.x * stride + stride / 2;
  }
  return centers;
}

void SegmentFrame(const LabImage& image, const Options& options, int32_t* regions) {
  const double cell_size = std::sqrt(static_cast<double>(image.height) * image.width / options.count);
  const int rows =
      std::clamp<int>(std::lround(image.height / cell_size), 1, std::min(image.height, options.count));
  const int columns = std::clamp(options.count / rows, 1, image.width);
  const Cell cell{static_cast<float>(image.height) / rows, static_cast<float>(image.width) / columns};
  Clustering clustering(image, cell, options.compactness);
  const int32_t* clusters = clustering.AssignPixels(FitCenters(image, rows, columns, cell, options));
  EnforceConnectivity(image, clusters, options.count,
                      static_cast<int>(kMinRegionFraction * cell.height * cell.width), regions);
}

}  // namespace

Shape GetRegionsShape(const Array<const float>& images) {
  const Shape& shape = images.shape;
  if (shape.size() != 4 || shape[3] != 3) {
    ThrowInvalidArgument("images has shape ", FormatShape(shape), ", but must be RGB of shape (B, H, W, 3).");
  }
  if (shape[1] > kMaxPixels || shape[2] > kMaxPixels || shape[1] * shape[2] > kMaxPixels) {
    ThrowInvalidArgument("images has shape ", FormatShape(shape), ", over ", kMaxPixels,
                         " pixels a frame. Scale it down.");
  }
  return {shape[0], shape[1], shape[2]};
}

void ComputeSuperpixels(const Array<const float>& images, const Options& options, int32_t* regions) {
  const Shape shape = GetRegionsShape(images);
  if (options.count < 1) ThrowInvalidArgument("count is ", options.count, ", but must be at least 1.");
  if (options.iterations < 1)
    ThrowInvalidArgument("iterations is ", options.iterations, ", but must be at least 1.");
  if (!(options.compactness > 0 && options.compactness <= kMaxCompactness)) {
    ThrowInvalidArgument("compactness is ", options.compactness, ", but must be above 0 and at most ",
                         kMaxCompactness, ".");
  }
  if (CountElements(shape) == 0) return;
  const int height = static_cast<int>(shape[1]), width = static_cast<int>(shape[2]);
  ParallelFor(shape[0], GetThreadCount(options.threads), [&](int64_t frame) {
    const int64_t first = frame * height * width;
    SegmentFrame(LabImage::FromRgb(images.data + 3 * first, height, width), options, regions + first);
  });
}

}  // namespace agriseg::slic
