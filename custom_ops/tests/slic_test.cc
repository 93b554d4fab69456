#include "custom_ops/slic/slic.h"

#include <algorithm>
#include <vector>

#include "custom_ops/tests/test_runner.h"

namespace agriseg::test {
namespace {

// Flood-fills the connected component of (y, x) with -1.
void EraseComponent(std::vector<int32_t>& regions, int height, int width, int y, int x, int id) {
  if (y < 0 || y >= height || x < 0 || x >= width || regions[y * width + x] != id) return;
  regions[y * width + x] = -1;
  for (int step : {-1, 1}) {
    EraseComponent(regions, height, width, y + step, x, id);
    EraseComponent(regions, height, width, y, x + step, id);
  }
}

TEST(SuperpixelsAreConnectedAndNumberedInOrder) {
  ForEachSeed(300, [](Random& random) {
    const int height = 1 + random.DrawBelow(40), width = 1 + random.DrawBelow(40),
              contrast = random.DrawBelow(3) * 200;
    std::vector<float> image(3 * height * width);
    for (float& value : image) value = 128 + (random.DrawUniform() - 0.5f) * contrast;
    slic::Options options;
    options.count = 1 + random.DrawBelow(random.DrawOneIn(4) ? 5000 : 30);
    options.compactness = 0.01f + 40 * random.DrawUniform();
    options.iterations = 1 + random.DrawBelow(10);
    std::vector<int32_t> regions(height * width);
    slic::ComputeSuperpixels({image.data(), {1, height, width, 3}}, options, regions.data());
    CHECK(*std::min_element(regions.begin(), regions.end()) == 0);
    int region_count = 0;
    for (int offset = 0; offset < height * width; ++offset) {
      if (regions[offset] < 0) continue;
      CHECK(regions[offset] == region_count);
      EraseComponent(regions, height, width, offset / width, offset % width, region_count++);
    }
    CHECK(region_count <= options.count);
  });
}

}  // namespace
}  // namespace agriseg::test
