// A linear layer, and the routines that are compiled once per instruction set.
// Plain data with no member functions: code for several instruction sets includes this header.
#pragma once

#include <cstdint>

#include "array.h"

namespace headscope::linear {

// out = activation(x weight^T + bias) * factor, where activation(z) = z * sigmoid(z * (c0 + c1 z^2 + c2 z^4 + ...)).
// All but the weight are float32, with dense rows.
struct Linear {
  Array x;             // [M, K]; absent where `out` holds x weight^T + bias already
  Array weight;        // [N, K]: float32, float16 or bfloat16, with any strides
  Array bias;          // [N], optional
  Array coefficients;  // the activation's, optional
  Array factor;        // [M, N], optional
  Array out;           // [M, N]
};

constexpr int kPanelColumns = 64;  // a multiple of every instruction set's tile width
// This much of the weight is packed at a time. It stays in the second-level cache while the rows of x pass by.
constexpr int kPackedDepth = 256, kPackedColumns = 4 * kPanelColumns;
// With up to this many rows the weight is not packed but streamed, in strips of at most this width.
constexpr int kFewRows = 64, kStreamedColumns = 32 * kPanelColumns;

// An entry of the product is the sum, in order, of its sums over blocks of this many columns of x.
static inline int depth_of_blocks(int64_t K) {
  const int64_t blocks = (K + kPackedDepth - 1) / kPackedDepth;
  return ((K + blocks - 1) / blocks + 15) / 16 * 16;
}

struct LinearTask {
  int64_t first_row, rows, first_column, columns;  // at most kPackedColumns or kStreamedColumns
  int64_t next_column;                             // where this thread is likely to go on
};

struct Kernel {
  // `packed` has room for kPackedDepth x kPackedColumns.
  void (*multiply_packed)(const Linear&, LinearTask, float* packed);
  // The rest are for tasks that have all of a few rows. For a weight stored as [N, K], `lanes` has room for kFewRows x
  // (K + kPanelColumns).
  void (*stream_outputs)(const Linear&, LinearTask, float* lanes);
  // For one stored as [K, N], `sums` gets those of the block of x's columns from `first` to `stop`, and has room for
  // rows x kStreamedColumns. Blocks are then added to the output in order.
  void (*stream_inputs)(const Linear&, LinearTask, int64_t first, int64_t stop, float* sums);
  void (*add_sums)(const Linear&, LinearTask, int64_t first, int64_t stop, float* sums);
};

// The last takes each float32 of x and of the weight for two neighbouring bfloat16.
extern const Kernel baseline_kernel, avx2_kernel, avx512_kernel, avx512_bf16_kernel;

}  // namespace headscope::linear
