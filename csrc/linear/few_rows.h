// One task of a linear layer with few rows, which spends its time waiting for the weight. So the weight is read once,
// in the order in which it is stored, and the next part is fetched beside the multiplications.
// Every entry is summed in the same order as in packed.h, so the results have the same bits.
#pragma once

#include "packed.h"

namespace headscope::linear {
namespace {

// to[k][v] = column k of the kLanes rows of x from v * kLanes on.
inline void transpose_rows(const Array& x, int vectors, Floats* to) {
  const int64_t M = x.shape[0], K = x.shape[1];
  for (int v = 0; v < vectors; ++v)
    for (int64_t k = 0; k < K; k += kLanes) {
      Floats square[kLanes] = {};
      for (int i = 0; i < min<int64_t>(kLanes, M - v * kLanes); ++i)
        square[i] = load_part(&at<float>(x, v * kLanes + i, k), K - k);
      transpose(square, 1, to + k * vectors + v, vectors);
    }
}

// For a weight stored as [N, K]. Each row of x takes a lane, and the weight's entries are broadcast, `Outputs` at once.
template <int Outputs, int Vectors>
void stream_tiles(const Linear& layer, LinearTask task, Floats* lanes) {
  const Array& weight = layer.weight;
  const int64_t K = weight.shape[1], end = task.first_column + task.columns, down = weight.stride[1];
  const int vectors = vector_count<float>(task.rows), block_depth = depth_of_blocks(K);
  const int groups = (vectors + Vectors - 1) / Vectors;
  transpose_rows(layer.x, vectors, lanes);
  for (int64_t n = task.first_column; n < end; n += Outputs) {
    const int outputs = min<int64_t>(Outputs, end - n);
    Floats totals[Outputs][kFewRows / kLanes], part[Outputs][kPackedDepth / kLanes];
    for (int i = 0; i < outputs; ++i)
      for (int v = 0; v < vectors; ++v) totals[i][v] = splat(layer.bias.data ? at<float>(layer.bias, n + i) : 0);
    const char* ahead = &at<char>(weight, min(n + Outputs, weight.shape[0] - 1));
    const int64_t pace = (Outputs * down + groups - 1) / groups;
    for (int64_t k = 0; k < K; k += block_depth) {
      const int depth = min<int64_t>(block_depth, K - k);
      for (int i = 0; i < outputs; ++i) load_floats(weight.dtype, &at<char>(weight, n + i, k), down, depth, part[i]);
      const View<float> entries{reinterpret_cast<float*>(part), outputs, depth, kPackedDepth, 1};
      for (int v = 0; v < vectors; v += Vectors, ahead += depth * pace)
        multiply_tile<float, Outputs, Vectors>(
            entries, reinterpret_cast<float*>(lanes + k * vectors + v), vectors * kLanes, vectors - v,
            [=](int64_t step) INLINED { __builtin_prefetch(ahead + step * pace, 0, 2); },
            [&](int i, int j, Floats sum) INLINED { totals[i][v + j] += sum; });
    }
    for (int64_t row = 0; row < task.rows; ++row)
      for (int i = 0; i < outputs; ++i) (&at<float>(layer.out, row, n))[i] = reinterpret_cast<float*>(totals[i])[row];
  }
}

void stream_outputs(const Linear& layer, LinearTask task, float* lanes) {
  if (task.rows <= kLanes * kTileVectors / 2)
    stream_tiles<2 * kTileRows, kTileVectors / 2>(layer, task, reinterpret_cast<Floats*>(lanes));
  else
    stream_tiles<kTileRows, kTileVectors>(layer, task, reinterpret_cast<Floats*>(lanes));
  for (int64_t row = 0; row < task.rows; ++row) finish_row(layer, task, row);
}

constexpr int kStreamedDepth = 16;
using TileRow = Floats[kTileVectors];

// A tile's sums go on through a few more columns of `a`. In step k it fetches `bytes` from ahead + k * ahead_step.
__attribute__((noinline)) void continue_tile(View<float> a, TileRow* b, TileRow* sums, const char* ahead,
                                             int64_t ahead_step, int bytes) {
  a.column_step = 1;
  multiply_tile(
      a, reinterpret_cast<float*>(b), kTileColumns, kTileVectors,
      [=](int64_t k) INLINED { prefetch(ahead + k * ahead_step, bytes); },
      [=](int i, int j, Floats sum) INLINED { sums[i][j] = sum; }, [=](int i, int j) INLINED { return sums[i][j]; });
}

// For a weight stored as [K, N]: the sums over one block of its rows, which pass by a few at a time.
void stream_inputs(const Linear& layer, LinearTask task, int64_t first, int64_t stop, float* block_sums) {
  const Array& weight = layer.weight;
  const int64_t across = weight.stride[0], down = weight.stride[1];
  const int tiles = (task.rows + kTileRows - 1) / kTileRows, bytes = kTileColumns * min<int64_t>(across, 4);
  const int share = round_up((bytes + tiles - 1) / tiles, 64);
  TileRow* const sums = reinterpret_cast<TileRow*>(block_sums);  // [tile of columns][row]
  __builtin_memset(sums, 0, round_up(task.columns, kTileColumns) * task.rows * sizeof(float));
  for (int64_t k = first; k < stop; k += kStreamedDepth)
    for (int64_t j = 0; j < task.columns; j += kTileColumns) {
      const int depth = min<int64_t>(kStreamedDepth, stop - k), columns = min<int64_t>(kTileColumns, task.columns - j);
      TileRow part[kStreamedDepth];
      if (columns < kTileColumns) __builtin_memset(part, 0, sizeof part);
      for (int i = 0; i < depth; ++i)
        load_floats(weight.dtype, &at<char>(weight, task.first_column + j, k + i), across, columns, part[i]);
      const char* const ahead = &at<char>(weight, task.first_column + j, k + depth < stop ? k + depth : k);
      for (int tile = 0; tile < tiles; ++tile) {
        const int64_t top = tile * task.rows / tiles, rows = (tile + 1) * task.rows / tiles - top;
        const View<float> x{&at<float>(layer.x, top, k), rows, depth, layer.x.stride[0] / 4, 1};
        continue_tile(x, part, sums + j / kTileColumns * task.rows + top, ahead + tile * share, down,
                      min(share, bytes - tile * share));
      }
    }
}

void add_sums(const Linear& layer, LinearTask task, int64_t first, int64_t stop, float* block_sums) {
  const TileRow* const sums = reinterpret_cast<TileRow*>(block_sums);
  const float* const bias = layer.bias.data ? &at<float>(layer.bias, task.first_column) : nullptr;
  for (int64_t row = 0; row < task.rows; ++row) {
    float* const out = &at<float>(layer.out, row, task.first_column);
    const float* const start = first ? out : bias;
    for (int64_t j = 0; j < task.columns; j += kLanes) {
      const Floats sum = sums[j / kTileColumns * task.rows + row][j % kTileColumns / kLanes];
      store_part(out + j, task.columns - j, start ? sum + load_part(start + j, task.columns - j) : sum);
    }
    if (stop == layer.x.shape[1]) finish_row(layer, task, row);
  }
}

}  // namespace
}  // namespace headscope::linear
