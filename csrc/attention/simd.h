// Vectors at the native width of the instruction set being compiled, and their arithmetic.
// All of it has internal linkage, so the linker cannot swap one instruction set's copy for another's.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define HEADSCOPE_INLINE inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(8 * kLanes), aligned(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr double kLog2e = 1.4426950408889634, kLn2 = 0.6931471805599453;

template <class T>
HEADSCOPE_INLINE T min(T a, T b) {
  return a < b ? a : b;
}
// Gives b where either is NaN.
template <class T>
HEADSCOPE_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
#if defined(__AVX512F__)
HEADSCOPE_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
HEADSCOPE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#endif

constexpr int round_up(int n, int step) { return (n + step - 1) / step * step; }

HEADSCOPE_INLINE Floats splat(float x) { return x - Floats{}; }
HEADSCOPE_INLINE Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
HEADSCOPE_INLINE Doubles widen(Floats x) { return __builtin_convertvector(x, Doubles); }

HEADSCOPE_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

HEADSCOPE_INLINE float sum_of_lanes(Floats x) {
  UNROLLED_FOR (int half = kLanes / 2; half > 0; half /= 2)
    UNROLLED_FOR (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  return x[0];
}

constexpr float kLowestExponent = -127;  // exp2 of this is exactly 0

// For kLowestExponent <= x <= 0.
HEADSCOPE_INLINE Floats exp2(Floats x) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the low bits
  const Floats rounded = x + kRound;
  const Floats f = x - (rounded - kRound);
  // Minimax fit of (2^f - 1) / f on [-1/2, 1/2]; 2^f is within 1e-7 of the truth, rounding included.
  Floats slope = splat(1.533918694e-04f);
  slope = slope * f + 1.339488081e-03f;
  slope = slope * f + 9.618476965e-03f;
  slope = slope * f + 5.550346151e-02f;
  slope = slope * f + 2.402264774e-01f;
  slope = slope * f + 6.931471825e-01f;
  return (Floats)((Bits)rounded << 23) * (f * slope + 1.0f);
}

// The argument for exp2: -inf becomes finite, so that weight * exponent is 0 on masked keys. NaN stays NaN.
HEADSCOPE_INLINE Floats bounded(Floats x) { return max(splat(kLowestExponent), x); }

// cap * tanh(z / cap). Well under the cap it is z plus a small correction, so z is rounded only once.
HEADSCOPE_INLINE Floats soft_cap(Floats z, float cap, float inverse_cap) {
  const Floats x = z * inverse_cap, y = x * x;
  Floats series = splat(-5.717042567e-03f);  // minimax fit of (tanh(x) / x - 1) / x^2 for |x| <= 5/8
  series = series * y + 2.065058527e-02f;
  series = series * y - 5.374349753e-02f;
  series = series * y + 1.333149128e-01f;
  series = series * y - 3.333328393e-01f;
  const Floats near = z + z * (y * series);
  const Ints far = abs(x) > 0.625f;
  if (!any(far)) return near;
  const Floats e = exp2(bounded(abs(x) * float(-2 * kLog2e)));
  return far ? (Floats)((Bits)(cap - cap * ((e + e) / (1.0f + e))) | ((Bits)z & 0x80000000)) : near;
}

template <int First, size_t... I>
HEADSCOPE_INLINE Floats interleave(Floats a, Floats b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(First + I / 2 + I % 2 * kLanes)...});
#endif
}

// Transposes a square of kLanes vectors. The steps count vectors.
HEADSCOPE_INLINE void transpose(const Floats* from, int from_step, Floats* to, int to_step) {
  Floats rows[kLanes], mixed[kLanes];
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = from[i * from_step];
  UNROLLED_FOR (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    UNROLLED_FOR (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], std::make_index_sequence<kLanes>());
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], std::make_index_sequence<kLanes>());
    }
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) to[i * to_step] = rows[i];
}

}  // namespace
