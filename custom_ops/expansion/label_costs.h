// A vector of per-label costs, held in registers if there are few labels.
#pragma once

#include "custom_ops/expansion/simd.h"

namespace agriseg::expansion::AGRISEG_ISA {

// A cost for each label, padded with +inf. kGroups is the number of SIMD vectors, or 0 if it is dynamic.
template <int kGroups>
class LabelCosts {
 public:
  explicit LabelCosts(int stride) : stride_(stride) {}
  LabelCosts(int stride, const float* source) : stride_(stride) {
    ForEach([&](Lanes& lanes, int a) { lanes = Load(source + a); });
  }

  // Calls visit(lanes, first_label) for each group.
  template <class Visit>
  __attribute__((always_inline)) void ForEach(Visit visit) {
    if constexpr (kGroups) {
      visit(groups_[0], 0);
      if constexpr (kGroups > 1) visit(groups_[1], kLanes);
    } else {
      int i = 0;
      do visit(groups_[i], i * kLanes);
      while (++i * kLanes < stride_);
    }
  }

  Lanes& operator[](int label) { return groups_[label / kLanes]; }  // `label` is a multiple of eight.

  void Add(const float* source) {
    ForEach([&](Lanes& lanes, int a) { lanes = lanes + Load(source + a); });
  }

  void StoreTo(float* destination) {
    ForEach([&](Lanes lanes, int a) { Store(destination + a, lanes); });
  }

  float GetMin() {
    Lanes minimum = groups_[0];
    ForEach([&](Lanes lanes, int a) { minimum = a ? Min(lanes, minimum) : minimum; });
    return ReduceMin(minimum);
  }

  int FindArgMin() {
    const Lanes lowest = Broadcast(GetMin());
    if (kGroups) {
      unsigned above_minimum = 0;
      ForEach([&](Lanes lanes, int a) { above_minimum |= GreaterMask(lanes, lowest) << a; });
      return __builtin_ctz(~above_minimum);
    }
    for (int i = 0;; ++i) {
      if (const unsigned ties = GreaterMask(groups_[i], lowest) ^ 0xff)
        return i * kLanes + __builtin_ctz(ties);
    }
  }

 private:
  static_assert(kGroups <= 2);
  int stride_;
  Lanes groups_[kGroups ? kGroups : kMaxStride / kLanes];
};

// Calls `body` with the compile-time kGroups for labels padded to `stride`.
template <class Body>
auto DispatchOnGroupCount(int stride, Body body) {
  if (stride == kLanes) return body(std::integral_constant<int, 1>());
  if (stride == 2 * kLanes) return body(std::integral_constant<int, 2>());
  return body(std::integral_constant<int, 0>());
}

}  // namespace agriseg::expansion::AGRISEG_ISA
