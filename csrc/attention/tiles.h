// Tiles: moving rows between the caller's arrays and packed buffers, and the matrix product on those.
// Each SIMD lane holds one query, so all that is computed per row is element-wise.
#pragma once

#include "problem.h"
#include "simd.h"

namespace headscope::attention {
namespace {

// The product keeps kRows x kVectors sums in registers.
#if defined(__AVX512F__)
constexpr int kVectors = 1, kRows = 16;  // a broadcast is part of the multiplication, and narrow blocks mask less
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

template <class To, class From>
HEADSCOPE_INLINE To bit_cast(const From& from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

HEADSCOPE_INLINE Floats from_bfloat16(Halves halves) { return (Floats)(__builtin_convertvector(halves, Bits) << 16); }

HEADSCOPE_INLINE uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

HEADSCOPE_INLINE Floats from_float16(Halves halves) {
  const Ints bits = __builtin_convertvector(halves, Ints), magnitude = bits & 0x7fff;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
  return (Floats)((Bits)(magnitude < 0x400 ? subnormal : normal) | (Bits)(bits & 0x8000) << 16);
}

// Reads `count` strided elements, a Packet at a time, and converts each into one vector. The last is filled with zeros.
template <class Packet, class Element, class Convert>
HEADSCOPE_INLINE void gather(const char* from, int64_t stride, int count, Floats* to, Convert convert) {
  constexpr int kStep = sizeof(Packet) / sizeof(Element);
  for (int first = 0; first < count; first += kStep, from += kStep * stride) {
    if (stride == sizeof(Element) && first + kStep <= count) {
      typedef Packet Unaligned __attribute__((aligned(1)));
      *to++ = convert(*reinterpret_cast<const Unaligned*>(from));
      continue;
    }
    Element elements[kStep] = {};
    for (int i = 0; i < min(kStep, count - first); ++i)
      elements[i] = *reinterpret_cast<const Element*>(from + i * stride);
    *to++ = convert(bit_cast<Packet>(elements));
  }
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
      gather<Floats, float>(from, stride, count, row, [](Floats x) { return x; });
    else if (array.dtype == Dtype::bfloat16)
      gather<Halves, uint16_t>(from, stride, count, row, [](Halves x) { return from_bfloat16(x); });
    else
      gather<Halves, uint16_t>(from, stride, count, row, [](Halves x) { return from_float16(x); });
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

// Rows `keys` of k or v, then zero rows up to a multiple of kRows.
template <class Words>
void load_rows(const Array& array, int64_t sequence, int64_t head, Range keys, Row* rows) {
  const int count = keys.stop - keys.first, size = array.shape[3];
  for (int j = 0; j < count; ++j) Words::load(array, &at<char>(array, sequence, head, keys.first + j), size, rows[j]);
  for (int j = count; j < round_up(count, kRows); ++j) clear(rows[j], vectors_for(words_for<Words>(size)));
}

// A model's rows lie kilobytes apart, a stride that hardware does not prefetch.
HEADSCOPE_INLINE void prefetch_rows(const Array& array, int64_t sequence, int64_t head, Range keys) {
  const int64_t bytes = array.stride[3] <= 4 ? array.shape[3] * array.stride[3] : 0;
  for (int key = keys.first; key < keys.stop; ++key)
    for (int64_t byte = 0; byte < bytes; byte += 64)
      __builtin_prefetch(&at<char>(array, sequence, head, key) + byte, 0, 2);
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
  UNROLLED_FOR (int r = 0; r < kRows; ++r)
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  const Lanes* const end = lanes + depth;
  do {
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const Floats scalar = (Floats)(bit_cast<uint32_t>(scalars[r * RowStep]) | Bits{});
      UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[r][v] = Words::multiply_add(scalar, (*lanes)[v], sums[r][v]);
    }
    scalars += DepthStep;
  } while (++lanes != end);
  UNROLLED_FOR (int r = 0; r < kRows; ++r)
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) finish(r, v, sums[r][v]);
}

}  // namespace
}  // namespace headscope::attention
