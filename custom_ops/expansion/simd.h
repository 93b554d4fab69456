// SIMD vectors of eight floats, one lane per label. Every operation rounds like its scalar equivalent, so all
// instruction sets produce the same labels.
#pragma once

#include "custom_ops/expansion/common_includes.h"

namespace agriseg::expansion::AGRISEG_ISA {

// A difference below this fraction of its operands is treated as rounding error.
constexpr float kRelativeTolerance = 0x1p-21f;

inline float Min(float a, float b) { return a < b ? a : b; }
inline float Max(float a, float b) { return a > b ? a : b; }
inline float Abs(float a) { return std::fabs(a); }

#ifdef AGRISEG_AVX2

// Unlike __m256, this type aliases only floats, so a store does not make the compiler reload everything else.
using Vector = float __attribute__((vector_size(32)));
typedef Vector UnalignedVector __attribute__((aligned(4)));  // Clang ignores this alignment in a `using`.

struct Lanes {
  Vector v;
};

inline Lanes Broadcast(float a) { return {_mm256_set1_ps(a)}; }
inline Lanes Load(const float* source) { return {_mm256_loadu_ps(source)}; }
inline void Store(float* destination, Lanes a) { *reinterpret_cast<UnalignedVector*>(destination) = a.v; }
inline Lanes operator+(Lanes a, Lanes b) { return {_mm256_add_ps(a.v, b.v)}; }
inline Lanes operator-(Lanes a, Lanes b) { return {_mm256_sub_ps(a.v, b.v)}; }
inline Lanes operator*(Lanes a, Lanes b) { return {_mm256_mul_ps(a.v, b.v)}; }
inline Lanes Min(Lanes a, Lanes b) { return {_mm256_min_ps(a.v, b.v)}; }
inline Lanes Max(Lanes a, Lanes b) { return {_mm256_max_ps(a.v, b.v)}; }
inline Lanes Abs(Lanes a) { return {_mm256_andnot_ps(_mm256_set1_ps(-0.0f), a.v)}; }
// Bit i is set if a > b in lane i.
inline unsigned GreaterMask(Lanes a, Lanes b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a.v, b.v, _CMP_GT_OQ));
}

inline float ReduceMin(Lanes a) {
  __m128 v = _mm_min_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
  v = _mm_min_ps(v, _mm_movehl_ps(v, v));
  return _mm_cvtss_f32(_mm_min_ss(v, _mm_movehdup_ps(v)));
}

// Lane i of the result is the minimum of rows[i].
inline Lanes ReduceMinOfRows(const Lanes* rows) {
  const auto reduce_pair = [&](int i) {
    return _mm256_min_ps(_mm256_unpacklo_ps(rows[i].v, rows[i + 1].v),
                         _mm256_unpackhi_ps(rows[i].v, rows[i + 1].v));
  };
  const auto reduce_quad = [&](int i) {
    const __m256 a = reduce_pair(i), b = reduce_pair(i + 2);
    return _mm256_min_ps(_mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xee));
  };
  const __m256 a = reduce_quad(0), b = reduce_quad(4);
  return {_mm256_min_ps(_mm256_blend_ps(a, b, 0xf0), _mm256_permute2f128_ps(a, b, 0x21))};
}

// Loads min(count, 8) floats. The other lanes are +inf.
inline Lanes LoadUpTo(const float* source, int count) {
  if (count >= kLanes) return Load(source);
  const __m256i load_mask =
      _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return {_mm256_blendv_ps(Broadcast(INFINITY).v, _mm256_maskload_ps(source, load_mask),
                           _mm256_castsi256_ps(load_mask))};
}

// The lane-wise maximum magnitude, with NaN as the largest. `largest` must be non-negative.
inline Lanes MaxMagnitude(Lanes largest, Lanes a) {
  return {
      _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(largest.v), _mm256_castps_si256(Abs(a).v)))};
}

#else

using Half = float __attribute__((vector_size(16)));
using Bits = int32_t __attribute__((vector_size(16)));

