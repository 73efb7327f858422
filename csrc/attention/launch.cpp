#include "launch.h"

#include <cmath>
#include <memory>
#include <utility>

#include "checks.h"

namespace headscope::attention {
namespace {

struct Build {
  const char* isa;
  const Kernel* kernel;
  const Kernel* bfloat16_kernel;
};

std::vector<Build> usable_builds() {
  std::vector<Build> builds;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // all such have F16C too
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16"))
    builds.push_back({"avx512_bf16", &avx512_kernel, &avx512_bf16_kernel});
  if (avx512) builds.push_back({"avx512", &avx512_kernel, &avx512_kernel});
  if (avx2) builds.push_back({"avx2", &avx2_kernel, &avx2_kernel});
#endif
  builds.push_back({"baseline", &baseline_kernel, &baseline_kernel});
  return builds;
}

}  // namespace

const Kernel& choose_kernel(const std::string& isa, Dtype dtype) {
  static const std::vector<Build> builds = usable_builds();
  for (const Build& build : builds)
    if (isa == build.isa) return dtype == Dtype::bfloat16 ? *build.bfloat16_kernel : *build.kernel;
  throw std::invalid_argument("this processor cannot run the instruction set '" + isa + "'");
}

// Kept between calls, since fresh pages would cost more than a short sequence does. It is not cleared, so the room for
// patterns costs nothing where few rows are chosen.
char* thread_scratch(size_t bytes) {
  struct alignas(64) CacheLine {
    char bytes[64];
  };
  thread_local std::unique_ptr<CacheLine[]> lines;
  thread_local size_t size = 0;
  if (bytes > size) lines.reset(new CacheLine[bytes / sizeof(CacheLine) + 1]), size = bytes;
  return reinterpret_cast<char*>(lines.get());
}

namespace {

const Dtypes kFloats = {Dtype::float32, Dtype::float16, Dtype::bfloat16};
const Dtypes kFloat32 = {Dtype::float32}, kInt32 = {Dtype::int32};

void check(const Logits& logits) {
  require(logits.q.data && logits.k.data && logits.key_ranges.data, "q, k and key_ranges are required");
  check_input("q", logits.q, kFloats, {kAny, kAny, kAny, kAny});
  const auto [B, H, T, D] = logits.q.shape;
  const int64_t G = logits.k.shape[1], S = logits.k.shape[2];
  check_input("k", logits.k, {logits.q.dtype}, {B, kAny, kAny, D});
  require(G > 0 && H > 0 && H % G == 0, "the query heads must be a multiple of the key heads");
  require(D > 0 && D <= kMaxHeadSize, "the head size must be 1 to 256");
  require(T <= kMaxLength && S <= kMaxLength, "a sequence can hold at most 2^24 tokens");
  require(std::isfinite(logits.scale) && logits.scale > 0, "scale must be positive");
  require(std::isfinite(logits.softcap) && logits.softcap >= 0, "softcap must be positive, or 0 for none");
  check_input("key_ranges", logits.key_ranges, kInt32, {B, T, 2});
  check_input("bias", logits.bias, kFloats, {B, H, T, S});
  check_input("sinks", logits.sinks, kFloat32, {H});
  require(!logits.blocked_rows.data == !logits.blocked_keys.data, "blocked_rows and blocked_keys come together");
  check_input("blocked_rows", logits.blocked_rows, kInt32, {B, H, T});
  check_input("blocked_keys", logits.blocked_keys, kInt32, {B, S});
}

void check(const Logits& logits, const Rows& rows) {
  const auto [B, H, T, D] = logits.q.shape;
  const int64_t S = logits.k.shape[2], Dv = rows.v.shape[3];
  require(!rows.v.data == !rows.out.data && !rows.targets.data == !rows.target_mass.data &&
              !rows.spans.data == !rows.span_mass.data && !rows.key_sets.data == !rows.set_mass.data &&
              !rows.tokens.data == !rows.match_mass.data && !rows.places.data == !rows.place_gap.data,
          "v, targets, spans, key_sets, tokens and places each need their output, and the reverse");
  check_input("v", rows.v, {logits.q.dtype}, {B, logits.k.shape[1], S, kAny});
  require(!rows.v.data || (Dv > 0 && Dv <= kMaxHeadSize), "the value size must be 1 to 256");
  check_output("out", rows.out, {Dtype::float32, Dtype::bfloat16}, {B, H, T, Dv});
  require(Dv < 2 || rows.out.stride[3] == (rows.out.dtype == Dtype::float32 ? 4 : 2), "the rows of out must be dense");
  check_input("ablated", rows.ablated, {Dtype::boolean}, {B, H, T});
  check_input("targets", rows.targets, kInt32, {kAny, B, T});
  check_output("targets_mass", rows.target_mass, kFloat32, {rows.targets.shape[0], B, H, T});
  check_input("spans", rows.spans, kInt32, {kAny, B, T, 2});
  check_output("spans_mass", rows.span_mass, kFloat32, {rows.spans.shape[0], B, H, T});
  check_input("key_sets", rows.key_sets, {Dtype::boolean}, {kAny, B, S});
  check_output("key_sets_mass", rows.set_mass, kFloat32, {rows.key_sets.shape[0], B, H, T});
  check_input("tokens", rows.tokens, kInt32, {kAny, B, S});
  require(rows.first_query >= 0 && rows.first_query <= kMaxLength - T, "the queries must stand at 0 to 2^24 - 1");
  require(!rows.tokens.data || rows.first_query + T <= S, "token matches need a key at each query's position");
  check_output("tokens_mass", rows.match_mass, kFloat32, {2 * rows.tokens.shape[0], B, H, T});
  check_input("places", rows.places, kInt32, {kAny, B, S, 2});
  require(!rows.places.data || rows.first_query + T <= S, "places need a key at each query's position");
  check_output("places_mass", rows.place_gap, kFloat32, {rows.places.shape[0], B, H, T});
  check_output("argmax", rows.argmax, kInt32, {B, H, T});
  check_output("normaliser", rows.normaliser, kFloat32, {B, H, T, 2});
}

void check(const Logits& logits, const Pattern& pattern) {
  require(!pattern.weights.data == !pattern.heads.data && !pattern.weights.data == !pattern.queries.data,
          "heads, queries and weights come together");
  require(!pattern.gradient.data == !pattern.values.data, "gradient and values come together");
  const auto [B, H, T, D] = logits.q.shape;
  const int64_t G = logits.k.shape[1], S = logits.k.shape[2], N = pattern.heads.shape[0], Q = pattern.queries.shape[1];
  const int64_t width = pattern.weights.shape[3], Dv = pattern.values.shape[3];
  check_input("heads", pattern.heads, kInt32, {kAny});
  for (int64_t n = 0; n < N; ++n) require(at<uint32_t>(pattern.heads, n) < H, "a head is out of range");
  check_input("queries", pattern.queries, kInt32, {B, kAny});
  check_input("lines", pattern.lines, kInt32, {B, Q});
  check_input("columns", pattern.columns, kInt32, {B, S});
  check_input("key_weights", pattern.key_weights, kFloat32, {B, H, S});
  check_input("query_weights", pattern.query_weights, kFloat32, {B, H, T});
  check_input("values", pattern.values, kFloats, {B, G, S, kAny});
  require(!pattern.values.data || (Dv > 0 && Dv <= kMaxHeadSize), "the value size must be 1 to 256");
  check_input("gradient", pattern.gradient, kFloats, {B, H, T, Dv});
  check_output("weights", pattern.weights, kFloat32,
               {B, N, pattern.lines.data ? kAny : Q, pattern.columns.data || pattern.keys.data ? kAny : S});
  require(Q <= kMaxLength && width <= kMaxLength, "a pattern can have at most 2^24 queries and columns");
  require(width < 2 || N * Q * pattern.weights.shape[2] == 0 || pattern.weights.stride[3] == 4,
          "the rows of weights must be dense");
  check_output("keys", pattern.keys, kInt32, {B, N, Q, width});
  require(!pattern.keys.data || (width > 0 && width <= kMaxTopKeys), "1 to 256 top keys can be kept");
  require(!pattern.keys.data || (!pattern.lines.data && !pattern.columns.data), "top keys have no lines or columns");
}

std::vector<Statistic> find_statistics(const Kernel& kernel, const Logits& logits, const NamedArrays& asked) {
  const auto [B, H, T, D] = logits.q.shape;
  std::vector<Statistic> found;
  for (const auto& [name, values] : asked) {
    found.push_back({kernel.find_formula(name.c_str()), values});
    if (found.back().formula < 0) throw std::invalid_argument("unknown argument or statistic " + name);
    check_output(name.c_str(), values, kFloat32, {B, H, T});
  }
  return found;
}

// Fills in the pattern's first_place and next_place, and returns their memory.
std::vector<int32_t> link_places(Pattern& pattern, int64_t B, int64_t T) {
  if (!pattern.weights.data) return {};
  const int64_t Q = pattern.queries.shape[1];
  std::vector<int32_t> places(B * (T + Q), -1);
  const auto part = [&](int64_t first, int64_t size) {
    return Array{reinterpret_cast<char*>(places.data() + first), Dtype::int32, true, 2, {B, size}, {4 * size, 4}};
  };
  pattern.first_place = part(0, T);
  pattern.next_place = part(B * T, Q);
  for (int64_t b = 0; b < B; ++b)
    for (int32_t place = Q - 1; place >= 0; --place)
      if (const uint32_t row = at<uint32_t>(pattern.queries, b, place); row < T)
        at<int32_t>(pattern.next_place, b, place) = std::exchange(at<int32_t>(pattern.first_place, b, row), place);
  return places;
}

// Large tasks pack the keys less often, and several per thread keep all threads busy to the end. A wide pattern's sums
// limit them too.
int64_t blocks_per_task(const Kernel& kernel, const Pattern& pattern, int64_t blocks, Threads threads) {
  constexpr int64_t kPatternBytes = 16 << 20;
  const int64_t that_fit = std::max<int64_t>(kPatternBytes / (kernel.pattern_bytes(pattern) + 1), 4);
  return std::clamp<int64_t>(std::min(blocks / (4 * std::max<int64_t>(threads.count, 1)), that_fit), 1,
                             kernel.task_blocks);
}

}  // namespace

void check_logits(const Logits& logits) { check(logits); }

void check_instruction_set(const std::string& isa) { choose_kernel(isa, Dtype::float32); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : usable_builds()) names.push_back(build.isa);
  return names;
}

