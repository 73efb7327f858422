// Writing what a finished block of rows came to.
#pragma once

#include "statistics.h"

namespace headscope::attention {
namespace {

// Each row's softmax denominator, in the units of l. It is 1 in a row with no key, whose sums are all 0.
inline void find_denominators(const RowState& state, const Logits& logits, DoubleLanes total) {
  for (int v = 0; v < kVectors; ++v) {
    const Ints no_key = narrow(state.l[v]) == 0;
    total[v] = state.l[v] + widen(no_key ? splat(1) : Floats{});
    for (int lane = 0; logits.sinks.data && lane < kLanes; ++lane)
      if (!no_key[lane])
        total[v][lane] += __builtin_exp(
            min(700.0, at<float>(logits.sinks, state.queries.head) - state.m[v][lane] * tile_unit(logits)));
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
  DoubleLanes total;
  find_denominators(state, logits, total);
  Finished row[kVectors];
  for (int v = 0; v < kVectors; ++v)
    row[v] = {state.m[v], state.l[v], state.exponents[v], state.distance[v], total[v], 1 / total[v], tile_unit(logits)};
  // Stores value_of(v) in array[n, sequence, head] or, with n < 0, in array[sequence, head].
  const auto store = [&](const Array& array, int64_t n, float of_padding, auto value_of) {
    Lanes values;
    for (int v = 0; v < kVectors; ++v) values[v] = state.queries.position[v] >= 0 ? value_of(v) : splat(of_padding);
    char* const to = n < 0 ? &at<char>(array, sequence, head) : &at<char>(array, n, sequence, head);
    const int64_t stride = array.stride[array.dims - 1];
    for_each_row(state, first_row, logits,
                 [&](int i, int lane, bool) { *reinterpret_cast<float*>(to + i * stride) = words(values)[lane]; });
  };

  for (int64_t n = 0; n < rows.targets.shape[0]; ++n)
    store(rows.target_mass, n, 0, [&](int v) { return row[v].weight(state.targets[n].logit[v]); });
  for (int64_t n = 0; n < rows.spans.shape[0]; ++n)
    store(rows.span_mass, n, 0, [&](int v) { return row[v].mean(state.spans[n].mass[v]); });
  for (int64_t n = 0; n < rows.key_sets.shape[0]; ++n)
    store(rows.set_mass, n, 0, [&](int v) { return row[v].mean(state.sets[n][v]); });
  for (int64_t n = 0; n < 2 * rows.tokens.shape[0]; ++n)
    store(rows.match_mass, n, 0, [&](int v) { return row[v].mean(state.matches[n / 2].mass[n % 2][v]); });
  for (int64_t n = 0; n < rows.places.shape[0]; ++n)
    store(rows.place_gap, n, 0, [&](int v) { return row[v].mean(state.places[n].gap[v]); });
  for (int n = 0; n < rows.statistic_count; ++n) {
    const Formula& formula = kFormulas[rows.statistics[n].formula];
    store(rows.statistics[n].values, -1, formula.of_padding, [&](int v) { return formula.value(row[v]); });
  }
  if (rows.argmax.data)
    for_each_row(state, first_row, logits, [&](int i, int lane, bool real) {
      at<int32_t>(rows.argmax, sequence, head, i) = real ? words(state.argmax)[lane] : -1;
    });
}

inline void store_output(RowState& state, int first_row, const Logits& logits, const Rows& rows, Workspace& space) {
  const int64_t sequence = state.queries.sequence, head = state.queries.head;
  const int value_size = rows.v.shape[3];
  DoubleLanes total;
  Lanes shift, inverse;
  find_denominators(state, logits, total);
  for (int v = 0; v < kVectors; ++v) shift[v] = shift_for(state.m[v]), inverse[v] = narrow(1 / total[v]);
  for (int v = 0; v < state.queries.width; ++v)
    for (int d = 0; d < value_size; ++d) state.acc[d][v] *= inverse[v];
  lanes_to_rows(state.acc, value_size, space.staging, state.queries.width);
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

}  // namespace
}  // namespace headscope::attention
