// The fused pass of one task: the attention output and the row statistics of some blocks of queries.
#pragma once

#include "softmax.h"

namespace headscope::attention {
namespace {

inline int value_lanes(const Rows& rows) { return round_up(rows.v.shape[3], max(kLanes, kRows)); }

size_t scratch_bytes(const Logits& logits, const Rows& rows) {
  const size_t block = sizeof(RowState) + sizeof(Lanes) * (round_up(logits.q.shape[3], kLanes) + value_lanes(rows)) +
                       sizeof(Target) * rows.targets.shape[0] + sizeof(Span) * rows.spans.shape[0];
  return sizeof(Workspace) + kTaskBlocks * block;
}

inline void reset_state(RowState& state, const Rows& rows, char*& scratch) {
  const int64_t sequence = state.queries.sequence;
  const auto read = [&](IntLanes lanes, auto value_at) {
    for (int lane = 0; lane < kBlockQueries; ++lane)
      words(lanes)[lane] = value_at(max(words(state.queries.position)[lane], 0));
  };
  state.acc = take<Lanes>(scratch, value_lanes(rows));
  state.targets = take<Target>(scratch, rows.targets.shape[0]);
  state.spans = take<Span>(scratch, rows.spans.shape[0]);
  clear(state.acc[0], value_lanes(rows) * kVectors);
  for (int v = 0; v < kVectors; ++v) {
    state.m[v] = splat(-kInfinity);
    state.argmax[v] = -1 + Ints{};
    state.l[v] = state.exponents[v] = state.distance[v] = state.matches[0][v] = state.matches[1][v] = Doubles{};
  }
  read(state.position, [&](int i) { return rows.first_query + i; });
  if (rows.tokens.data) read(state.token, [&](int i) { return at<int32_t>(rows.tokens, sequence, rows.first_query + i); });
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

// Takes the keys `within` into every block. Each tile of k and v is packed once for all of them.
template <class Words>
void sweep(const Logits& logits, const Rows& rows, RowsTask task, RowState* states, Range within, Workspace& space) {
  const float to_log2 = tile_unit(logits) * kLog2e;
  const int value_size = rows.v.shape[3];
  Range seen{0, 0};
  for (int n = 0; n < task.blocks; ++n) {
    set_keys(states[n].queries, logits, within);
    seen = hull(seen, states[n].queries.any_lane);
  }
  for_each_tile(seen, [&](Range tile) {
    load_rows<Words>(logits.k, task.sequence, task.kv_head, tile, space.keys);
    if (rows.v.data) {
      load_rows<Float32Words>(rows.v, task.sequence, task.kv_head, tile, space.values);
      Words::pair_rows(space.values, tile.stop - tile.first, vectors_for(value_size));
    }
    int32_t tokens[1 + kTileKeys] = {};
    if (rows.tokens.data)
      for (int key = max(tile.first - 1, 0); key < tile.stop; ++key)
        tokens[1 + key - tile.first] = at<int32_t>(rows.tokens, task.sequence, key);

    const int share = (kTileKeys + task.blocks - 1) / task.blocks;  // each block fetches a few rows of the next tile
    int ahead = tile.stop;
    for (RowState* state = states; state != states + task.blocks; ++state, ahead += share) {
      const Range next{ahead, min(ahead + share, seen.stop)};
      prefetch_rows(logits.k, task.sequence, task.kv_head, next);
      prefetch_rows(rows.v, task.sequence, task.kv_head, next);
      const Range keys = visible_part(tile, state->queries);
      if (is_empty(keys)) continue;
      Lanes alpha;
      compute_logits<Words>(logits, state->queries, keys, space);
      update_softmax(*state, rows, space.tile, keys, tokens + 1, to_log2, alpha);
      if (!rows.v.data) continue;
      Words::pair_rows(space.tile, keys.stop - keys.first, kVectors);
      Lanes* const acc = state->acc;
      for (int d = 0; d < value_size; d += kRows)
        product<Words, 1, kRowWords>(words(space.values[0]) + d, space.tile, words_for<Words>(keys.stop - keys.first),
                                     [&](int r, int v, Floats sum) { acc[d + r][v] = acc[d + r][v] * alpha[v] + sum; });
    }
  });
}

// Each row's softmax denominator, in the units of l. It is 1 in a row with no key, whose sums are all 0.
inline void find_denominators(const RowState& state, const Logits& logits, DoubleLanes total) {
  for (int v = 0; v < kVectors; ++v) {
    total[v] = state.l[v];
    for (int lane = 0; lane < kLanes; ++lane) {
      if (total[v][lane] == 0)
        total[v][lane] = 1;
      else if (logits.sinks.data)
        total[v][lane] += __builtin_exp(
            min(700.0, at<float>(logits.sinks, state.queries.head) - state.m[v][lane] * tile_unit(logits)));
    }
  }
}

// write(row, lane, real) for each of the block's rows that the arrays hold; padding is not real.
template <class Write>
HEADSCOPE_INLINE void for_each_row(const RowState& state, int first_row, const Logits& logits, Write write) {
  const int count = min<int>(kBlockQueries, logits.q.shape[2] - first_row);
  for (int lane = 0; lane < count; ++lane) write(first_row + lane, lane, words(state.queries.position)[lane] >= 0);
}

inline void store_statistics(const RowState& state, int first_row, const Logits& logits, const Rows& rows) {
  const int64_t sequence = state.queries.sequence, head = state.queries.head;
  DoubleLanes total, inverse;
  find_denominators(state, logits, total);
  for (int v = 0; v < kVectors; ++v) inverse[v] = 1 / total[v];
  // Stores sum_of(v) / total in array[n, sequence, head] or, with n < 0, in array[sequence, head].
  const auto store = [&](const Array& array, int64_t n, auto sum_of) {
    if (!array.data) return;
    Lanes values;
    for (int v = 0; v < kVectors; ++v) values[v] = __builtin_convertvector(sum_of(v) * inverse[v], Floats);
    char* const to = n < 0 ? &at<char>(array, sequence, head) : &at<char>(array, n, sequence, head);
    const int64_t stride = array.stride[array.dims - 1];
    for_each_row(state, first_row, logits, [&](int row, int lane, bool real) {
      *reinterpret_cast<float*>(to + row * stride) = real ? words(values)[lane] : 0;
    });
  };
  const float to_log2 = tile_unit(logits) * kLog2e;
  const auto weight = [&](Floats logit, int v) {
    return widen(exp2(bounded((logit - shift_for(state.m[v])) * to_log2)));
  };

  for (int64_t n = 0; n < rows.targets.shape[0]; ++n)
    store(rows.target_mass, n, [&](int v) { return weight(state.targets[n].logit[v], v); });
  for (int64_t n = 0; n < rows.spans.shape[0]; ++n)
    store(rows.span_mass, n, [&](int v) { return state.spans[n].mass[v]; });
  for (int n = 0; n < 2; ++n) store(rows.match_mass, n, [&](int v) { return state.matches[n][v]; });
  store(rows.distance, -1, [&](int v) { return state.distance[v]; });
  store(rows.max_weight, -1, [&](int v) { return weight(state.m[v], v); });
  store(rows.entropy, -1, [&](int v) {  // -sum (p / total) ln(p / total)
    Doubles log_total;
    for (int lane = 0; lane < kLanes; ++lane) log_total[lane] = __builtin_log(total[v][lane]);
    return state.l[v] * log_total - state.exponents[v] * kLn2;
  });
  if (rows.argmax.data)
    for_each_row(state, first_row, logits, [&](int row, int lane, bool real) {
      at<int32_t>(rows.argmax, sequence, head, row) = real ? words(state.argmax)[lane] : -1;
    });
}

inline void store_output(RowState& state, int first_row, const Logits& logits, const Rows& rows, Workspace& space) {
  const int64_t sequence = state.queries.sequence, head = state.queries.head;
  const int value_size = rows.v.shape[3];
  DoubleLanes total;
  Lanes shift, inverse;
  find_denominators(state, logits, total);
  for (int v = 0; v < kVectors; ++v) {
    shift[v] = shift_for(state.m[v]);
    inverse[v] = __builtin_convertvector(1 / total[v], Floats);
    for (int d = 0; d < value_size; ++d) state.acc[d][v] *= inverse[v];
  }
  lanes_to_rows(state.acc, value_size, space.staging);
  for_each_row(state, first_row, logits, [&](int row, int lane, bool real) {
    if (rows.normaliser.data) {
      at<float>(rows.normaliser, sequence, head, row, 0) = words(shift)[lane];
      at<float>(rows.normaliser, sequence, head, row, 1) = words(inverse)[lane];
    }
    if (!rows.out.data) return;
    if (!real || (rows.ablated.data && at<uint8_t>(rows.ablated, sequence, head, row)))
      clear(space.staging[lane], vectors_for(value_size));
    store_row(words(space.staging[lane]), value_size, rows.out.dtype, &at<char>(rows.out, sequence, head, row));
  });
}

template <class Words>
void attend_rows(const Logits& logits, const Rows& rows, RowsTask task, char* scratch) {
  Workspace& space = *take<Workspace>(scratch, 1);
  RowState* const states = take<RowState>(scratch, task.blocks);
  const int64_t group = logits.q.shape[1] / logits.k.shape[1];
  const auto first_row = [&](int n) { return int((task.first_block + n) / group * kBlockQueries); };
  for (int n = 0; n < task.blocks; ++n) {
    const int64_t head = task.kv_head * group + (task.first_block + n) % group;
    load_queries<Words>(
        states[n].queries, logits, task.sequence, head, [first = first_row(n)](int lane) { return first + lane; },
        space, scratch);
    reset_state(states[n], rows, scratch);
  }
  // With exclude_first, key 0 joins only after the statistics are stored: nothing is subtracted, so nothing cancels.
  sweep<Words>(logits, rows, task, states, {rows.exclude_first ? 1 : 0, kMaxLength}, space);
  for (int n = 0; n < task.blocks; ++n) store_statistics(states[n], first_row(n), logits, rows);
  if (rows.exclude_first) sweep<Words>(logits, rows, task, states, {0, 1}, space);
  for (int n = 0; n < task.blocks; ++n) store_output(states[n], first_row(n), logits, rows, space);
}

}  // namespace
}  // namespace headscope::attention
