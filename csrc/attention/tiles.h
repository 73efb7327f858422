// Tiles: moving rows between the caller's arrays and packed buffers, and the matrix product on those.
// Each SIMD lane holds one query, so all that is computed per row is element-wise.
#pragma once

#include "convert.h"
#include "problem.h"

namespace headscope::attention {
namespace {

// The product keeps kRows x kVectors sums in registers.
#if defined(__AVX512F__)
constexpr int kVectors = 2, kRows = 8;
#elif defined(__aarch64__)
constexpr int kVectors = 4, kRows = 4;
#elif defined(__AVX2__)
constexpr int kVectors = 3, kRows = 4;
#else
constexpr int kVectors = 2, kRows = 4;
#endif
constexpr int kTileKeys = 64;
constexpr int kBlockQueries = kVectors * kLanes;
constexpr int kRowWords = kMaxHeadSize + 16;  // an odd number of cache lines, which spreads rows over the cache
constexpr int kRowVectors = kRowWords / kLanes;

using Lanes = Floats[kVectors];  // one value for each query of a block
using IntLanes = Ints[kVectors];
using Row = Floats[kRowVectors];  // one key, value or query, as 32-bit words

HEADSCOPE_INLINE float* words(Floats* vectors) { return reinterpret_cast<float*>(vectors); }
HEADSCOPE_INLINE const float* words(const Floats* vectors) { return reinterpret_cast<const float*>(vectors); }
HEADSCOPE_INLINE int32_t* words(Ints* vectors) { return reinterpret_cast<int32_t*>(vectors); }
HEADSCOPE_INLINE const int32_t* words(const Ints* vectors) { return reinterpret_cast<const int32_t*>(vectors); }

HEADSCOPE_INLINE void clear(Floats* vectors, int count) {
  for (int i = 0; i < count; ++i) vectors[i] = Floats{};
}

// The two ways to multiply. Here a word holds one float32, whatever the input's dtype.
struct Float32Words {
  static constexpr int kPerWord = 1;

  static HEADSCOPE_INLINE void load(const Array& array, const char* from, int count, Floats* row) {
    load_floats(array.dtype, from, array.stride[3], count, row);
  }
  static HEADSCOPE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
  template <int Width>
  static void pair_rows(Floats (*)[Width], int, int) {}
};

#if defined(__AVX512BF16__)
// Here a word holds two bfloat16, neighbours along the axis that the product sums over.
struct Bfloat16Words {
  static constexpr int kPerWord = 2;

