// Distinguishes tables for which expansion moves are exact from those that need local_search.h.
#pragma once

#include "custom_ops/expansion/simd.h"

namespace agriseg::expansion::AGRISEG_ISA {

// Whether V(a, b) + V(c, c) ≤ V(a, c) + V(c, b) for all labels, to within rounding.
__attribute__((noinline)) inline bool SatisfiesTriangleInequality(const float* table, int labels) {
  // Fast path: the inequality holds if no entry exceeds the sum of two others. The off-diagonal entries lie
  // in runs of `labels` between the diagonal ones.
  float diagonal = table[0];
  Lanes low = Broadcast(INFINITY), high = Broadcast(INFINITY);  // `high` is negated.
  for (int a = 1; a < labels; ++a) {
    const float* end = table + a * (labels + 1);
    diagonal = Max(diagonal, *end);
    ForEachGroup(end - labels, labels, [&](size_t, Lanes group) {
      low = Min(low, group),
      high = Min(group * Broadcast(0) - group, high);  // Padding becomes NaN, which Min ignores.
    });
  }
  if (labels == 1 || Max(-ReduceMin(high), diagonal) + diagonal <= 2 * ReduceMin(low)) return true;

  // For each a, find the shortest path to each b through any c.
  for (const float* row = table; row < table + labels * labels; row += labels) {
    float detours[kMaxLabels];
    for (int c = 0; c < labels; ++c) {
      const float diagonal_cost = table[c * (labels + 1)];
      detours[c] = row[c] - diagonal_cost + (Abs(row[c]) + Abs(diagonal_cost)) * kRelativeTolerance;
    }
    unsigned violations = 0;
    ForEachGroup(row, labels, [&](size_t b, Lanes direct) {
      Lanes minimum = Broadcast(INFINITY);
#pragma GCC unroll 4
      for (int c = 0; c < labels; ++c)
        minimum = Min(LoadUpTo(table + c * labels + b, labels) + Broadcast(detours[c]), minimum);
      violations |= GreaterMask(direct - minimum, Abs(direct) * kRelativeTolerance);
    });
    if (violations) return false;
  }
  return true;
}

}  // namespace agriseg::expansion::AGRISEG_ISA
