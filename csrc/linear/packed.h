// One task of a linear layer: the weight is packed a block at a time, and x is read where it lies.
// Every entry is summed in an order that depends only on K, so a row's result never depends on the other rows.
#pragma once

#include "convert.h"
#include "linalg/multiply.h"
#include "problem.h"

namespace headscope::linear {
namespace {

using linalg::kTileRows, linalg::kTileVectors, linalg::multiply_tile, linalg::vector_count, linalg::View;

constexpr int kTileColumns = kTileVectors * kLanes;
static_assert(kPanelColumns % kTileColumns == 0);

using Panel = Floats[kPackedDepth][kTileVectors];  // [k][column]

// Columns past the task's last are zero.
inline void pack(const Array& weight, LinearTask task, int64_t first, int depth, Panel* panels) {
  const int columns = task.columns;
  const int64_t across = weight.stride[0], down = weight.stride[1];
  const char* const corner = &at<char>(weight, task.first_column, first);
  if (across < down) {  // stored as [K, N], like GPT-2's
    constexpr int kAhead = 16;
    for (int k = 0; k < depth; ++k) {
      if (across <= 4 && first + k + kAhead < weight.shape[1])
        prefetch(corner + (k + kAhead) * down, columns * across + 63);  // it may start inside a line
      for (int j = 0; j < columns; j += kTileColumns)
        load_floats(weight.dtype, corner + k * down + j * across, across, min(kTileColumns, columns - j),
                    panels[j / kTileColumns][k]);
    }
    return;
  }
  for (int j = 0; j < columns; j += kLanes)
    for (int k = 0; k < depth; k += kLanes) {
      Floats square[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        const char* const from = corner + min(j + i, columns - 1) * across + k * down;
        if (j + i + kLanes < columns) __builtin_prefetch(from + kLanes * across, 0, 2);
        load_floats(weight.dtype, from, down, min(kLanes, depth - k), &square[i]);
      }
      transpose(square, 1, &panels[j / kTileColumns][k][j % kTileColumns / kLanes], kTileVectors);
    }
}

// Applies the activation and the factor to the task's part of one row.
inline void finish_row(const Linear& layer, LinearTask task, int64_t row) {
  float* const out = &at<float>(layer.out, row, task.first_column);
  const int64_t count = task.columns;
  if (const Array coefficients = layer.coefficients; coefficients.data)
    for (int64_t j = 0; j < count; j += kLanes) {
      const Floats z = load_part(out + j, count - j), square = z * z;
      Floats slope = splat(at<float>(coefficients, coefficients.shape[0] - 1));
      for (int64_t n = coefficients.shape[0] - 2; n >= 0; --n) slope = slope * square + at<float>(coefficients, n);
      const Floats logit = z * slope, odds = exp2(bounded(abs(logit) * float(-kLog2e)));
      store_part(out + j, count - j, (logit > 0 ? z : z * odds) / (1.0f + odds));
    }
  if (!layer.factor.data) return;
  const float* const factor = &at<float>(layer.factor, row, task.first_column);
  for (int64_t j = 0; j < count; ++j) out[j] *= factor[j];
}

// Memory that will be read soon: `runs` of kRunLines cache lines, `step` bytes apart.
struct Upcoming {
  static constexpr int kRunLines = 16;
  const char* data;
  int64_t step, runs;
};

// The block of the weight that starts at this column and depth.
inline Upcoming block_at(const Array& weight, int64_t column, int64_t k) {
  if (column >= weight.shape[0]) return {};
  const bool by_depth = weight.stride[0] < weight.stride[1];
  const int64_t runs = by_depth ? weight.shape[1] - k : weight.shape[0] - column;
  return {&at<char>(weight, column, k), weight.stride[by_depth], min<int64_t>(runs, kPackedDepth)};
}

struct Sum {
  const float* start;  // c itself, one row for all (with step 0), or null
  float* c;
  int64_t start_step, c_step;
  int columns;
};

// c = start + a b for one tile. Meanwhile it fetches a line of `ahead` in each step, if any is left.
// Kept apart from its caller, whose variables would take the registers that the rows of `a` need.
__attribute__((noinline)) void add_tile(View<float> a, Panel& b, const Sum& to, const Upcoming& ahead) {
  a.column_step = 1;
  const auto product = [&](int count, auto step, auto finish) INLINED {
    multiply_tile(a, reinterpret_cast<float*>(b), kTileColumns, count, step, finish);
  };
  const auto nothing = [](int64_t) {};
  if (to.columns < kTileColumns) {
    Floats sums[kTileRows][kTileVectors];
    product(vector_count<float>(to.columns), nothing, [&](int i, int j, Floats sum) INLINED { sums[i][j] = sum; });
    for (int i = 0; i < a.rows; ++i)
      for (int j = 0; j < to.columns; ++j)
        to.c[i * to.c_step + j] =
            reinterpret_cast<float*>(sums[i])[j] + (to.start ? to.start[i * to.start_step + j] : 0);
    return;
  }
  const auto store = [to](int i, int j, Floats sum) INLINED {
    if (to.start) sum += load_part(to.start + i * to.start_step + j * kLanes, kLanes);
    store_part(to.c + i * to.c_step + j * kLanes, kLanes, sum);
  };
  const auto fetch = [ahead](uint64_t k) INLINED {
    __builtin_prefetch(ahead.data + k / Upcoming::kRunLines * ahead.step + k % Upcoming::kRunLines * 64, 0, 2);
  };
  ahead.runs > 0 ? product(kTileVectors, fetch, store) : product(kTileVectors, nothing, store);
}

// Adds what columns k to k + depth of x contribute, and fetches `next` during the last tiles.
inline void add_block(const Linear& layer, LinearTask task, int64_t k, int depth, Panel* panels, Upcoming next) {
  const int64_t end = task.first_row + task.rows, x_step = layer.x.stride[0] / 4, out_step = layer.out.stride[0] / 4;
  const int across = round_up(task.columns, kTileColumns) / kTileColumns,
            runs_per_tile = max(depth / Upcoming::kRunLines, 1);
  int64_t tiles_left = (task.rows + kTileRows - 1) / kTileRows * across;
  for (int64_t i = task.first_row; i < end; i += kTileRows) {
    const View<float> rows{&at<float>(layer.x, i, k), min<int64_t>(kTileRows, end - i), depth, x_step, 1};
    for (int panel = 0; panel < across; ++panel) {
      const int64_t column = task.first_column + panel * kTileColumns;
      const int columns = min<int64_t>(kTileColumns, task.first_column + task.columns - column);
      float* const out = &at<float>(layer.out, i, column);
      const float* const bias = layer.bias.data ? &at<float>(layer.bias, column) : nullptr;
      for (int r = 0; r < rows.rows; ++r) prefetch(out + r * out_step, columns * 4);
      Upcoming ahead{};
      if (--tiles_left * runs_per_tile < next.runs) {
        ahead = next;
        next.data += runs_per_tile * next.step, next.runs -= runs_per_tile;
      } else if (panel == 0 && i + kTileRows < end) {
        ahead = {&at<char>(layer.x, i + kTileRows, k), layer.x.stride[0], kTileRows};
      }
      add_tile(rows, panels[panel], {k ? out : bias, out, k ? out_step : 0, out_step, columns}, ahead);
    }
    if (k + depth == layer.x.shape[1])
      for (int r = 0; r < rows.rows; ++r) finish_row(layer, task, i + r);
  }
}

void multiply_packed(const Linear& layer, LinearTask task, float* packed) {
  if (!layer.x.data) {
    for (int64_t i = 0; i < task.rows; ++i) finish_row(layer, task, task.first_row + i);
    return;
  }
  Panel* const panels = reinterpret_cast<Panel*>(packed);
  const int64_t K = layer.x.shape[1];
  const int block_depth = depth_of_blocks(K);
  for (int64_t k = 0; k < K; k += block_depth) {
    const int depth = min<int64_t>(block_depth, K - k);
    pack(layer.weight, task, k, depth, panels);
    const bool last = k + depth == K;
    const Upcoming next = block_at(layer.weight, last ? task.next_column : task.first_column, last ? 0 : k + depth);
    add_block(layer, task, k, depth, panels, next);
  }
}

}  // namespace
}  // namespace headscope::linear
