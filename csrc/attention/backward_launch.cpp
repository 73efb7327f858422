// Shares out the backward pass, so that no sum is atomic or depends on the number of threads.
// Queries and keys are cut into chunks, and a task takes one of each. The tasks of a round lie on one diagonal of that
// grid, so no two add to the same rows of dq, dk or dv, and the rounds fix the order of every sum.
#include <vector>

#include "checks.h"
#include "launch.h"

namespace headscope::attention {
namespace {

void check_gradient(const char* name, const Array& gradient, Shape shape) {
  check_output(name, gradient, {Dtype::float32}, shape);
  require(gradient.shape[3] < 2 || gradient.stride[3] == 4, "the rows of a gradient must be dense");
}

void check(const Logits& logits, const Backward& backward) {
  const auto [B, H, T, D] = logits.q.shape;
  const int64_t G = logits.k.shape[1], S = logits.k.shape[2], Dv = backward.v.shape[3];
  require(backward.v.data && backward.out.data && backward.d_out.data && backward.normaliser.data && backward.dq.data &&
              backward.dk.data && backward.dv.data,
          "v, out, d_out, normaliser, dq, dk and dv are required");
  check_input("v", backward.v, {logits.q.dtype}, {B, G, S, kAny});
  require(Dv > 0 && Dv <= kMaxHeadSize, "the value size must be 1 to 256");
  check_input("out", backward.out, {logits.q.dtype}, {B, H, T, Dv});
  check_input("d_out", backward.d_out, {logits.q.dtype}, {B, H, T, Dv});
  check_input("normaliser", backward.normaliser, {Dtype::float32}, {B, H, T, 2});
  check_input("ablated", backward.ablated, {Dtype::boolean}, {B, H, T});
  check_gradient("dq", backward.dq, {B, H, T, D});
  check_gradient("dk", backward.dk, {B, G, S, D});
  check_gradient("dv", backward.dv, {B, G, S, Dv});
  check_gradient("d_bias", backward.d_bias, {B, H, backward.d_bias.shape[2] == 1 ? 1 : T, S});
  check_output("delta", backward.delta, {Dtype::float32}, {B, H, T});
}

bool meet(Range a, Range b) { return a.first < b.stop && b.first < a.stop; }

// [sequence][chunk of queries]: the keys that some row sees.
std::vector<Range> keys_of_chunks(const Array& key_ranges, int chunk, int chunks) {
  std::vector<Range> seen(key_ranges.shape[0] * chunks, Range{kMaxLength, 0});
  for (int64_t b = 0; b < key_ranges.shape[0]; ++b)
    for (int row = 0; row < key_ranges.shape[1]; ++row) {
      const int first = at<int32_t>(key_ranges, b, row, 0), stop = at<int32_t>(key_ranges, b, row, 1);
      Range& keys = seen[b * chunks + row / chunk];
      if (first < stop) keys = {std::min(keys.first, first), std::max(keys.stop, stop)};
    }
  return seen;
}

}  // namespace

void run_backward(const Logits& logits, const Backward& backward, const std::string& isa, Threads threads) {
  check_logits(logits);
  check(logits, backward);
  const Kernel& kernel = choose_kernel(isa, logits.q.dtype);
  const int64_t B = logits.q.shape[0], G = logits.k.shape[1];
  const int T = logits.q.shape[2], S = logits.k.shape[2];
  // Long chunks load the queries less often, and short ones give a round more tasks. Only the shape decides.
  constexpr int kWantedTasks = 16, kMostPacks = 6;
  const int64_t packs = B * G * std::min(T, S) / (kWantedTasks * kernel.pack_queries);
  const int chunk = kernel.pack_queries * std::clamp<int64_t>(packs, 1, kMostPacks);
  const int down = (T + chunk - 1) / chunk, across = (S + chunk - 1) / chunk, rounds = std::max(down, across);
  const std::vector<Range> seen = keys_of_chunks(logits.key_ranges, chunk, down);
  const size_t bytes = kernel.backward_scratch_bytes(logits, backward);

  std::vector<BackwardTask> tasks;
  for (int round = 0; round < rounds; ++round) {
    tasks.clear();
    const bool is_first = round == 0;  // it has every chunk of queries and of keys, if need be with an empty partner
    for (int row = 0; row < (is_first ? rounds : down); ++row) {
      const int column = (row + rounds - round) % rounds;
      const Range queries{std::min(row * chunk, T), std::min(row * chunk + chunk, T)};
      const Range keys{std::min(column * chunk, S), std::min(column * chunk + chunk, S)};
      for (int64_t b = 0; b < B; ++b)
        if (is_first || (column < across && meet(seen[b * down + row], keys)))
          for (int64_t g = 0; g < G; ++g) tasks.push_back({b, g, queries, keys, is_first});
    }
    parallel_for_runs(tasks.size(), T <= kernel.pack_queries ? G : 1, threads,
                      [&](int64_t n) { kernel.backward(logits, backward, tasks[n], thread_scratch(bytes)); });
    if (round + 1 < rounds) threads.poll();
  }
}

}  // namespace headscope::attention
