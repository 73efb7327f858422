// Online softmax over tiles, with the row statistics that ride on it.
// With x = (logit - m) * log2(e) and p = 2^x for the row's running maximum m, every statistic is a sum of p times
// something, rescaled when m grows. Sums are float32 within a tile and float64 across tiles.
#pragma once

#include "logits.h"

namespace headscope::attention {
namespace {

using DoubleLanes = Doubles[kVectors];

struct Target {
  IntLanes key;
  Lanes logit;  // copied from the tile, so it rounds exactly as the row's maximum does
};

struct Span {
  IntLanes first, stop;
  DoubleLanes mass;
};

struct RowState {
  QueryBlock queries;
  Lanes m;
  IntLanes position, token, argmax;
  DoubleLanes l;           // sum of p
  DoubleLanes exponents;   // sum of p * x
  DoubleLanes distance;    // sum of p * |i - j|
  DoubleLanes matches[2];  // sum of p on earlier copies of the token, and on the keys after them
  Target* targets;
  Span* spans;
  Lanes* acc;  // [value dimension]: sum of p * v
};

// A row that has met no key yet has m = -inf, and must not compute -inf - -inf.
HEADSCOPE_INLINE Floats shift_for(Floats m) { return m == -kInfinity ? Floats{} : m; }

HEADSCOPE_INLINE Floats tile_max(const Lanes* tile, int v, int padded) {
  Floats largest[kRows];
  UNROLLED_FOR (int r = 0; r < kRows; ++r) largest[r] = tile[r][v];
  for (int j = kRows; j < padded; j += kRows)
    UNROLLED_FOR (int r = 0; r < kRows; ++r) largest[r] = max(largest[r], tile[j + r][v]);
  UNROLLED_FOR (int r = 1; r < kRows; ++r) largest[0] = max(largest[0], largest[r]);
  return largest[0];
}

inline void copy_target_logits(Target& target, const Lanes* tile, Range keys) {
  for (int v = 0; v < kVectors; ++v) {
    const Ints inside = (target.key[v] >= keys.first) & (target.key[v] < keys.stop);
    if (!any(inside)) continue;
    const Ints row = inside & ((target.key[v] & inside) - keys.first);
    Floats logit;
    for (int lane = 0; lane < kLanes; ++lane) logit[lane] = tile[row[lane]][v][lane];
    target.logit[v] = inside ? logit : target.logit[v];
  }
}

inline void update_argmax(RowState& state, int v, Floats largest, const Lanes* tile, Range keys) {
  const Ints improves = largest > state.m[v];
  if (!any(improves)) return;
  Ints argmax = state.argmax[v];
  for (int key = keys.stop - 1; key >= keys.first; --key)
    argmax = improves & (tile[key - keys.first][v] == largest) ? key + Ints{} : argmax;
  state.argmax[v] = argmax;
}

// The sum of the tile's weights where counts(key) holds.
template <class Counts>
HEADSCOPE_INLINE Doubles mass_where(const Lanes* tile, int v, Range keys, Counts counts) {
  Floats sums[kRows] = {};
  for (int j = 0; j < keys.stop - keys.first; j += kRows)
    UNROLLED_FOR (int r = 0; r < kRows; ++r) sums[r] = counts(keys.first + j + r) ? sums[r] + tile[j + r][v] : sums[r];
  UNROLLED_FOR (int half = kRows / 2; half > 0; half /= 2)
    UNROLLED_FOR (int r = 0; r < half; ++r) sums[r] += sums[r + half];
  return widen(sums[0]);
}

// tokens[key - keys.first] holds the key's token, and tokens[-1] that of the key before the tile.
inline void add_matches(RowState& state, int v, const Lanes* tile, Range keys, const int32_t* tokens) {
  const Ints token = state.token[v], position = state.position[v];
  const bool all_earlier = keys.first > 0 && !any(position < keys.stop);
  for (int back = 0; back < 2; ++back) {
    const auto same = [&](int key) { return token == tokens[key - keys.first - back]; };
    const auto earlier = [&](int key) { return same(key) & ((Bits)max(position, Ints{}) > uint32_t(key - back)); };
    state.matches[back][v] += all_earlier ? mass_where(tile, v, keys, same) : mass_where(tile, v, keys, earlier);
  }
}

// Turns one vector's logits into weights, in place, and adds up l and, if asked, the two moments.
template <bool kMoments>
HEADSCOPE_INLINE void exponentiate(RowState& state, int v, Lanes* tile, Range keys, Floats shift, float to_log2) {
  Floats l{}, exponents{}, distance{};
  Floats gap = __builtin_convertvector(state.position[v] - keys.first, Floats);
  for (int j = 0; j < keys.stop - keys.first; j += kRows, gap -= float(kRows)) {
    Floats part_l{}, part_exponents{}, part_distance{};
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const Floats x = bounded((tile[j + r][v] - shift) * to_log2);
      const Floats p = exp2(x);
      tile[j + r][v] = p;
      part_l += p;
      if constexpr (kMoments) {
        part_exponents += p * x;
        part_distance += p * abs(gap - float(r));
      }
    }
    l += part_l;
    exponents += part_exponents;
    distance += part_distance;
  }
  state.l[v] += widen(l);
  if constexpr (kMoments) {
    state.exponents[v] += widen(exponents);
    state.distance[v] += widen(distance);
  }
}

// Takes a tile of logits into the state and leaves its weights in the tile. `alpha` is the factor by which all
// earlier sums shrink.
inline void update_softmax(RowState& state, const Rows& rows, Lanes* tile, Range keys, const int32_t* tokens,
                           float to_log2, Lanes alpha) {
  for (int64_t n = 0; n < rows.targets.shape[0]; ++n) copy_target_logits(state.targets[n], tile, keys);
  for (int v = 0; v < kVectors; ++v) {
    const Floats largest = tile_max(tile, v, round_up(keys.stop - keys.first, kRows));
    if (rows.argmax.data) update_argmax(state, v, largest, tile, keys);
    const Floats m = max(largest, state.m[v]), shift = shift_for(m);
    const Floats drop = bounded((state.m[v] - shift) * to_log2);
    state.m[v] = m;
    alpha[v] = exp2(drop);
    const Doubles shrink = widen(alpha[v]);
    state.exponents[v] = (state.exponents[v] + widen(drop) * state.l[v]) * shrink;
    state.l[v] *= shrink;
    state.distance[v] *= shrink;
    state.matches[0][v] *= shrink;
    state.matches[1][v] *= shrink;

    if (rows.entropy.data || rows.distance.data)
      exponentiate<true>(state, v, tile, keys, shift, to_log2);
    else
      exponentiate<false>(state, v, tile, keys, shift, to_log2);
    if (rows.tokens.data) add_matches(state, v, tile, keys, tokens);
    for (int64_t n = 0; n < rows.spans.shape[0]; ++n) {
      Span& span = state.spans[n];
      const Ints first = span.first[v], stop = span.stop[v];
      span.mass[v] *= shrink;
      if (any((first < keys.stop) & (stop > keys.first)))
        span.mass[v] += mass_where(tile, v, keys, [&](int key) { return (first <= key) & (stop > key); });
    }
  }
}

}  // namespace
}  // namespace headscope::attention
