// Vectors at the native width of the instruction set being compiled, and their arithmetic.
// All of it has internal linkage, so the linker cannot swap one instruction set's copy for another's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINED __attribute__((always_inline))
#define HEADSCOPE_INLINE inline INLINED
#define UNROLLED_FOR _Pragma("GCC unroll 32") for

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr double kLog2e = 1.4426950408889634, kLn2 = 0.6931471805599453;

template <class T>
HEADSCOPE_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
// Gives b where either is NaN.
template <class T>
HEADSCOPE_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
#if defined(__AVX512F__)
HEADSCOPE_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
HEADSCOPE_INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
HEADSCOPE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
HEADSCOPE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#endif

constexpr int round_up(int n, int step) { return (n + step - 1) / step * step; }

HEADSCOPE_INLINE Floats splat(float x) { return x - Floats{}; }
HEADSCOPE_INLINE Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }

HEADSCOPE_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Keeps the compiler from putting off the computation of x until its use.
HEADSCOPE_INLINE Floats in_order(Floats x) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#endif
  return x;
}

// While one exists, results under 1e-38 are 0. Sharp attention has many, and some processors take 100 cycles on each.
struct FlushTinyResults {
#if defined(__x86_64__)
  const unsigned before = _mm_getcsr();
  FlushTinyResults() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushTinyResults() { _mm_setcsr(before); }
#endif
};

// Bit n is set where lane n is.
HEADSCOPE_INLINE uint32_t lane_bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  mask &= Ints{1, 2, 4, 8};
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

HEADSCOPE_INLINE bool any(Ints mask) { return lane_bits(mask); }

constexpr float kLowestExponent = -127;  // exp2 of this is exactly 0

// For kLowestExponent <= x <= 0. Each step is taken for all N vectors at once, so that none waits for its last one.
template <int N>
HEADSCOPE_INLINE void exp2(const Floats (&x)[N], Floats (&power)[N]) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the low bits
  // Minimax fit of 2^f on [-1/2, 1/2], within 1e-7 of the truth, rounding included.
  constexpr float kSeries[] = {
      1.533918694e-04f, 1.339488081e-03f, 9.618476965e-03f, 5.550346151e-02f, 2.402264774e-01f, 6.931471825e-01f, 1.0f};
  Floats rounded[N], f[N];
  UNROLLED_FOR (int i = 0; i < N; ++i) rounded[i] = x[i] + kRound;
  UNROLLED_FOR (int i = 0; i < N; ++i) f[i] = x[i] - (rounded[i] - kRound), power[i] = splat(kSeries[0]);
  UNROLLED_FOR (int n = 1; n < 7; ++n)
    UNROLLED_FOR (int i = 0; i < N; ++i) power[i] = in_order(power[i] * f[i] + kSeries[n]);
  UNROLLED_FOR (int i = 0; i < N; ++i) power[i] *= (Floats)((Bits)rounded[i] << 23);
}

HEADSCOPE_INLINE Floats exp2(Floats x) {
  Floats power[1];
  exp2({x}, power);
  return power[0];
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

// The lanes I of a and b, laid end to end.
template <int... I>
HEADSCOPE_INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Ints{I...});
#endif
}

// Within each run of Run lanes: a[First], b[First], a[First + 1], b[First + 1], ...
template <int Run, int First, size_t... I>
HEADSCOPE_INLINE Floats interleave(Floats a, Floats b, std::index_sequence<I...>) {
  return shuffle<(I / Run * Run + First + I % Run / 2 + I % 2 * kLanes)...>(a, b);
}

// Transposes a square of kLanes vectors. The steps count vectors.
HEADSCOPE_INLINE void transpose(const Floats* from, int from_step, Floats* to, int to_step) {
  Floats rows[kLanes], mixed[kLanes];
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = from[i * from_step];
  constexpr int kHalf = kLanes / 2;
  constexpr auto kEach = std::make_index_sequence<kLanes>();
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Only whole halves of a vector change sides cheaply, so they do that first.
  UNROLLED_FOR (int i = 0; i < kHalf; ++i) {
    mixed[i] = _mm256_permute2f128_ps(rows[i], rows[i + kHalf], 0x20);
    mixed[i + kHalf] = _mm256_permute2f128_ps(rows[i], rows[i + kHalf], 0x31);
  }
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  constexpr int kSquare = kHalf;
#else
  constexpr int kSquare = kLanes;
#endif
  UNROLLED_FOR (int round = 0; round < __builtin_ctz(kSquare); ++round) {
    UNROLLED_FOR (int i = 0; i < kHalf; ++i) {
      const int first = i / (kSquare / 2) * kSquare + i % (kSquare / 2), second = first + kSquare / 2;
      mixed[2 * i] = interleave<kSquare, 0>(rows[first], rows[second], kEach);
      mixed[2 * i + 1] = interleave<kSquare, kSquare / 2>(rows[first], rows[second], kEach);
    }
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) to[i * to_step] = rows[i];
}

}  // namespace
