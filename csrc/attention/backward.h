// The backward pass of one task: what some queries and some keys of one key-value head add to the gradients.
// With the weights p rebuilt from each row's normaliser, and delta[i] = d_out[i] . out[i],
//   ds[i, j] = p[i, j] (d_out[i] . v[j] - delta[i]),   dv = p^T d_out,   dq = scale ds k,   dk = scale ds^T q.
// ds is the gradient of the bias. For dq and dk it is first multiplied by the soft cap's slope.
#pragma once

#include <initializer_list>

#include "panels.h"
#include "rows.h"

namespace headscope::attention {
namespace {

constexpr int kPartWords =
    16;  // d_out . v and delta mostly cancel, so they are summed in short parts, which round less

struct BackwardBlock {
  QueryBlock queries;
  Lanes shift, inverse, delta;
  Lanes* d_out;  // [word]
  Lanes* dq;     // [head dimension]
};

// One thread's buffers. Those whose size depends on the head size follow in memory.
struct BackwardSpace {
  Workspace shared;
  Row finite_keys[kTileKeys];
  Lanes capped[kTileKeys];
  Lanes out[kMaxHeadSize];
  PackRow weights[kTileKeys], ds[kTileKeys];
  BackwardBlock blocks[kPackBlocks];
};

// Blocks that share one packing of each key tile, and one product for its dk and dv.
struct Pack {
  int blocks;
  int last_lanes;  // of the last block: those up to its last query
  Range keys;      // that some block sees
  Panels q, d_out;
};

size_t backward_scratch_bytes(const Logits& logits, const Backward& backward) {
  const int head_size = logits.q.shape[3], value_size = backward.v.shape[3];
  const size_t block = 2 * round_up(head_size, kLanes) + round_up(value_size, kLanes);
  return sizeof(BackwardSpace) +
         sizeof(Lanes) * (kPackBlocks * block + Panels::lanes_for(head_size) + Panels::lanes_for(value_size));
}

// Loads the block's rows of q or d_out in both forms.
template <class Words>
void load_operand(const Array& array, const QueryBlock& block, int place, Workspace& space, Lanes* lanes,
                  const Panels& panels) {
  if (Words::kPerWord > 1) load_lanes<Words>(array, block, 0, array.shape[3], space, lanes, block.width);
  stage_rows<Float32Words>(array, block, 0, array.shape[3], space);
  if (Words::kPerWord == 1) rows_to_lanes(space.staging, array.shape[3], lanes, block.width);
  panels.fill<Words>(place, space.staging);
}

// Summed in the order of d_out . v. So where one key has all the weight, and out is its value, ds is exactly 0.
template <class Words>
void find_delta(BackwardBlock& block, const Backward& backward, BackwardSpace& space) {
  const int depth = words_for<Words>(backward.v.shape[3]);
  load_lanes<Words>(backward.out, block.queries, 0, backward.v.shape[3], space.shared, space.out, block.queries.width);
  for (int v = 0; v < block.queries.width; ++v) {
    Floats delta{};
    for (int first = 0; first < depth; first += kPartWords) {
      Floats sum{};
      for (int d = first; d < min(first + kPartWords, depth); ++d)
        sum = Words::multiply_add(space.out[d][v], block.d_out[d][v], sum);
      delta += sum;
    }
    block.delta[v] = delta;
  }
}

// Adds rows `first` on of `head` to the pack, unless they are all ablated or see none of the task's keys.
template <class Words>
void add_block(const Logits& logits, const Backward& backward, BackwardTask task, int64_t head, int first, Pack& pack,
               BackwardSpace& space, char*& scratch) {
  BackwardBlock& block = space.blocks[pack.blocks];
  QueryBlock& queries = block.queries;
  const auto position_of = [&](int lane) {
    const int row = first + lane;
    if (row >= task.queries.stop) return -1;
    return backward.ablated.data && at<uint8_t>(backward.ablated, task.sequence, head, row) ? -1 : row;
  };
  char* free = scratch;
  choose_queries<Words>(queries, logits, task.sequence, head, position_of, free);
  set_keys(queries, logits, task.keys);
  if (is_empty(queries.any_lane)) return;

  const int head_lanes = round_up(logits.q.shape[3], kLanes);
  block.d_out = take<Lanes>(free, round_up(backward.v.shape[3], kLanes));
  block.dq = take<Lanes>(free, head_lanes);
  scratch = free;
  const Range rows{first, min(first + kBlockQueries, task.queries.stop)};
  for (const Array* array : {&logits.q, &backward.d_out, &backward.out})
    prefetch_rows(*array, task.sequence, head, rows);
  if (pack.blocks == 0) {
    const Range keys{queries.any_lane.first, min(queries.any_lane.first + kTileKeys, queries.any_lane.stop)};
    for (const Array* array : {&logits.k, &backward.v}) prefetch_rows(*array, task.sequence, task.kv_head, keys);
  }
  load_operand<Words>(logits.q, queries, pack.blocks, space.shared, queries.q, pack.q);
  queries.loaded = true;
  load_operand<Words>(backward.d_out, queries, pack.blocks, space.shared, block.d_out, pack.d_out);
  find_delta<Words>(block, backward, space);
  clear(block.dq[0], head_lanes * kVectors);
  for (int lane = 0; lane < kBlockQueries; ++lane) {
    const int row = words(queries.position)[lane];
    words(block.shift)[lane] = row < 0 ? kInfinity : at<float>(backward.normaliser, task.sequence, head, row, 0);
    words(block.inverse)[lane] = row < 0 ? 0 : at<float>(backward.normaliser, task.sequence, head, row, 1);
    if (row < 0) continue;
    pack.last_lanes = lane + 1;
    if (backward.delta.data) at<float>(backward.delta, task.sequence, head, row) = words(block.delta)[lane];
  }
  pack.keys = hull(pack.keys, queries.any_lane);
  ++pack.blocks;
}

HEADSCOPE_INLINE void add_row(const Floats* row, int count, float factor, float* to) {
  for (int i = 0; i < count; i += kLanes)
    store_part(to + i, count - i, load_part(to + i, count - i) + row[i / kLanes] * factor);
}

// Adds the tile to d_bias. Where that has one row for all queries, the block's rows are summed first.
inline void add_to_bias(const Array& d_bias, const QueryBlock& block, Range keys, Workspace& space) {
  const int count = keys.stop - keys.first;
  const auto add = [&](int lane, int row) {
    add_row(space.staging[lane], count, 1, &at<float>(d_bias, block.sequence, block.head, row, keys.first));
  };
  lanes_to_rows(space.tile, count, space.staging);
  if (d_bias.shape[2] == 1) {
    for (int lane = 1; lane < kBlockQueries; ++lane)
      for (int i = 0; i < vectors_for(count); ++i) space.staging[0][i] += space.staging[lane][i];
    return add(0, 0);
  }
  for (int lane = 0; lane < kBlockQueries; ++lane)
    if (const int row = words(block.position)[lane]; row >= 0) add(lane, row);
}

// One block on the start of a tile: adds to its dq, and leaves p and ds in its place of the pack's rows.
template <class Words, int Width>
void differentiate(const Logits& logits, const Backward& backward, int place, Range keys, BackwardSpace& space) {
  BackwardBlock& block = space.blocks[place];
  Lanes* const tile = space.shared.tile;
  const int count = keys.stop - keys.first, padded = round_up(count, kRows);
  const float to_log2 = tile_unit(logits) * kLog2e;
  compute_logits<Words>(logits, block.queries, keys, space.shared, space.capped[0]);
  for (int v = 0; v < kVectors; ++v) {  // lanes with no query get weights of 0
    const Floats shift = block.shift[v], inverse = block.inverse[v];
    const Floats lowest = splat(kLowestExponent);  // also for a NaN: where a row sees it, `inverse` is NaN too
    for (int j = 0; j < padded; j += kRows) {
      Floats x[kRows], p[kRows];
      UNROLLED_FOR (int r = 0; r < kRows; ++r) x[r] = max((tile[j + r][v] - shift) * to_log2, lowest);
      exp2(x, p);
      UNROLLED_FOR (int r = 0; r < kRows; ++r) tile[j + r][v] = p[r] * inverse;
    }
  }
  copy_to_pack<Words>(tile, padded, place, space.weights);

  const int depth = words_for<Words>(backward.v.shape[3]);
  for (int j = 0; j < padded; j += kRows) {
    const float* const values = words(space.shared.values[j]);
    Lanes dp[kRows] = {};
    int d = 0;
    for (; d + kPartWords < depth; d += kPartWords)
      product<Words, kRowWords, 1, Width>(values + d, block.d_out + d, kPartWords,
                                          [&](int r, int v, Floats sum) { dp[r][v] += sum; });
    product<Words, kRowWords, 1, Width>(values + d, block.d_out + d, depth - d, [&](int r, int v, Floats sum) {
      tile[j + r][v] *= dp[r][v] + sum - block.delta[v];
    });
  }
  if (backward.d_bias.data) add_to_bias(backward.d_bias, block.queries, keys, space.shared);
  if (logits.softcap) {
    const float inverse_cap = logits.scale / logits.softcap;
    for (int j = 0; j < count; ++j)
      for (int v = 0; v < kVectors; ++v) {
        const Floats tanh = space.capped[j][v] * inverse_cap;
        tile[j][v] *= max(1.0f - tanh * tanh, Floats{});  // 0 for the NaN of a masked key
      }
  }
  copy_to_pack<Words>(tile, padded, place, space.ds);

  Words::pair_rows(tile, count, kVectors);
  Lanes* const dq = block.dq;
  for (int d = 0; d < logits.q.shape[3]; d += kRows)
    product<Words, 1, kRowWords, Width>(words(space.finite_keys[0]) + d, tile, words_for<Words>(count),
                                        [&](int r, int v, Floats sum) { dq[d + r][v] += sum; });
}

// A masked key has ds = 0, but 0 * NaN is NaN. A row that does see such a key has a NaN of its own by now.
template <class Words>
void load_tile(const Logits& logits, const Backward& backward, BackwardTask task, Range tile, BackwardSpace& space) {
  const int count = tile.stop - tile.first, head_vectors = vectors_for(logits.q.shape[3]);
  load_rows<Words>(logits.k, task.sequence, task.kv_head, tile, space.shared.keys);
  load_rows<Float32Words>(logits.k, task.sequence, task.kv_head, tile, space.finite_keys);
  set_aside_non_finite(space.finite_keys, count, head_vectors);
  Words::pair_rows(space.finite_keys, count, head_vectors);

  Row* const values = space.shared.values;
  load_rows<Float32Words>(backward.v, task.sequence, task.kv_head, tile, values);
  uint64_t bad_keys = set_aside_non_finite(values, count, vectors_for(backward.v.shape[3]));
  if (Words::kPerWord == 1) return;
  load_rows<Words>(backward.v, task.sequence, task.kv_head, tile, values);
  for (; bad_keys; bad_keys &= bad_keys - 1) clear(values[__builtin_ctzll(bad_keys)], kRowVectors);
}

template <class Words>
void run_pack(const Logits& logits, const Backward& backward, BackwardTask task, const Pack& pack,
              BackwardSpace& space) {
  for_each_tile(pack.keys, [&](Range tile) {
    Range places{0, 0};
    for (int n = 0; n < pack.blocks; ++n)
      if (!is_empty(visible_part(tile, space.blocks[n].queries))) places = hull(places, {n, n + 1});
    if (is_empty(places)) return;
    load_tile<Words>(logits, backward, task, tile, space);

    const int padded = round_up(tile.stop - tile.first, kRows);
    const int share = (kTileKeys - 1) / (places.stop - places.first) + 1;  // each block fetches a few rows
    for (int n = places.first, ahead = tile.first; n < places.stop; ++n, ahead += share) {
      const Range own{ahead, min(ahead + share, tile.stop)};
      const Range next{ahead + kTileKeys, min(ahead + kTileKeys + share, pack.keys.stop)};
      prefetch_rows(logits.k, task.sequence, task.kv_head, next);
      prefetch_rows(backward.v, task.sequence, task.kv_head, next);
      prefetch_rows(backward.dk, task.sequence, task.kv_head, own);
      prefetch_rows(backward.dv, task.sequence, task.kv_head, own);
      const Range keys = visible_part(tile, space.blocks[n].queries);
      if (!is_empty(keys))
        with_width(space.blocks[n].queries.width,
                   [&](auto width) { differentiate<Words, width()>(logits, backward, n, keys, space); });
      const Range unseen{round_up(keys.stop - keys.first, kRows), padded};
      clear_in_pack<Words>(unseen, n, space.weights);
      clear_in_pack<Words>(unseen, n, space.ds);
    }
    const int lanes = places.stop == pack.blocks ? pack.last_lanes : kBlockQueries;
    const Range queries{places.first * kBlockQueries, (places.stop - 1) * kBlockQueries + lanes};
    pack.d_out.add_product<Words>(space.weights, queries, 1, backward.dv, task.sequence, task.kv_head, tile);
    pack.q.add_product<Words>(space.ds, queries, logits.scale, backward.dk, task.sequence, task.kv_head, tile);
  });

  const int head_size = logits.q.shape[3];
  for (const BackwardBlock* block = space.blocks; block != space.blocks + pack.blocks; ++block) {
    lanes_to_rows(block->dq, head_size, space.shared.staging, block->queries.width);
    for (int lane = 0; lane < kBlockQueries; ++lane)
      if (const int row = words(block->queries.position)[lane]; row >= 0)
        add_row(space.shared.staging[lane], head_size, logits.scale,
                &at<float>(backward.dq, task.sequence, block->queries.head, row));
  }
}

inline void clear_rows(const Array& gradient, int64_t sequence, int64_t head, Range rows) {
  for (int row = rows.first; row < rows.stop; ++row)
    __builtin_memset(&at<float>(gradient, sequence, head, row), 0, gradient.shape[3] * sizeof(float));
}

template <class Words>
void attend_backward(const Logits& logits, const Backward& backward, BackwardTask task, char* scratch) {
  [[maybe_unused]] const FlushTinyResults flush;
  BackwardSpace& space = *take<BackwardSpace>(scratch, 1);
  const Panels q(logits.q.shape[3], scratch), d_out(backward.v.shape[3], scratch);
  const int64_t group = logits.q.shape[1] / logits.k.shape[1];
  if (task.is_first) {
    for (int64_t n = 0; n < group; ++n) clear_rows(backward.dq, task.sequence, task.kv_head * group + n, task.queries);
    clear_rows(backward.dk, task.sequence, task.kv_head, task.keys);
    clear_rows(backward.dv, task.sequence, task.kv_head, task.keys);
  }
  const int64_t blocks = group * round_up(task.queries.stop - task.queries.first, kBlockQueries) / kBlockQueries;
  for (int64_t n = 0; n < blocks;) {  // by position first, then by query head
    Pack pack{0, 0, {0, 0}, q, d_out};
    for (char* free = scratch; n < blocks && pack.blocks < kPackBlocks; ++n)
      add_block<Words>(logits, backward, task, task.kv_head * group + n % group,
                       task.queries.first + n / group * kBlockQueries, pack, space, free);
    run_pack<Words>(logits, backward, task, pack, space);
  }
}

}  // namespace
}  // namespace headscope::attention
