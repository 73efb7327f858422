// The weights of chosen rows, rebuilt a tile at a time from each row's normaliser and reduced at once.
#pragma once

#include "logits.h"

namespace headscope::attention {
namespace {

struct PatternBlock {
  QueryBlock queries;
  Lanes shift, inverse;
  Lanes threshold;  // the smallest of each row's top weights so far
  Range rows;       // indices into Pattern::queries
};

// Adds the tile's weights on `keys` to the cells that they fall in.
inline void add_to_cells(const Pattern& pattern, PatternTask task, Range rows, const Lanes* tile, int tile_first,
                         Range keys) {
  const int query_pool = pattern.query_pool, key_pool = pattern.key_pool;
  const int shift = at<int32_t>(pattern.key_shift, task.sequence);
  for (int key = keys.first, column = (key + shift) / key_pool; key < keys.stop; ++column) {
    Lanes sums = {};
    for (const int stop = min((column + 1) * key_pool - shift, keys.stop); key < stop; ++key)
      for (int v = 0; v < kVectors; ++v) sums[v] += tile[key - tile_first][v];
    for (int row = rows.first, line = row / query_pool; row < rows.stop; ++line) {
      const int stop = min((line + 1) * query_pool, rows.stop);
      float sum = 0;
      if (stop - row == kBlockQueries) {
        for (int v = 1; v < kVectors; ++v) sums[0] += sums[v];
        sum = sum_of_lanes(sums[0]);
        row = stop;
      }
      for (; row < stop; ++row) sum += words(sums)[row - rows.first];
      at<float>(pattern.weights, task.sequence, task.head_index, line, column) += sum;
    }
  }
}

// Inserts the tile's weights into each row's sorted list. Of equal weights the earlier key stays ahead.
inline void keep_largest(const Pattern& pattern, PatternTask task, PatternBlock& block, const Lanes* tile, Range keys) {
  const int64_t last = pattern.weights.shape[3] - 1;
  for (int v = 0; v < kVectors; ++v)
    for (int key = keys.first; key < keys.stop; ++key) {
      const Floats weights = tile[key - keys.first][v];
      if (!any(weights > block.threshold[v])) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!(weights[lane] > block.threshold[v][lane])) continue;
        const int row = block.rows.first + v * kLanes + lane;
        const auto weight_at = [&](int64_t i) -> float& {
          return at<float>(pattern.weights, task.sequence, task.head_index, row, i);
        };
        const auto key_at = [&](int64_t i) -> int32_t& {
          return at<int32_t>(pattern.keys, task.sequence, task.head_index, row, i);
        };
        int64_t place = last;
        for (; place > 0 && weight_at(place - 1) < weights[lane]; --place) {
          weight_at(place) = weight_at(place - 1);
          key_at(place) = key_at(place - 1);
        }
        weight_at(place) = weights[lane];
        key_at(place) = key;
        block.threshold[v][lane] = weight_at(last);
      }
    }
}

template <class Words>
void load_pattern_block(PatternBlock& block, const Logits& logits, const Pattern& pattern, PatternTask task, Range rows,
                        Workspace& space, char*& scratch) {
  const int64_t head = at<int32_t>(pattern.heads, task.head_index);
  const auto position_of = [&](int lane) {
    return rows.first + lane < rows.stop ? at<int32_t>(pattern.queries, task.sequence, rows.first + lane) : -1;
  };
  load_queries<Words>(block.queries, logits, task.sequence, head, position_of, space, scratch);
  set_keys(block.queries, logits, task.keys);
  block.rows = rows;
  for (int lane = 0; lane < kBlockQueries; ++lane) {
    const int position = words(block.queries.position)[lane];
    words(block.shift)[lane] =
        position < 0 ? kInfinity : at<float>(pattern.normaliser, task.sequence, head, position, 0);
    words(block.inverse)[lane] = position < 0 ? 0 : at<float>(pattern.normaliser, task.sequence, head, position, 1);
    words(block.threshold)[lane] = 0;
  }
}

template <class Words>
void attend_pattern(const Logits& logits, const Pattern& pattern, PatternTask task, char* scratch) {
  Workspace& space = *take<Workspace>(scratch, 1);
  PatternBlock* const blocks = take<PatternBlock>(scratch, kTaskBlocks);
  const int64_t kv_head = at<int32_t>(pattern.heads, task.head_index) / (logits.q.shape[1] / logits.k.shape[1]);
  const float to_log2 = tile_unit(logits) * kLog2e;

  for (int row = task.queries.first; row < task.queries.stop;) {
    char* free = scratch;
    PatternBlock* end = blocks;
    Range seen{0, 0};
    for (; end != blocks + kTaskBlocks && row < task.queries.stop; ++end, row += kBlockQueries) {
      load_pattern_block<Words>(*end, logits, pattern, task, {row, min(row + kBlockQueries, task.queries.stop)}, space,
                                free);
      seen = hull(seen, end->queries.any_lane);
    }
    for_each_tile(seen, [&](Range tile) {
      load_rows<Words>(logits.k, task.sequence, kv_head, tile, space.keys);
      for (PatternBlock* block = blocks; block != end; ++block) {
        const Range keys = visible_part(tile, block->queries);
        if (is_empty(keys)) continue;
        compute_logits<Words>(logits, block->queries, keys, space);
        for (int j = 0; j < keys.stop - keys.first; ++j)
          for (int v = 0; v < kVectors; ++v)
            space.tile[j][v] = exp2(bounded((space.tile[j][v] - block->shift[v]) * to_log2)) * block->inverse[v];
        if (pattern.keys.data)
          keep_largest(pattern, task, *block, space.tile, keys);
        else
          add_to_cells(pattern, task, block->rows, space.tile, keys.first, overlap(keys, task.keys));
      }
    });
  }
}

}  // namespace
}  // namespace headscope::attention
