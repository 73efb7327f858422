// A float64 for each lane, held in two vectors. Compilers move a vector that is too wide through memory, in pieces.
#pragma once

#include "simd.h"

namespace {

struct Doubles {
  using Half = double __attribute__((vector_size(sizeof(Floats))));
  using Whole = double __attribute__((vector_size(2 * sizeof(Floats))));
  Half low, high;

  HEADSCOPE_INLINE double& operator[](int lane) { return reinterpret_cast<double*>(this)[lane]; }
};

#define HEADSCOPE_OPERATOR(op)                                                                              \
  HEADSCOPE_INLINE Doubles operator op(Doubles a, Doubles b) { return {a.low op b.low, a.high op b.high}; } \
  HEADSCOPE_INLINE Doubles operator op(Doubles a, double b) { return {a.low op b, a.high op b}; }           \
  HEADSCOPE_INLINE Doubles operator op(double a, Doubles b) { return {a op b.low, a op b.high}; }           \
  HEADSCOPE_INLINE void operator op## = (Doubles & a, Doubles b) { a = a op b; }
HEADSCOPE_OPERATOR(+)
HEADSCOPE_OPERATOR(-)
HEADSCOPE_OPERATOR(*)
HEADSCOPE_OPERATOR(/)

HEADSCOPE_INLINE Doubles widen(Floats x) {
  const Doubles::Whole whole = __builtin_convertvector(x, Doubles::Whole);
  Doubles halves;
  __builtin_memcpy(&halves, &whole, sizeof whole);
  return halves;
}

HEADSCOPE_INLINE Floats narrow(Doubles x) {
  Doubles::Whole whole;
  __builtin_memcpy(&whole, &x, sizeof whole);
  return __builtin_convertvector(whole, Floats);
}

// For x >= 1, within 1e-12. With x = 2^n m and m near 1, ln m = 2 atanh((m - 1) / (m + 1)). NaN gives a number.
HEADSCOPE_INLINE Doubles::Half log(Doubles::Half x) {
  using Words = uint64_t __attribute__((vector_size(sizeof(Floats))));
  constexpr uint64_t kRootOfHalf = 0x3fe6a09e667f3bcd, kTwoToThe52 = 0x4330000000000000;
  const Words n = ((Words)x - kRootOfHalf) >> 52;
  const Doubles::Half m = (Doubles::Half)((Words)x - (n << 52)), z = (m - 1) / (m + 1);
  Doubles::Half series{};
  UNROLLED_FOR (int power = 13; power > 0; power -= 2) series = series * (z * z) + 2.0 / power;
  return ((Doubles::Half)(n | kTwoToThe52) - 0x1p52) * kLn2 + z * series;
}

HEADSCOPE_INLINE Doubles log(Doubles x) { return {log(x.low), log(x.high)}; }

}  // namespace