  static HEADSCOPE_INLINE void load(const Array& array, const char* from, int count, Floats* row) {
    gather<Floats, uint16_t>(from, array.stride[3], count, row, [](Floats x) { return x; });
  }
  static HEADSCOPE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
  // Rounds float32 rows 2i and 2i + 1 into row i.
  template <int Width>
  static HEADSCOPE_INLINE void pair_rows(Floats (*rows)[Width], int count, int vectors) {
    for (int i = 0; 2 * i < count; ++i)
      for (int v = 0; v < vectors; ++v)
        rows[i][v] =
            (Floats)(((Bits)rows[2 * i][v] + 0x8000) >> 16 | (((Bits)rows[2 * i + 1][v] + 0x8000) & 0xffff0000));
  }
};
#endif

constexpr int vectors_for(int word_count) { return round_up(word_count, kLanes) / kLanes; }

template <class Words>
constexpr int words_for(int64_t values) {
  return (values + Words::kPerWord - 1) / Words::kPerWord;
}

// Most models' rows: loading them is a plain copy.
HEADSCOPE_INLINE bool is_plain(const Array& array, int size) {
  return array.dtype == Dtype::float32 && array.stride[3] == 4 && size % kLanes == 0;
}

HEADSCOPE_INLINE void copy_row(const float* from, int size, Floats* row) {
#pragma GCC unroll 4
  for (int i = 0; i < size / kLanes; ++i) row[i] = in_order(load_part(from + i * kLanes, kLanes));
}

// Rows `keys` of k or v, then zero rows up to a multiple of kRows.
template <class Words>
void load_rows(const Array array, int64_t sequence, int64_t head, Range keys, Row* rows) {
  const int count = keys.stop - keys.first, size = array.shape[3];
  if (is_plain(array, size))
    for (int j = 0; j < count; ++j) copy_row(&at<float>(array, sequence, head, keys.first + j), size, rows[j]);
  else
    for (int j = 0; j < count; ++j) Words::load(array, &at<char>(array, sequence, head, keys.first + j), size, rows[j]);
  for (int j = count; j < round_up(count, kRows); ++j) clear(rows[j], vectors_for(words_for<Words>(size)));
}

// A model's rows lie kilobytes apart, a stride that hardware does not prefetch.
HEADSCOPE_INLINE void prefetch_rows(const Array& array, int64_t sequence, int64_t head, Range keys) {
  if (!array.data || array.stride[3] > 4) return;
  const int64_t bytes = array.shape[3] * array.stride[3];
  for (int key = keys.first; key < keys.stop; ++key) prefetch(&at<char>(array, sequence, head, key), bytes);
}

// Turns one row per query into one Lanes per word, and back, for the first `width` vectors of queries.
inline void rows_to_lanes(const Row* rows, int word_count, Lanes* lanes, int width = kVectors) {
  for (int v = 0; v < width; ++v)
    for (int i = 0; i < vectors_for(word_count); ++i)
      transpose(&rows[v * kLanes][i], kRowVectors, &lanes[i * kLanes][v], kVectors);
}

inline void lanes_to_rows(const Lanes* lanes, int word_count, Row* rows, int width = kVectors) {
  for (int v = 0; v < width; ++v)
    for (int i = 0; i < vectors_for(word_count); ++i)
      transpose(&lanes[i * kLanes][v], kVectors, &rows[v * kLanes][i], kRowVectors);
}

// Writes float32 or bfloat16 into a row whose elements are adjacent.
inline void store_row(const float* __restrict row, int count, Dtype dtype, char* __restrict to) {
  if (dtype == Dtype::float32)
    for (int i = 0; i < count; ++i) reinterpret_cast<float*>(to)[i] = row[i];
  else
    for (int i = 0; i < count; ++i) reinterpret_cast<uint16_t*>(to)[i] = to_bfloat16(row[i]);
}

// visit(width as a constant), for a width of 1 to kVectors.
template <int Width = kVectors, class Visit>
HEADSCOPE_INLINE void with_width(int width, Visit visit) {
  if constexpr (Width > 1)
    if (width < Width) return with_width<Width - 1>(width, visit);
  visit(std::integral_constant<int, Width>());
}

// finish(r, v, sum over n < depth of scalars[r * RowStep + n * DepthStep] * lanes[n][v]), for r < kRows, v < Width.
template <class Words, int RowStep, int DepthStep, int Width = kVectors, class Finish>
HEADSCOPE_INLINE void product(const float* scalars, const Lanes* lanes, int depth, Finish finish) {
  Floats sums[kRows][Width];
  UNROLLED_FOR (int r = 0; r < kRows; ++r)
    UNROLLED_FOR (int v = 0; v < Width; ++v) sums[r][v] = Floats{};
  const Lanes* const end = lanes + depth;
  do {
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
#if defined(__aarch64__)
      const Floats scalar = vdupq_n_f32(scalars[r * RowStep]);  // NEON multiplies by a lane, with no broadcast
#else
      const Floats scalar = (Floats)(bit_cast<uint32_t>(scalars[r * RowStep]) | Bits{});
#endif
      UNROLLED_FOR (int v = 0; v < Width; ++v) sums[r][v] = Words::multiply_add(scalar, (*lanes)[v], sums[r][v]);
    }
    scalars += DepthStep;
  } while (++lanes != end);
  UNROLLED_FOR (int r = 0; r < kRows; ++r)
    UNROLLED_FOR (int v = 0; v < Width; ++v) finish(r, v, sums[r][v]);
}

}  // namespace
}  // namespace headscope::attention