struct Lanes {
  Half low, high;
};

inline Lanes Broadcast(float a) { return {Half{a, a, a, a}, Half{a, a, a, a}}; }
inline Lanes Load(const float* source) {
  Lanes a;
  std::memcpy(&a, source, sizeof a);
  return a;
}
inline void Store(float* destination, Lanes a) { std::memcpy(destination, &a, sizeof a); }
inline Lanes operator+(Lanes a, Lanes b) { return {a.low + b.low, a.high + b.high}; }
inline Lanes operator-(Lanes a, Lanes b) { return {a.low - b.low, a.high - b.high}; }
inline Lanes operator*(Lanes a, Lanes b) { return {a.low * b.low, a.high * b.high}; }
inline Lanes Min(Lanes a, Lanes b) {
  return {a.low < b.low ? a.low : b.low, a.high < b.high ? a.high : b.high};
}
inline Lanes Max(Lanes a, Lanes b) {
  return {a.low > b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
}
inline Lanes Abs(Lanes a) { return {Half(Bits(a.low) & INT32_MAX), Half(Bits(a.high) & INT32_MAX)}; }
inline unsigned GreaterMask(Lanes a, Lanes b) {
  const Bits bits = ((a.low > b.low) & Bits{1, 2, 4, 8}) | ((a.high > b.high) & Bits{16, 32, 64, 128});
  return bits[0] | bits[1] | bits[2] | bits[3];
}

inline float ReduceMin(Lanes a) {
  const Half v = a.low < a.high ? a.low : a.high;
  return Min(Min(v[0], v[1]), Min(v[2], v[3]));
}

inline Lanes ReduceMinOfRows(const Lanes* rows) {
  const auto get_lane = [&](int i) { return ReduceMin(rows[i]); };
  return {Half{get_lane(0), get_lane(1), get_lane(2), get_lane(3)},
          Half{get_lane(4), get_lane(5), get_lane(6), get_lane(7)}};
}

inline Lanes LoadUpTo(const float* source, int count) {
  if (count >= kLanes) return Load(source);
  const auto get_lane = [&](int i) { return i < count ? source[i] : INFINITY; };
  return {Half{source[0], get_lane(1), get_lane(2), get_lane(3)},
          Half{get_lane(4), get_lane(5), get_lane(6), INFINITY}};
}

inline Lanes MaxMagnitude(Lanes largest, Lanes a) {
  const auto larger = [](Half x, Half y) { return Bits(x) > Bits(y) ? x : y; };
  return {larger(largest.low, Abs(a).low), larger(largest.high, Abs(a).high)};
}

#endif

// Gathers up to eight floats that are `step` apart. Lanes past `count` repeat the first.
inline Lanes GatherUpTo(const float* source, size_t step, int count) {
#ifdef AGRISEG_AVX2
  // Broadcasts and blends are cheaper than inserts, and than the gather instruction on AMD.
  const auto get_lane = [&](int i) { return _mm256_broadcast_ss(source + i * step); };
  __m256 v = get_lane(0);
  if (count > 1) v = _mm256_blend_ps(v, get_lane(1), 2);
  if (count > 2) v = _mm256_blend_ps(v, get_lane(2), 4);
  if (count > 3) v = _mm256_blend_ps(v, get_lane(3), 8);
  if (count > 4) v = _mm256_blend_ps(v, get_lane(4), 16);
  if (count > 5) v = _mm256_blend_ps(v, get_lane(5), 32);
  if (count > 6) v = _mm256_blend_ps(v, get_lane(6), 64);
  if (count > 7) v = _mm256_blend_ps(v, get_lane(7), 128);
  return {v};
#else
  const auto get_lane = [&](int i) { return source[i < count ? i * step : 0]; };
  return {Half{get_lane(0), get_lane(1), get_lane(2), get_lane(3)},
          Half{get_lane(4), get_lane(5), get_lane(6), get_lane(7)}};
#endif
}

inline Lanes operator*(Lanes a, float b) { return a * Broadcast(b); }

inline Lanes operator-(Lanes a) { return a * -1.0f; }

// For code that is generic over one label (T = float) and eight (T = Lanes).
template <class T>
T BroadcastAs(float a) {
  if constexpr (std::is_same_v<T, Lanes>)
    return Broadcast(a);
  else
    return a;
}

template <class T>
T LoadAs(const float* source) {
  if constexpr (std::is_same_v<T, Lanes>)
    return Load(source);
  else
    return *source;
}

// Calls visit(start, lanes) on groups of eight that cover `count` floats in order. The last group overlaps
// the one before it; with fewer than eight floats, the only group is padded as LoadUpTo does.
template <class Visit>
inline void ForEachGroup(const float* values, size_t count, Visit visit) {
  if (count < kLanes) return visit(0, LoadUpTo(values, static_cast<int>(count)));
  for (size_t start = 0; start < count - kLanes; start += kLanes) visit(start, Load(values + start));
  visit(count - kLanes, Load(values + count - kLanes));
}

struct Extremes {
  float lowest;
  bool within_limit;  // Every magnitude is below the limit, and none is NaN.
};

inline Extremes FindExtremes(const float* values, size_t count, float limit) {
  Extremes result{INFINITY, true};
  if (count < kLanes) {
    for (size_t i = 0; i < count; ++i)
      result = {Min(result.lowest, values[i]), result.within_limit && Abs(values[i]) < limit};
    return result;
  }
  Lanes lowest = Broadcast(INFINITY), largest = Broadcast(0);
  ForEachGroup(values, count, [&](size_t, Lanes group) {
    lowest = Min(lowest, group), largest = MaxMagnitude(largest, group);
  });
  return {ReduceMin(lowest), GreaterMask(Broadcast(limit), largest) == 0xff};
}

// Returns the index of the first minimum of `count` values. With NaN it is an arbitrary index below `count`.
inline int ArgMin(const float* values, int count) {
  Lanes lowest = Broadcast(INFINITY);
  ForEachGroup(values, count, [&](size_t, Lanes group) { lowest = Min(group, lowest); });
  lowest = Broadcast(ReduceMin(lowest));
  if (count > 64) return std::find(values, values + count - 1, ReduceMin(lowest)) - values;
  uint64_t ties = 0;
  ForEachGroup(values, count, [&](size_t start, Lanes group) {
    ties |= uint64_t{GreaterMask(group, lowest) ^ 0xff} << start;
  });
  return __builtin_ctzll(ties);
}

// Computes the ArgMin of each of `count` rows of `size` values, reducing eight rows at a time.
inline void ArgMinOfRows(const float* values, int size, int count, uint8_t* __restrict result) {
  // A load of a row shorter than eight extends into the following rows, so the last rows use ArgMin.
  const int vectorized_count =
      size > 2 * kLanes ? 0 : std::max(count - (size < kLanes ? kLanes : 0), 0) / kLanes * kLanes;
  const int tail_offset = std::max(size - kLanes, 0);
  float padding[kLanes];
  for (int i = 0; i < kLanes; ++i) padding[i] = i < size ? -INFINITY : INFINITY;
  for (int first = 0; first < vectorized_count; first += kLanes, values += kLanes * size) {
    Lanes rows[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i)
      rows[i] = Max(Min(Load(values + i * size), Load(values + i * size + tail_offset)), Load(padding));
    float lowest[kLanes];
    Store(lowest, ReduceMinOfRows(rows));
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) {
      const auto ties = [&](int start) {
        return (GreaterMask(Load(values + i * size + start), Broadcast(lowest[i])) ^ 0xff) << start;
      };
      result[first + i] = __builtin_ctz(ties(0) | ties(tail_offset) | 1 << (size - 1));
    }
  }
  for (int i = vectorized_count; i < count; ++i, values += size) result[i] = ArgMin(values, size);
}

}  // namespace agriseg::expansion::AGRISEG_ISA
