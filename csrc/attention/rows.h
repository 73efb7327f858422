// The fused pass of one task: the attention output and the row statistics of some blocks of queries.
#pragma once

#include "pattern_results.h"

namespace headscope::attention {
namespace {

inline int value_lanes(const Rows& rows) { return round_up(rows.v.shape[3], max(kLanes, kRows)); }

size_t scratch_bytes(const Logits& logits, const Rows& rows, const Pattern& pattern, int64_t blocks) {
  const size_t block = sizeof(RowState) + sizeof(Lanes) * (round_up(logits.q.shape[3], kLanes) + value_lanes(rows)) +
                       sizeof(Target) * rows.targets.shape[0] + sizeof(Span) * rows.spans.shape[0] +
                       sizeof(DoubleLanes) * rows.key_sets.shape[0] + sizeof(Matches) * rows.tokens.shape[0] +
                       sizeof(Places) * rows.places.shape[0] + pattern_bytes(pattern);
  return sizeof(Workspace) + sizeof(PatternTile) + sizeof(TileTokens) * rows.tokens.shape[0] + blocks * block;
}

inline bool measures(const Rows& rows) {
  return rows.targets.data || rows.spans.data || rows.key_sets.data || rows.tokens.data || rows.places.data ||
         rows.statistic_count || rows.argmax.data || rows.normaliser.data;
}

inline void reset_state(RowState& state, const Rows& rows, int64_t length, char*& scratch) {
  const int64_t sequence = state.queries.sequence;
  const auto read = [&](IntLanes lanes, auto value_at) {
    const int first = state.first_position - rows.first_query, count = min<int>(kBlockQueries, length - first);
    for (int v = 0; v < kVectors; ++v) lanes[v] = Ints{};
    for (int lane = 0; lane < count; ++lane) words(lanes)[lane] = value_at(first + lane);
  };
  state.acc = take<Lanes>(scratch, value_lanes(rows));
  state.targets = take<Target>(scratch, rows.targets.shape[0]);
  state.spans = take<Span>(scratch, rows.spans.shape[0]);
  state.sets = take<DoubleLanes>(scratch, rows.key_sets.shape[0]);
  state.matches = take<Matches>(scratch, rows.tokens.shape[0]);
  state.places = take<Places>(scratch, rows.places.shape[0]);
  state.moments = needs_moments(rows);
  clear(state.acc[0], value_lanes(rows) * kVectors);
  for (int v = 0; v < kVectors; ++v) {
    state.m[v] = splat(-kInfinity);
    state.argmax[v] = -1 + Ints{};
    state.l[v] = state.exponents[v] = state.distance[v] = Doubles{};
  }
  for (int lane = 0; lane < kBlockQueries; ++lane) words(state.position)[lane] = state.first_position + lane;
  state.silent = !rows.v.data || rows.ablated.data;
  for (int lane = 0; rows.v.data && state.silent && lane < kBlockQueries; ++lane)
    if (const int row = words(state.queries.position)[lane]; row >= 0)
      state.silent = at<uint8_t>(rows.ablated, sequence, state.queries.head, row);
  for (int64_t n = 0; n < rows.tokens.shape[0]; ++n) {
    state.matches[n] = Matches{};
    read(state.matches[n].token, [&](int i) { return at<int32_t>(rows.tokens, n, sequence, rows.first_query + i); });
  }
  for (int64_t n = 0; n < rows.places.shape[0]; ++n) {
    state.places[n] = Places{};
    read(state.places[n].y, [&](int i) { return at<int32_t>(rows.places, n, sequence, rows.first_query + i, 0); });
    read(state.places[n].x, [&](int i) { return at<int32_t>(rows.places, n, sequence, rows.first_query + i, 1); });
  }
  for (int64_t n = 0; n < rows.key_sets.shape[0]; ++n)
    for (Doubles& mass : state.sets[n]) mass = Doubles{};
  for (int64_t n = 0; n < rows.targets.shape[0]; ++n) {
    read(state.targets[n].key, [&](int i) { return at<int32_t>(rows.targets, n, sequence, i); });
    for (Floats& logit : state.targets[n].logit) logit = splat(-kInfinity);
  }
  for (int64_t n = 0; n < rows.spans.shape[0]; ++n) {
    read(state.spans[n].first, [&](int i) { return at<int32_t>(rows.spans, n, sequence, i, 0); });
    read(state.spans[n].stop, [&](int i) { return at<int32_t>(rows.spans, n, sequence, i, 1); });
    for (int v = 0; v < kVectors; ++v) state.spans[n].mass[v] = Doubles{};
  }
}

inline void mark_tokens(const RowState* states, int count, int64_t n, TileTokens& tokens) {
  for (int32_t& blocks : tokens.blocks_with_token) blocks = 0;
  for (const RowState* state = states; state != states + count; ++state)
    for (int lane = 0; lane < kBlockQueries; ++lane)
      tokens.blocks_with_token[words(state->matches[n].token)[lane] & (kTokenSlots - 1)] |= state->bit;
}

inline void load_tokens(const Rows& rows, int64_t n, int64_t sequence, Range tile, TileTokens& tokens) {
  for (int j = -1; j < kTileKeys; ++j) {
    const int key = tile.first + j;
    tokens.token[1 + j] = key >= 0 && key < tile.stop ? at<int32_t>(rows.tokens, n, sequence, key) : -1;
    if (j >= 0) words(tokens.blocks)[j] = tokens.blocks_with_token[tokens.token[1 + j] & (kTokenSlots - 1)];
  }
}

// A masked key has weight 0, but 0 * NaN is NaN. So rows of v that are not finite become 0, and get a bit in the
// result.
inline uint64_t set_aside_non_finite(Row* values, int count, int vectors) {
  uint64_t keys = 0;
  for (int j = 0; j < count; ++j) {
    Floats zeros{};
    for (int i = 0; i < vectors; ++i) zeros += values[j][i] * 0;
    if (any(zeros != 0)) clear(values[j], vectors), keys |= 1ull << j;
  }
  return keys;
}

inline void spoil_rows_that_see(uint64_t keys, int first_key, const Logits& logits, RowState& state, int value_size) {
  const QueryBlock& block = state.queries;
  for (; keys; keys &= keys - 1)
    for (int v = 0, key = first_key + __builtin_ctzll(keys); v < kVectors; ++v) {
      const Ints sees = (block.first[v] <= key) & (block.stop[v] > key) &
                        ((block.blocked[v] & blocking_bits(logits, block, key)) == 0);
      for (int d = 0; d < value_size; ++d) state.acc[d][v] = sees ? splat(__builtin_nanf("")) : state.acc[d][v];
    }
}

// Takes the keys `within` into every block. Each tile of k and v is packed once for all of them.
template <class Words>
void sweep(const Logits& logits, const Rows& rows, const Pattern& pattern, RowsTask task, RowState* states,
           Range within, Workspace& space, PatternTile& pattern_tile, TileTokens* tokens) {
  const float to_log2 = tile_unit(logits) * kLog2e;
  const int value_size = rows.v.shape[3];
  Range seen{0, 0};
  bool chosen = false;
  for (int n = 0; n < task.blocks; ++n) {
    set_keys(states[n].queries, logits,
             states[n].silent && !states[n].pattern && !measures(rows) ? Range{0, 0} : within);
    chosen |= states[n].pattern != nullptr;
    seen = hull(seen, states[n].queries.any_lane);
  }
  for_each_tile(seen, [&](Range tile) {
    load_rows<Words>(logits.k, task.sequence, task.kv_head, tile, space.keys);
    uint64_t bad_keys = 0;
    if (rows.v.data) {
      load_rows<Float32Words>(rows.v, task.sequence, task.kv_head, tile, space.values);
      bad_keys = set_aside_non_finite(space.values, tile.stop - tile.first, vectors_for(value_size));
      Words::pair_rows(space.values, tile.stop - tile.first, vectors_for(value_size));
    }
    for (int64_t n = 0; n < rows.tokens.shape[0]; ++n) load_tokens(rows, n, task.sequence, tile, tokens[n]);
    if (chosen) load_pattern_tile(pattern, task, tile, pattern_tile);

    const int share = (kTileKeys + task.blocks - 1) / task.blocks;  // each block fetches a few rows of the next tile
    int ahead = tile.stop;
    for (RowState* state = states; state != states + task.blocks; ++state, ahead += share) {
      const Range next{ahead, min(ahead + share, seen.stop)};
      prefetch_rows(logits.k, task.sequence, task.kv_head, next);
      prefetch_rows(rows.v, task.sequence, task.kv_head, next);
      const Range keys = visible_part(tile, state->queries);
      if (is_empty(keys)) continue;
      if (const RowState* after = state + 1; after != states + task.blocks && !after->queries.loaded) {
        const int row = after->first_position - rows.first_query;
        prefetch_rows(logits.q, task.sequence, after->queries.head,
                      {row, min<int>(row + kBlockQueries, logits.q.shape[2])});
      }
      Lanes alpha;
      compute_logits<Words>(logits, state->queries, keys, space);
      if (state->pattern) take_logits(pattern, *state->pattern, keys, space);
      update_softmax(*state, rows, space.tile, keys, tokens, to_log2, alpha);
      if (state->pattern) take_weights(pattern, *state->pattern, state->queries, keys, pattern_tile, alpha, space);
      if (state->silent) continue;
      Words::pair_rows(space.tile, keys.stop - keys.first, kVectors);
      Lanes* const acc = state->acc;
      const int depth = words_for<Words>(keys.stop - keys.first);
      with_width(state->queries.width, [&](auto width) INLINED {
        for (int d = 0; d < value_size; d += kRows)
          product<Words, 1, kRowWords, width()>(
              words(space.values[0]) + d, space.tile, depth,
              [&](int r, int v, Floats sum) { acc[d + r][v] = acc[d + r][v] * alpha[v] + sum; });
      });
      if (bad_keys) spoil_rows_that_see(bad_keys, tile.first, logits, *state, value_size);
    }
  });
}

template <class Words>
void attend_rows(const Logits& logits, const Rows& rows, const Pattern& pattern, RowsTask task, char* scratch) {
  [[maybe_unused]] const FlushTinyResults flush;
  Workspace& space = *take<Workspace>(scratch, 1);
  RowState* const states = take<RowState>(scratch, task.blocks);
  PatternTile& pattern_tile = *take<PatternTile>(scratch, 1);
  TileTokens* const tokens = take<TileTokens>(scratch, rows.tokens.shape[0]);
  const int64_t group = logits.q.shape[1] / logits.k.shape[1];
  const auto first_row = [&](int n) { return int((task.first_block + n) / group * kBlockQueries); };
  for (int n = 0; n < task.blocks; ++n) {
    const int64_t head = task.kv_head * group + (task.first_block + n) % group;
    choose_queries<Words>(
        states[n].queries, logits, task.sequence, head, [first = first_row(n)](int lane) { return first + lane; },
        scratch);
    states[n].first_position = rows.first_query + first_row(n);
    states[n].bit = 1u << n;
    reset_state(states[n], rows, logits.q.shape[2], scratch);
    states[n].pattern = start_pattern(pattern, states[n].queries, space, scratch);
  }
  for (int64_t n = 0; n < rows.tokens.shape[0]; ++n) mark_tokens(states, task.blocks, n, tokens[n]);
  // With exclude_first, key 0 joins only after the statistics are stored: nothing is subtracted, so nothing cancels.
  sweep<Words>(logits, rows, pattern, task, states, {rows.exclude_first ? 1 : 0, kMaxLength}, space, pattern_tile,
               tokens);
  for (int n = 0; n < task.blocks; ++n) store_statistics(states[n], first_row(n), logits, rows);
  if (rows.exclude_first) sweep<Words>(logits, rows, pattern, task, states, {0, 1}, space, pattern_tile, tokens);
  for (int n = 0; n < task.blocks; ++n) {
    if (n + 1 < task.blocks)
      prefetch_rows(rows.out, task.sequence, states[n + 1].queries.head,
                    {first_row(n + 1), min<int>(first_row(n + 1) + kBlockQueries, logits.q.shape[2])});
    store_output(states[n], first_row(n), logits, rows, space);
  }
}

// From the last block to the first, as tasks take their turns: so a line's sum has one order for any size of task.
void store_patterns(const Logits& logits, const Pattern& pattern, RowsTask task, char* scratch) {
  [[maybe_unused]] const FlushTinyResults flush;
  Workspace& space = *take<Workspace>(scratch, 1);
  const RowState* const states = take<RowState>(scratch, task.blocks);
  for (int n = task.blocks - 1; n >= 0; --n)
    if (states[n].pattern) store_pattern(states[n], logits, pattern, space);
}

}  // namespace
}  // namespace headscope::attention
