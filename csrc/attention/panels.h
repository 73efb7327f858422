// The products that sum over queries, for dk and dv. Here the lanes hold a row's columns, and not one query each.
#pragma once

#include "logits.h"

namespace headscope::attention {
namespace {

constexpr int kPackQueries = 256 % kBlockQueries ? 192 : 256;  // whole blocks, and as many as whole tiles have keys
constexpr int kPackBlocks = kPackQueries / kBlockQueries;
constexpr int kPackRowWords = kPackQueries + 16;  // an odd number of cache lines
static_assert(kPackQueries % kBlockQueries == 0 && kPackQueries % kTileKeys == 0);

using PackRow = Floats[kPackRowWords / kLanes];  // one key's value for each query of a pack

template <class Words>
constexpr int kBlockVectors = kVectors / Words::kPerWord;  // that one block takes of a PackRow

// Copies a tile of the pack's block number `place`. In bfloat16, a word gets two neighbouring queries.
template <class Words>
HEADSCOPE_INLINE void copy_to_pack(const Lanes* tile, int keys, int place, PackRow* rows) {
  for (int j = 0; j < keys; ++j) {
    Floats* const to = rows[j] + place * kBlockVectors<Words>;
    if constexpr (Words::kPerWord == 1) {
      UNROLLED_FOR (int v = 0; v < kVectors; ++v) to[v] = in_order(tile[j][v]);
    } else {
#if defined(__AVX512BF16__)
      *to = (Floats)_mm512_cvtne2ps_pbh(tile[j][1], tile[j][0]);
#endif
    }
  }
}

template <class Words>
HEADSCOPE_INLINE void clear_in_pack(Range keys, int place, PackRow* rows) {
  for (int j = keys.first; j < keys.stop; ++j) clear(rows[j] + place * kBlockVectors<Words>, kBlockVectors<Words>);
}

// A pack's rows of q or d_out, cut into strips of up to kVectors vectors: [strip][query], from the last query to the
// first. Early queries have few keys and so large weights, and a sum rounds less if its large terms come last.
class Panels {
 public:
  Panels(int size, char*& scratch) : size_(size), strips_(take<Lanes>(scratch, lanes_for(size))) {}

  static int lanes_for(int size) { return (vectors_for(size) + kVectors - 1) / kVectors * kPackQueries; }

  // From the float32 rows of block number `place`, which it may overwrite.
  template <class Words>
  void fill(int place, Row* rows) const {
    constexpr int kCount = kBlockQueries / Words::kPerWord;
    const int last = kPackQueries - 1 - place * kCount;
    Words::pair_rows(rows, kBlockQueries, vectors_for(size_));
    for_each_strip([&](Lanes* strip, int first, auto width) {
      constexpr int kWidth = width;
      for (int i = 0; i < kCount; ++i)
        UNROLLED_FOR (int v = 0; v < kWidth; ++v) strip[last - i][v] = in_order(rows[i][first + v]);
    });
  }

  // gradient[sequence, head, key] += factor * (the sum over `queries` of rows[key][query] * the query's row).
  template <class Words>
  void add_product(const PackRow* rows, Range queries, float factor, const Array& gradient, int64_t sequence,
                   int64_t head, Range keys) const {
    const int stop = words_for<Words>(queries.stop), depth = stop - queries.first / Words::kPerWord;
    const int count = keys.stop - keys.first;
    const int64_t stride = gradient.stride[2] / int64_t(sizeof(float));
    for_each_strip([&](const Lanes* strip, int first, auto width) {
      constexpr int kWidth = width;
      const int columns = size_ - first * kLanes;
      for (int j = 0; j < count; j += kRows) {
        Lanes sums[kRows];
        product<Words, kPackRowWords, -1, kWidth>(words(rows[j]) + stop - 1, strip + kPackQueries - stop, depth,
                                                  [&](int r, int v, Floats sum) { sums[r][v] = sum; });
        float* to = &at<float>(gradient, sequence, head, keys.first + j) + first * kLanes;
        for (int r = 0; r < min(kRows, count - j); ++r)
          UNROLLED_FOR (int v = 0; v < kWidth; ++v) {
            float* const part = to + r * stride + v * kLanes;
            store_part(part, columns - v * kLanes, load_part(part, columns - v * kLanes) + sums[r][v] * factor);
          }
      }
    });
  }

 private:
  // visit(strip, its first vector, its width as a constant). One vector alone keeps too few sums in flight, so 3 + 1
  // becomes 2 + 2.
  template <class Visit>
  HEADSCOPE_INLINE void for_each_strip(Visit visit) const {
    Lanes* strip = strips_;
    for (int first = 0, width; first < vectors_for(size_); first += width, strip += kPackQueries) {
      const int left = vectors_for(size_) - first;
      width = kVectors == 3 && left == 4 ? 2 : min(left, kVectors);
      with_width(width, [&](auto constant) INLINED { visit(strip, first, constant); });
    }
  }

  int size_;
  Lanes* strips_;
};

}  // namespace
}  // namespace headscope::attention
