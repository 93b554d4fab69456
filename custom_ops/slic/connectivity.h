// Converts clusters, which may have several connected components, into connected regions.
#pragma once

#include <cstdint>

#include "custom_ops/slic/lab_image.h"

namespace agriseg::slic {

// The `count` largest components of at least `min_size` pixels become regions, and the other components merge
// into them. `clusters` has the pitch of `image`; `regions` has no padding.
void EnforceConnectivity(const LabImage& image, const int32_t* clusters, int count, int min_size,
                         int32_t* regions);

}  // namespace agriseg::slic