void run_rows(const Logits& logits, Rows rows, const NamedArrays& statistics, Pattern pattern, const std::string& isa,
              Threads threads) {
  check(logits);
  check(logits, rows);
  check(logits, pattern);
  const Kernel& kernel = choose_kernel(isa, logits.q.dtype);
  const auto [B, H, T, D] = logits.q.shape;
  const std::vector<Statistic> found = find_statistics(kernel, logits, statistics);
  rows.statistics = found.data();
  rows.statistic_count = found.size();
  const std::vector<int32_t> places = link_places(pattern, B, T);
  const int64_t G = logits.k.shape[1], kv_heads = B * G;
  const int64_t blocks = ceil_div(T, kernel.block_queries) * (H / G);  // per kv head
  const int64_t task_blocks = blocks_per_task(kernel, pattern, kv_heads * blocks, threads);
  const int64_t tasks = ceil_div(blocks, task_blocks);
  const size_t bytes = kernel.scratch_bytes(logits, rows, pattern, task_blocks);
  // A line may take rows from several tasks of a kv head, which then add to it in turn. Going round the heads keeps
  // those tasks apart in time, so that few of them wait.
  const bool in_turn = pattern.lines.data;
  std::vector<std::atomic<int64_t>> finished(in_turn ? kv_heads : 0);
  parallel_for_runs(kv_heads * tasks, tasks == 1 && T <= kernel.pack_queries ? G : 1, threads, [&](int64_t index) {
    const int64_t head = in_turn ? index % kv_heads : index / tasks, rank = in_turn ? index / kv_heads : index % tasks;
    const Turn turn{in_turn ? &finished[head] : nullptr, rank};
    const int64_t first = (tasks - 1 - rank) * task_blocks;  // late queries see the most keys: they go first
    const RowsTask task{head / G, head % G, first, std::min(task_blocks, blocks - first)};
    char* const scratch = thread_scratch(bytes);
    kernel.rows(logits, rows, pattern, task, scratch);
    turn.wait();
    if (pattern.weights.data) kernel.store_patterns(logits, pattern, task, scratch);
  });
}

}  // namespace headscope::attention
