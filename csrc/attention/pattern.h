// The weights of chosen rows, rebuilt a tile at a time from each row's normaliser and reduced at once.
#pragma once

#include "logits.h"

namespace headscope::attention {
namespace {

struct PatternBlock {
  QueryBlock queries;
  Lanes shift, inverse;
  Range rows;  // indices into Pattern::queries
};

// Adds the tile's weights on `keys` to the cells that they fall in: keys are pooled as lanes, and queries as rows.
inline void add_to_cells(const Pattern& pattern, PatternTask task, Range rows, int tile_first, Range keys,
                         Workspace& space) {
  const int query_pool = pattern.query_pool, key_pool = pattern.key_pool;
  const int shift = at<int32_t>(pattern.key_shift, task.sequence), first_column = (keys.first + shift) / key_pool;
  Lanes* const tile = space.tile;
  int columns = 0;
  for (int key = keys.first; key < keys.stop; ++columns) {
    Lanes sums = {};
    for (const int stop = min((first_column + columns + 1) * key_pool - shift, keys.stop); key < stop; ++key)
      for (int v = 0; v < kVectors; ++v) sums[v] += tile[key - tile_first][v];
    for (int v = 0; v < kVectors; ++v) tile[columns][v] = sums[v];
  }
  lanes_to_rows(tile, columns, space.staging);
  const bool whole =
      query_pool == 1 && key_pool == 1;  // then a cell need not be read, which would fault its page twice
  for (int row = rows.first, line = row / query_pool; row < rows.stop; row = ++line * query_pool) {
    const int stop = min((line + 1) * query_pool, rows.stop);
    float* const cells = &at<float>(pattern.weights, task.sequence, task.head_index, line, first_column);
    for (int column = 0; column < columns; column += kLanes) {
      Floats sum{};
      for (int i = row; i < stop; ++i) sum += space.staging[i - rows.first][column / kLanes];
      store_part(cells + column, columns - column, whole ? sum : sum + load_part(cells + column, columns - column));
    }
  }
}

template <class Words>
void load_pattern_block(PatternBlock& block, const Logits& logits, const Pattern& pattern, PatternTask task, Range rows,
                        char*& scratch) {
  const int64_t head = at<int32_t>(pattern.heads, task.head_index);
  const auto position_of = [&](int lane) {
    return rows.first + lane < rows.stop ? at<int32_t>(pattern.queries, task.sequence, rows.first + lane) : -1;
  };
  choose_queries<Words>(block.queries, logits, task.sequence, head, position_of, scratch);
  set_keys(block.queries, logits, task.keys);
  block.rows = rows;
  for (int lane = 0; lane < kBlockQueries; ++lane) {
    const int position = words(block.queries.position)[lane];
    words(block.shift)[lane] =
        position < 0 ? kInfinity : at<float>(pattern.normaliser, task.sequence, head, position, 0);
    words(block.inverse)[lane] = position < 0 ? 0 : at<float>(pattern.normaliser, task.sequence, head, position, 1);
  }
}

template <class Words>
void attend_pattern(const Logits& logits, const Pattern& pattern, PatternTask task, char* scratch) {
  [[maybe_unused]] const FlushTinyResults flush;
  Workspace& space = *take<Workspace>(scratch, 1);
  PatternBlock* const blocks = take<PatternBlock>(scratch, kTaskBlocks);
  const int64_t kv_head = at<int32_t>(pattern.heads, task.head_index) / (logits.q.shape[1] / logits.k.shape[1]);
  const float to_log2 = tile_unit(logits) * kLog2e;

  for (int row = task.queries.first; row < task.queries.stop;) {
    char* free = scratch;
    PatternBlock* end = blocks;
    Range seen{0, 0};
    for (; end != blocks + kTaskBlocks && row < task.queries.stop; ++end, row += kBlockQueries) {
      load_pattern_block<Words>(*end, logits, pattern, task, {row, min(row + kBlockQueries, task.queries.stop)}, free);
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
        add_to_cells(pattern, task, block->rows, keys.first, overlap(keys, task.keys), space);
      }
    });
  }
}

}  // namespace
}  // namespace headscope::attention
