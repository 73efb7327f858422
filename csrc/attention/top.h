// Each row's largest logits so far, as a sorted list that all lanes update at once.
#pragma once

#include "logits.h"

namespace headscope::attention {
namespace {

struct TopKey {
  Lanes logit;
  IntLanes key;
};

// Where the lane's top keys go among the Q lines, or -1.
inline int top_line(const QueryBlock& block, const Rows& rows, int lane) {
  const int row = words(block.position)[lane];
  if (row < 0 || at<uint32_t>(rows.top_heads, block.head) >= rows.top_keys.shape[1]) return -1;
  const int line = at<int32_t>(rows.top_lines, block.sequence, row);
  return line < rows.top_keys.shape[2] ? line : -1;
}

// Inserts N keys in one pass down the list. Of equal logits the earlier key stays ahead.
template <int N, bool kBeforeAll>
HEADSCOPE_INLINE void insert_keys(TopKey* top, int count, int v, const Lanes* tile, int first_key, const int* chosen) {
  Floats offered[N],
      logit[N];  // `logit` and `key` are what each insertion is moving down: its own, then a displaced one
  Ints key[N];
  UNROLLED_FOR (int n = 0; n < N; ++n)
    offered[n] = logit[n] = tile[chosen[n]][v], key[n] = first_key + chosen[n] + Ints{};
  for (TopKey* place = top; place != top + count; ++place) {
    Floats held = place->logit[v];
    Ints held_key = place->key[v];
    UNROLLED_FOR (int n = 0; n < N; ++n) {
      const Ints swaps = kBeforeAll ? offered[n] >= held : offered[n] > held;
      const Floats lower = min(logit[n], held);
      const Ints lower_key = swaps ? held_key : key[n];
      held = max(logit[n], held), held_key = swaps ? key[n] : held_key;
      logit[n] = lower, key[n] = lower_key;
    }
    place->logit[v] = held, place->key[v] = held_key;
  }
}

inline void keep_largest(TopKey* top, int count, const Lanes* tile, Range keys) {
  constexpr int kAtOnce = kRegisters / 8;
  for (int v = 0; v < kVectors; ++v) {
    int chosen[kTileKeys] = {}, found = 0, done = 0;
    if (keys.stop == 1) {  // with exclude_first, key 0 comes last
      insert_keys<1, true>(top, count, v, tile, 0, chosen);
      continue;
    }
    const Floats lowest = top[count - 1].logit[v];
    for (int j = 0; j < keys.stop - keys.first; ++j) {
      chosen[found] = j;
      found += any(tile[j][v] > lowest);
    }
    for (; done + kAtOnce <= found; done += kAtOnce)
      insert_keys<kAtOnce, false>(top, count, v, tile, keys.first, chosen + done);
    for (; done < found; ++done) insert_keys<1, false>(top, count, v, tile, keys.first, chosen + done);
  }
}

}  // namespace
}  // namespace headscope::attention
