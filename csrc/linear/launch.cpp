#include "launch.h"

#include <algorithm>
#include <vector>

#include "attention/launch.h"
#include "checks.h"

namespace headscope::linear {
namespace {

float* scratch(int64_t size) { return reinterpret_cast<float*>(attention::thread_scratch(size * sizeof(float))); }

// The output's columns in strips of about equal width, each a whole number of units but the last.
struct Strips {
  Strips(int64_t columns, int64_t unit, int64_t wanted)
      : columns(columns), unit(unit), units(ceil_div(columns, unit)), count(std::min(wanted, units)) {}

  int64_t edge(int64_t strip) const { return std::min(strip * units / count * unit, columns); }
  LinearTask task(int64_t strip, int64_t top, int64_t bottom, int64_t next_strip = 0) const {
    return {top, bottom - top, edge(strip), edge(strip + 1) - edge(strip), edge(next_strip)};
  }

  const int64_t columns, unit, units, count;
};

// Wide strips read x less often, and each band of rows packs its weights again. So rows are divided only while that
// costs little, or while threads would have no work; and all threads get the same number of tasks.
void run_packed(const Linear& layer, const Kernel& kernel, Threads threads) {
  constexpr int64_t kLongBand = 1024, kShortBand = 48;
  const int64_t M = layer.out.shape[0], N = layer.out.shape[1], count = threads.count;
  const Strips strips(N, kPanelColumns, ceil_div(ceil_div(N, kPackedColumns), count) * count);
  const int64_t bands = std::max(ceil_div(M, kLongBand), std::min(count / strips.count, ceil_div(M, kShortBand)));
  parallel_for(bands * strips.count, threads, [&](int64_t index) {
    const int64_t band = index / strips.count, strip = index % strips.count;
    const LinearTask task = strips.task(strip, band * M / bands, (band + 1) * M / bands, strip + count);
    kernel.multiply_packed(layer, task, scratch(kPackedDepth * kPackedColumns));
  });
}

void run_by_outputs(const Linear& layer, const Kernel& kernel, Threads threads) {
  const int64_t M = layer.out.shape[0], N = layer.out.shape[1], K = layer.x.shape[1], count = threads.count;
  const Strips strips(N, kPanelColumns / 4, ceil_div(ceil_div(N, kStreamedColumns), count) * count);
  parallel_for(strips.count, threads, [&](int64_t strip) {
    kernel.stream_outputs(layer, strips.task(strip, 0, M), scratch(kFewRows * (K + kPanelColumns)));
  });
}

// Threads take different rows of the weight where they can. A processor that reads half a row fetches the rest too.
void run_by_inputs(const Linear& layer, const Kernel& kernel, Threads threads) {
  const int64_t M = layer.out.shape[0], N = layer.out.shape[1], K = layer.x.shape[1];
  const int64_t depth = depth_of_blocks(K), blocks = ceil_div(K, depth);
  const Strips strips(N, kPanelColumns, std::max(ceil_div(N, kStreamedColumns), ceil_div(threads.count, blocks)));
  std::vector<std::atomic<int64_t>> added(strips.count);
  parallel_for(blocks * strips.count, threads, [&](int64_t index) {
    const int64_t strip = index / blocks, block = index % blocks, first = block * depth,
                  stop = std::min(first + depth, K);
    const Turn turn{&added[strip], block};
    const LinearTask task = strips.task(strip, 0, M);
    float* const sums = scratch(M * kStreamedColumns);
    kernel.stream_inputs(layer, task, first, stop, sums);
    turn.wait();
    kernel.add_sums(layer, task, first, stop, sums);
  });
}

const Kernel& choose_kernel(const std::string& isa, [[maybe_unused]] bool in_pairs) {
  attention::check_instruction_set(isa);
#if defined(__x86_64__)
  if (isa != "baseline") return in_pairs ? avx512_bf16_kernel : isa == "avx2" ? avx2_kernel : avx512_kernel;
#endif
  return baseline_kernel;
}

// Dense rows of bfloat16, as words of two.
Array as_pairs(Array a) {
  require(a.data && a.dims == 2 && a.dtype == Dtype::bfloat16 && a.shape[1] % 2 == 0 && a.stride[1] == 2,
          "a bfloat16 x and its weight must be bfloat16, with dense rows of even length");
  a.dtype = Dtype::float32, a.shape[1] /= 2, a.stride[1] = 4;
  a.aligned = (reinterpret_cast<uintptr_t>(a.data) | a.stride[0]) % 4 == 0;
  return a;
}

}  // namespace

void run_linear(Linear layer, const std::string& isa, Threads threads) {
  const bool in_pairs = isa == "avx512_bf16" && layer.x.dtype == Dtype::bfloat16;
  if (in_pairs) layer.x = as_pairs(layer.x), layer.weight = as_pairs(layer.weight);
  const int64_t M = layer.out.shape[0], N = layer.out.shape[1], K = layer.x.shape[1];
  require(layer.out.data && !layer.x.data == !layer.weight.data, "out is required, and x comes with its weight");
  require(!layer.x.data || K > 0, "x must have columns");
  check_output("out", layer.out, {Dtype::float32}, {M, N});
  check_input("x", layer.x, {Dtype::float32}, {M, K});
  Array weight = layer.weight;
  weight.aligned = true;  // it is read as bytes, so it need not be
  check_input("weight", weight, {Dtype::float32, Dtype::float16, Dtype::bfloat16}, {N, K});
  check_input("bias", layer.bias, {Dtype::float32}, {N});
  check_input("coefficients", layer.coefficients, {Dtype::float32}, {kAny});
  check_input("factor", layer.factor, {Dtype::float32}, {M, N});
  require(!layer.coefficients.data || layer.coefficients.shape[0] > 0, "an activation needs a coefficient");
  for (const Array* a : {&layer.x, &layer.bias, &layer.factor, &layer.out})
    require(!a->data || a->shape[a->dims - 1] < 2 || a->stride[a->dims - 1] == 4, "rows must be dense");
  if (!M || !N) return;

  constexpr int64_t kFewestLanes = 7;  // by outputs, each row of x takes a lane; fewer would leave most of them idle
  auto run = run_packed;
  if (layer.x.data && M <= kFewRows) {
    if (weight.stride[0] < weight.stride[1])
      run = run_by_inputs;
    else if (M >= kFewestLanes)
      run = run_by_outputs;
  }
  run(layer, choose_kernel(isa, in_pairs), {std::max(threads.count, 1), threads.poll});
}

}  // namespace headscope::linear
