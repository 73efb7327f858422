// The matrix product. Entries of `a` are broadcast, so it may have any strides; rows of `b` and `c` are vectors.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace headscope::linalg {
namespace {

template <class T>
struct Simd {
  typedef T Vector __attribute__((vector_size(sizeof(Floats))));
  static constexpr int kWidth = sizeof(Floats) / sizeof(T);
};

template <class T>
HEADSCOPE_INLINE auto vectors(T* row) {
  return reinterpret_cast<typename Simd<T>::Vector*>(row);
}

template <class T>
HEADSCOPE_INLINE int64_t vector_count(int64_t columns) {
  return (columns + Simd<T>::kWidth - 1) / Simd<T>::kWidth;
}

template <class T, int Bytes = sizeof(Floats), class Vector>
HEADSCOPE_INLINE T sum_of_lanes(Vector x) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return x[0] + x[1];
  } else {
    typedef T Half __attribute__((vector_size(Bytes / 2)));
    Half halves[2];
    __builtin_memcpy(halves, &x, Bytes);
    return sum_of_lanes<T, Bytes / 2>(halves[0] + halves[1]);
  }
}

// A tile of c stays in registers: 24 of 32, or 12 of 16.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
// kDepth rows of a tile's width of b fit the first-level cache, and kBlockRows x kDepth of a the second.
constexpr int kDepth = 128, kBlockRows = 32 * kTileRows;

#if defined(__AVX512BF16__)
// In this build each word holds two bfloat16, neighbours along the axis that the product sums over.
HEADSCOPE_INLINE Floats add_product(Floats sum, float a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
}
#else
template <class T, class Vector>
HEADSCOPE_INLINE Vector add_product(Vector sum, T a, Vector b) {
  return sum + a * b;
}
#endif

struct FromZero {};

// finish(i, j, vector j of row i of a b), for `count` vectors of each of the up to kTileRows rows of a.
// step(k) runs beside the multiplications, once for each column of a. The sums go on from start(i, j).
template <class T, int Rows = kTileRows, int Vectors = kTileVectors, class Step, class Finish, class Start = FromZero>
HEADSCOPE_INLINE void multiply_tile(View<T> a, T* b_rows, int64_t b_step, int count, Step step, Finish finish,
                                    Start start = {}) {
  if constexpr (Rows > 1)
    if (a.rows < Rows) return multiply_tile<T, Rows - 1, Vectors>(a, b_rows, b_step, count, step, finish, start);
  if constexpr (Vectors > 1)
    if (count < Vectors) return multiply_tile<T, Rows, Vectors - 1>(a, b_rows, b_step, count, step, finish, start);
  typename Simd<T>::Vector sums[Rows][Vectors] = {};
  if constexpr (!__is_same(Start, FromZero))
    UNROLLED_FOR (int i = 0; i < Rows; ++i)
      UNROLLED_FOR (int j = 0; j < Vectors; ++j) sums[i][j] = start(i, j);
#if !(defined(__clang__) && defined(__aarch64__))  // there it would load for both steps first, and spill the sums
#pragma GCC unroll 2
#endif
  for (int64_t k = 0; k < a.columns; ++k) {
    step(k);
    const auto* b = vectors(b_rows + k * b_step);
    UNROLLED_FOR (int i = 0; i < Rows; ++i) {
      const T entry = a.data[i * a.row_step + k * a.column_step];
      UNROLLED_FOR (int j = 0; j < Vectors; ++j) sums[i][j] = add_product(sums[i][j], entry, b[j]);
    }
  }
  UNROLLED_FOR (int i = 0; i < Rows; ++i)
    UNROLLED_FOR (int j = 0; j < Vectors; ++j) finish(i, j, sums[i][j]);
}

// Every entry is summed in the same order whatever the tiling, so results do not depend on how work is shared out.
template <class T>
void multiply(View<T> a, Matrix<T> b, Matrix<T> c, Product product) {
  constexpr int kWidth = Simd<T>::kWidth;
  const int64_t across = vector_count<T>(c.columns);
  const bool subtract = product == Product::subtract;
  for (int64_t k = 0; k == 0 || k < a.columns; k += kDepth)
    for (int64_t top = 0; top < a.rows; top += kBlockRows)
      for (int64_t j = 0; j < across; j += kTileVectors) {
        const int count = min<int64_t>(kTileVectors, across - j);
        const int64_t rows = product == Product::upper ? min(a.rows, (j + count) * kWidth) : a.rows;
        for (int64_t i = top; i < min(top + kBlockRows, rows); i += kTileRows) {
          const View<T> part{a.data + i * a.row_step + k * a.column_step, min<int64_t>(kTileRows, rows - i),
                             min<int64_t>(kDepth, a.columns - k), a.row_step, a.column_step};
          const T sign = subtract ? -1 : 1;
          multiply_tile(
              part, row(b, k) + j * kWidth, b.step, count, [](int64_t) {},
              [=](int down, int along, auto sum) INLINED {
                auto& entry = vectors(row(c, i + down))[j + along];
                entry = subtract || k > 0 ? entry + sign * sum : sum;
              });
        }
      }
}

}  // namespace
}  // namespace headscope::linalg
