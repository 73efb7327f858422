// Matrix products that read their operands where they lie. They suit few rows, or a thin matrix, where the copies
// that multiply.h needs would cost more than the product. No sum's order depends on how the rows are shared out.
#pragma once

#include "multiply.h"

namespace headscope::linalg {
namespace {

// The first `count` elements, which may be more than a vector has, and then zeros. No other memory is touched.
template <class T>
HEADSCOPE_INLINE auto load_first(const T* from, int64_t count) {
  using Vector = typename Simd<T>::Vector;
  Vector part{};
  if (count >= Simd<T>::kWidth) return __builtin_memcpy(&part, from, sizeof part), part;
  [[maybe_unused]] const int words = count * sizeof(T) / 4;
#if defined(__AVX512F__)
  return (Vector)_mm512_maskz_loadu_ps((1u << words) - 1, from);
#elif defined(__AVX2__)
  return (Vector)_mm256_maskload_ps((const float*)from, (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < words));
#else
  UNROLLED_FOR (int lane = 0; lane < Simd<T>::kWidth; ++lane) part[lane] = lane < count ? from[lane] : 0;
  return part;
#endif
}

template <class T>
HEADSCOPE_INLINE void store_first(T* to, int64_t count, typename Simd<T>::Vector part) {
  if (count >= Simd<T>::kWidth) return void(__builtin_memcpy(to, &part, sizeof part));
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count * sizeof(T) / 4) - 1, (Floats)part);
#else
  UNROLLED_FOR (int lane = 0; lane < Simd<T>::kWidth; ++lane)
    if (lane < count) to[lane] = part[lane];
#endif
}

constexpr int kDotRows = kRegisters == 32 ? 4 : 3, kDotColumns = 4;

// finish(i, j, row i of a . row j of b), for up to kDotRows rows of a and kDotColumns of b.
template <class T, int Rows = kDotRows, int Columns = kDotColumns, class Finish>
HEADSCOPE_INLINE void dot_tile(View<T> a, View<T> b, Finish finish) {
  if constexpr (Rows > 1)
    if (a.rows < Rows) return dot_tile<T, Rows - 1, Columns>(a, b, finish);
  if constexpr (Columns > 1)
    if (b.rows < Columns) return dot_tile<T, Rows, Columns - 1>(a, b, finish);
  constexpr int kWidth = Simd<T>::kWidth;
  typename Simd<T>::Vector sums[Rows][Columns] = {};
  const auto step = [&](int64_t k, int64_t count) INLINED {
    typename Simd<T>::Vector left[Rows];
    UNROLLED_FOR (int i = 0; i < Rows; ++i) left[i] = load_first(a.data + i * a.row_step + k, count);
    UNROLLED_FOR (int j = 0; j < Columns; ++j) {
      const auto right = (typename Simd<T>::Vector)in_order((Floats)load_first(b.data + j * b.row_step + k, count));
      UNROLLED_FOR (int i = 0; i < Rows; ++i) sums[i][j] += left[i] * right;
    }
  };
  const int64_t rest = a.columns % kWidth;
  for (int64_t k = 0; k < a.columns - rest; k += kWidth) step(k, kWidth);
  if (rest) step(a.columns - rest, rest);
  UNROLLED_FOR (int i = 0; i < Rows; ++i)
    UNROLLED_FOR (int j = 0; j < Columns; ++j) finish(i, j, sum_of_lanes<T>(sums[i][j]));
}

// For b with dense columns: each entry is a dot product. A band of a stays in cache while b passes by.
template <class T>
void multiply_by_dots(View<T> a, View<T> b, View<T> from, Matrix<T> c, bool upper) {
  constexpr int64_t kBand = 24;
  const View<T> columns = transposed(b);
  for (int64_t top = 0; top < a.rows; top += kBand)
    for (int64_t j = upper ? top : 0; j < b.columns; j += kDotColumns)
      for (int64_t i = top; i < min(a.rows, top + kBand); i += kDotRows)
        dot_tile(
            some_rows(a, i, a.rows - i), some_rows(columns, j, b.columns - j), [=](int down, int along, T sum) INLINED {
              row(c, i + down)[j + along] = from.data ? from.data[(i + down) * from.row_step + j + along] - sum : sum;
            });
}

// c = from + sign a b, for the first Depth rows of b; with no `from`, c = sign a b.
template <class T, int Depth>
HEADSCOPE_INLINE void add_rows(View<T> a, View<T> b, T sign, View<T> from, Matrix<T> c) {
  if constexpr (Depth > 1)
    if (b.rows < Depth) return add_rows<T, Depth - 1>(a, b, sign, from, c);
  constexpr int kWidth = Simd<T>::kWidth;
  const int64_t rest = b.columns % kWidth;
  for (int64_t i = 0; i < a.rows; ++i) {
    T factors[Depth], *const to = row(c, i);
    UNROLLED_FOR (int k = 0; k < Depth; ++k) factors[k] = sign * a.data[i * a.row_step + k];
    const auto step = [&](int64_t j, int64_t count) INLINED {
      auto sum = factors[0] * load_first(b.data + j, count);
      UNROLLED_FOR (int k = 1; k < Depth; ++k) sum += factors[k] * load_first(b.data + k * b.row_step + j, count);
      store_first(to + j, count, from.data ? load_first(from.data + i * from.row_step + j, count) + sum : sum);
    };
    for (int64_t j = 0; j < b.columns - rest; j += kWidth) step(j, kWidth);
    if (rest) step(b.columns - rest, rest);
  }
}

// For b with dense rows: they are added to c a few at a time, so that b is read once and in order.
template <class T>
void multiply_by_rows(View<T> a, View<T> b, View<T> from, Matrix<T> c) {
  constexpr int kDepth = 8;
  for (int64_t k = 0; k < b.rows; k += kDepth)
    add_rows<T, kDepth>({a.data + k, a.rows, a.columns - k, a.row_step, 1}, some_rows(b, k, b.rows - k),
                        from.data ? -1 : 1, k ? view(c) : from, c);
}

template <class T>
void multiply_unpacked(View<T> a, View<T> b, View<T> from, Matrix<T> c, bool upper) {
  const bool by_dots = b.column_step != 1 || (b.row_step == 1 && b.rows >= b.columns);
  by_dots ? multiply_by_dots(a, b, from, c, upper) : multiply_by_rows(a, b, from, c);
}

}  // namespace
}  // namespace headscope::linalg
