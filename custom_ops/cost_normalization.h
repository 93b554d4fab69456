// Casts costs to float32 without losing their differences to a large offset.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace agriseg {

// Subtracts from each group of `group_size` costs its minimum. Non-finite values are preserved.
template <class T>
void NormalizeCosts(const T* costs, int64_t count, int64_t group_size, float* normalized) {
  using Limits = std::numeric_limits<T>;
  for (const T* end = costs + count; costs != end; costs += group_size, normalized += group_size) {
    T lowest = Limits::max();
    for (int64_t i = 0; i < group_size; ++i) lowest = std::min(lowest, costs[i]);
    if constexpr (std::is_integral_v<T>) {
      // Unsigned, since the difference may not fit.
      for (int64_t i = 0; i < group_size; ++i) normalized[i] = static_cast<uint64_t>(costs[i]) - lowest;
    } else {
      if (lowest < Limits::lowest()) lowest = 0;
      for (int64_t i = 0; i < group_size; ++i) normalized[i] = static_cast<float>(costs[i] - lowest);
    }
  }
}

}  // namespace agriseg
