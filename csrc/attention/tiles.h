// Tiles: moving rows between the caller's arrays and packed buffers, and the matrix product on those.
// Each SIMD lane holds one query, so all that is computed per row is element-wise.
#pragma once

#include "problem.h"
#include "simd.h"

namespace headscope::attention {
namespace {

// The product keeps kRows x kVectors sums in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectors = 4;
#elif defined(__AVX2__)
constexpr int kVectors = 3;
#else
constexpr int kVectors = 2;
#endif
constexpr int kRows = 4;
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

template <class To, class From>
HEADSCOPE_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

HEADSCOPE_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

HEADSCOPE_INLINE uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

HEADSCOPE_INLINE float from_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t subnormal = -uint32_t(magnitude < 0x400), not_finite = -uint32_t(magnitude >= 0x7c00);
  const uint32_t small = bit_cast<uint32_t>(int32_t(magnitude) * 0x1p-24f);
  const uint32_t large = ((magnitude << 13) + (112 << 23)) | (not_finite & 0x7f800000);
  return bit_cast<float>((small & subnormal) | (large & ~subnormal) | uint32_t(bits & 0x8000) << 16);
}

// Converts `count` strided values into `to`, and zeros the rest of the last vector.
template <class From, class To, class Convert>
HEADSCOPE_INLINE void gather(const char* from, int64_t stride, int count, To* __restrict to, Convert convert) {
  constexpr int kStep = sizeof(Floats) / sizeof(To);
  int i = 0;
  if (stride == sizeof(From))
    for (const From* next = reinterpret_cast<const From*>(from); i + kStep <= count; i += kStep, next += kStep) {
      From chunk[kStep];
      __builtin_memcpy(chunk, next, sizeof chunk);
      for (int lane = 0; lane < kStep; ++lane) to[i + lane] = convert(chunk[lane]);
    }
  if (i == count) return;
  *reinterpret_cast<Floats*>(to + (count - 1) / kStep * kStep) = Floats{};
  for (; i < count; ++i) to[i] = convert(*reinterpret_cast<const From*>(from + i * stride));
}

HEADSCOPE_INLINE void clear(Floats* vectors, int count) {
  for (int i = 0; i < count; ++i) vectors[i] = Floats{};
}

// The two ways to multiply. Here a word holds one float32, whatever the input's dtype.
struct Float32Words {
  static constexpr int kPerWord = 1;

  static HEADSCOPE_INLINE void load(const Array& array, const char* from, int count, Floats* row) {
    const int64_t stride = array.stride[3];
    if (array.dtype == Dtype::float32)
      gather<float>(from, stride, count, words(row), [](float x) { return x; });
    else if (array.dtype == Dtype::bfloat16)
      gather<uint16_t>(from, stride, count, words(row), [](uint16_t x) { return from_bfloat16(x); });
    else
      gather<uint16_t>(from, stride, count, words(row), [](uint16_t x) { return from_float16(x); });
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
    gather<uint16_t>(from, array.stride[3], count, reinterpret_cast<uint16_t*>(row), [](uint16_t x) { return x; });
  }
  static HEADSCOPE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
  // Rounds float32 rows 2i and 2i + 1 into row i.
  template <int Width>
  static HEADSCOPE_INLINE void pair_rows(Floats (*rows)[Width], int count, int vectors) {
    for (int i = 0; 2 * i < count; ++i)
      for (int v = 0; v < vectors; ++v)
        rows[i][v] = (Floats)(((Bits)rows[2 * i][v] + 0x8000) >> 16 | (((Bits)rows[2 * i + 1][v] + 0x8000) & 0xffff0000));
  }
};
#endif

constexpr int vectors_for(int word_count) { return round_up(word_count, kLanes) / kLanes; }

template <class Words>
constexpr int words_for(int64_t values) { return (values + Words::kPerWord - 1) / Words::kPerWord; }

// Rows `keys` of k or v, then zero rows up to a multiple of kRows.
template <class Words>
void load_rows(const Array& array, int64_t sequence, int64_t head, Range keys, Row* rows) {
  const int count = keys.stop - keys.first, size = array.shape[3];
  for (int j = 0; j < count; ++j) Words::load(array, &at<char>(array, sequence, head, keys.first + j), size, rows[j]);
  for (int j = count; j < round_up(count, kRows); ++j) clear(rows[j], vectors_for(words_for<Words>(size)));
}

// Turns one row per query into one Lanes per word, and back.
inline void rows_to_lanes(const Row* rows, int word_count, Lanes* lanes) {
  for (int v = 0; v < kVectors; ++v)
    for (int i = 0; i < vectors_for(word_count); ++i)
      transpose(&rows[v * kLanes][i], kRowVectors, &lanes[i * kLanes][v], kVectors);
}

inline void lanes_to_rows(const Lanes* lanes, int word_count, Row* rows) {
  for (int v = 0; v < kVectors; ++v)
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

// finish(r, v, sum over n < depth of scalars[r * RowStep + n * DepthStep] * lanes[n][v]), for r < kRows.
template <class Words, int RowStep, int DepthStep, class Finish>
HEADSCOPE_INLINE void product(const float* scalars, const Lanes* lanes, int depth, Finish finish) {
  Floats sums[kRows][kVectors];
  HEADSCOPE_UNROLL for (int r = 0; r < kRows; ++r)
    HEADSCOPE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  const Lanes* const end = lanes + depth;
  do {
    HEADSCOPE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats scalar = (Floats)(bit_cast<uint32_t>(scalars[r * RowStep]) | Bits{});
      HEADSCOPE_UNROLL for (int v = 0; v < kVectors; ++v)
        sums[r][v] = Words::multiply_add(scalar, (*lanes)[v], sums[r][v]);
    }
    scalars += DepthStep;
  } while (++lanes != end);
  HEADSCOPE_UNROLL for (int r = 0; r < kRows; ++r)
    HEADSCOPE_UNROLL for (int v = 0; v < kVectors; ++v) finish(r, v, sums[r][v]);
}

}  // namespace
}  // namespace headscope::attention
