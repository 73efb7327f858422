// The matrix product. Entries of `a` are broadcast, so it may have any strides; rows of `b` and `c` are vectors.
#pragma once

#include "attention/simd.h"
#include "matrix.h"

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

// A tile of c stays in registers: 24 of AVX-512's 32, else 12 of 16.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;
// kDepth rows of a tile's width of b fit the first-level cache, and kBlockRows x kDepth of a the second.
constexpr int kDepth = 128, kBlockRows = 32 * kTileRows;

template <class T>
struct Tile {
  View<T> a;  // [tile rows, depth]
  T *b, *c;
  int64_t b_step, c_step;
  bool add;  // to what c holds
  T sign;
};

template <class T, int Rows, int Vectors>
void multiply_tile(const Tile<T>& tile, int count) {
  if constexpr (Rows > 1)
    if (tile.a.rows < Rows) return multiply_tile<T, Rows - 1, Vectors>(tile, count);
  if constexpr (Vectors > 1)
    if (count < Vectors) return multiply_tile<T, Rows, Vectors - 1>(tile, count);
  typename Simd<T>::Vector sums[Rows][Vectors] = {};
  const View<T> a = tile.a;
  for (int64_t k = 0; k < a.columns; ++k) {
    const auto* b = vectors(tile.b + k * tile.b_step);
    UNROLLED_FOR (int i = 0; i < Rows; ++i) {
      const T entry = a.data[i * a.row_step + k * a.column_step];
      UNROLLED_FOR (int j = 0; j < Vectors; ++j) sums[i][j] += entry * b[j];
    }
  }
  const Tile<T> out = tile;
  UNROLLED_FOR (int i = 0; i < Rows; ++i) {
    auto* c = vectors(out.c + i * out.c_step);
    UNROLLED_FOR (int j = 0; j < Vectors; ++j) c[j] = out.add ? c[j] + out.sign * sums[i][j] : sums[i][j];
  }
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
          const Tile<T> tile{part,   row(b, k) + j * kWidth, row(c, i) + j * kWidth, b.step,
                             c.step, subtract || k > 0,      T(subtract ? -1 : 1)};
          multiply_tile<T, kTileRows, kTileVectors>(tile, count);
        }
      }
}

}  // namespace
}  // namespace headscope::linalg
