// A block of queries, and its masked logits on a tile of keys.
#pragma once

#include "tiles.h"

namespace headscope::attention {
namespace {

constexpr int kTaskBlocks = min(kTaskQueries / kBlockQueries, 32);  // each has a bit of its own

// One thread's buffers. The blocks of its task follow in memory.
struct Workspace {
  Row keys[kTileKeys];
  Row values[kTileKeys];
  Row staging[kBlockQueries];
  Lanes tile[kTileKeys];  // logits, then weights: [key][query]
  Lanes bias[kTileKeys];
};

template <class T>
T* take(char*& scratch, int64_t count) {
  T* taken = reinterpret_cast<T*>(scratch);
  scratch += count * sizeof(T);
  return taken;
}

struct QueryBlock {
  IntLanes position;     // -1 in lanes with no query or no key; what they compute is dropped
  IntLanes first, stop;  // each lane's keys
  IntLanes blocked;      // each lane's bits of Logits::blocked_rows
  int32_t any_blocked;   // their union
  int width;             // the vectors up to the last query; products and transposes skip the others
  Range any_lane;        // the keys that some lane sees
  Range all_lanes;       // the keys that every lane sees, which need no mask
  int64_t sequence, head;
  Lanes* q;  // [word]
  bool loaded;
};

inline Range overlap(Range a, Range b) { return {max(a.first, b.first), min(a.stop, b.stop)}; }
inline bool is_empty(Range range) { return range.first >= range.stop; }
inline Range hull(Range a, Range b) {
  return is_empty(a) ? b : is_empty(b) ? a : Range{min(a.first, b.first), max(a.stop, b.stop)};
}

inline Range keys_of_row(const Logits& logits, int64_t sequence, int position) {
  const Array& ranges = logits.key_ranges;
  return overlap({at<int32_t>(ranges, sequence, position, 0), at<int32_t>(ranges, sequence, position, 1)},
                 {0, int(logits.k.shape[2])});
}

// Lets each lane see those of its keys that lie `within`.
inline void set_keys(QueryBlock& block, const Logits& logits, Range within) {
  block.any_lane = {0, 0};
  block.all_lanes = within;
  for (int lane = 0; lane < kBlockQueries; ++lane) {
    const int position = words(block.position)[lane];
    const Range keys = position < 0 ? Range{0, 0} : overlap(keys_of_row(logits, block.sequence, position), within);
    words(block.first)[lane] = keys.first;
    words(block.stop)[lane] = keys.stop;
    block.any_lane = hull(block.any_lane, keys);
    if (position >= 0) block.all_lanes = overlap(block.all_lanes, keys);
  }
}

// Loads `count` values, from column `first` on, of each of the block's rows of q or of the bias, into space.staging.
template <class Words>
void stage_rows(const Array array, const QueryBlock& block, int first, int count, Workspace& space,
                int width = kVectors) {
  const bool plain = is_plain(array, count);
  const int64_t sequence = block.sequence, head = block.head;
  for (int lane = 0; lane < width * kLanes; ++lane) {
    const int position = words(block.position)[lane];
    if (position < 0)
      clear(space.staging[lane], vectors_for(words_for<Words>(count)));
    else if (plain)
      copy_row(&at<float>(array, sequence, head, position, first), count, space.staging[lane]);
    else
      Words::load(array, &at<char>(array, sequence, head, position, first), count, space.staging[lane]);
  }
}

template <class Words>
void load_lanes(const Array& array, const QueryBlock& block, int first, int count, Workspace& space, Lanes* lanes,
                int width = kVectors) {
  stage_rows<Words>(array, block, first, count, space, width);
  rows_to_lanes(space.staging, words_for<Words>(count), lanes, width);
}

// Their rows of q are read when they are first needed.
template <class Words, class PositionOf>
void choose_queries(QueryBlock& block, const Logits& logits, int64_t sequence, int64_t head, PositionOf position_of,
                    char*& scratch) {
  block.sequence = sequence;
  block.head = head;
  block.any_blocked = 0;
  block.width = 1;
  for (int lane = 0; lane < kBlockQueries; ++lane) {
    const int position = position_of(lane);
    const bool real =
        position >= 0 && position < logits.q.shape[2] && !is_empty(keys_of_row(logits, sequence, position));
    words(block.position)[lane] = real ? position : -1;
    if (real) block.width = lane / kLanes + 1;
    block.any_blocked |= words(block.blocked)[lane] =
        real && logits.blocked_rows.data ? at<int32_t>(logits.blocked_rows, sequence, head, position) : 0;
  }
  block.q = take<Lanes>(scratch, round_up(words_for<Words>(logits.q.shape[3]), kLanes));
  block.loaded = false;
}

// The factor from a tile's values to true logits. Without a bias they stay unscaled until the row's largest has
// been subtracted, which saves a rounding where it would matter most.
inline double tile_unit(const Logits& logits) { return logits.bias.data ? 1 : logits.scale; }

// The key's bits that some lane of the block has too.
inline int32_t blocking_bits(const Logits& logits, const QueryBlock& block, int key) {
  return block.any_blocked ? block.any_blocked & at<int32_t>(logits.blocked_keys, block.sequence, key) : 0;
}

// Fills space.tile from space.keys, which starts at keys.first. Rows up to a multiple of kRows are masked.
// `capped`, if given, receives the soft cap's results, from which the backward pass takes its slope.
template <class Words>
void compute_logits(const Logits& logits, QueryBlock& block, Range keys, Workspace& space, Floats* capped = nullptr) {
  if (!block.loaded) load_lanes<Words>(logits.q, block, 0, logits.q.shape[3], space, block.q, block.width);
  block.loaded = true;
  constexpr int kChunk = 16 * Words::kPerWord;  // short partial sums round less, which matters most in float32
  const int count = keys.stop - keys.first, padded = round_up(count, kRows);
  const int depth = words_for<Words>(logits.q.shape[3]);
  Lanes* const tile = space.tile;
  const Lanes* const q = block.q;
  with_width(block.width, [&](auto width) INLINED {
    constexpr int kWidth = width;
    for (int j = 0; j < padded; j += kRows) {
      const float* rows = words(space.keys[j]);
      const int first = (depth - 1) % kChunk + 1;  // the others are whole, so their loop has a known length
      product<Words, kRowWords, 1, kWidth>(rows, q, first, [&](int r, int v, Floats sum) { tile[j + r][v] = sum; });
      for (int d = first; d < depth; d += kChunk)
        product<Words, kRowWords, 1, kWidth>(rows + d, q + d, kChunk,
                                             [&](int r, int v, Floats sum) { tile[j + r][v] += sum; });
      UNROLLED_FOR (int r = 0; r < kRows; ++r) clear(tile[j + r] + kWidth, kVectors - kWidth);
    }
  });
  Floats* const flat = tile[0];
  if (logits.softcap) {
    const float cap = logits.softcap / logits.scale, inverse_cap = logits.scale / logits.softcap;
    for (int i = 0; i < count * kVectors; ++i) flat[i] = soft_cap(flat[i], cap, inverse_cap);
    for (int i = 0; capped && i < count * kVectors; ++i) capped[i] = flat[i];
  }
  if (logits.bias.data) {
    load_lanes<Float32Words>(logits.bias, block, keys.first, count, space, space.bias);
    const float scale = logits.scale;
    const Floats* bias = space.bias[0];
    for (int i = 0; i < count * kVectors; ++i) flat[i] = flat[i] * scale + bias[i];
  }
  if (keys.first < block.all_lanes.first || keys.stop > block.all_lanes.stop)
    for (int v = 0; v < kVectors; ++v) {
      const Ints first = block.first[v] - keys.first, stop = block.stop[v] - keys.first;
      for (int j = 0; j < count; ++j) tile[j][v] = ((first <= j) & (stop > j)) ? tile[j][v] : splat(-kInfinity);
    }
  for (int j = 0; block.any_blocked && j < count; ++j)
    if (const int32_t bits = blocking_bits(logits, block, keys.first + j))
      for (int v = 0; v < kVectors; ++v) tile[j][v] = (block.blocked[v] & bits) != 0 ? splat(-kInfinity) : tile[j][v];
  for (int i = count * kVectors; i < padded * kVectors; ++i) flat[i] = splat(-kInfinity);
}

// visit(tile) for each tile that meets `keys`. Tiles start at multiples of kTileKeys, so a row's sums are taken in
// one order however rows are shared out.
template <class Visit>
HEADSCOPE_INLINE void for_each_tile(Range keys, Visit visit) {
  if (is_empty(keys)) return;
  for (int first = keys.first / kTileKeys * kTileKeys; first < keys.stop; first += kTileKeys)
    visit(Range{first, min(first + kTileKeys, keys.stop)});
}

// The start of a tile, up to the block's last key; empty if the block sees none of it.
inline Range visible_part(Range tile, const QueryBlock& block) {
  return is_empty(overlap(tile, block.any_lane)) ? Range{0, 0} : Range{tile.first, min(tile.stop, block.any_lane.stop)};
}

}  // namespace
}  // namespace headscope::attention
