#include "copies.h"

#include <utility>
#include <vector>

#include "checks.h"
#include "problem.h"

namespace headscope::attention {

void run_copies(const Array& tokens, const Array& latest, const Array& labels, int32_t none, Threads threads) {
  require(tokens.data && latest.data && labels.data, "tokens, latest and labels are required");
  check_input("tokens", tokens, {Dtype::int64}, {kAny, kAny});
  const int64_t B = tokens.shape[0], T = tokens.shape[1];
  require(T <= kMaxLength, "a sequence can hold at most 2^24 tokens");
  check_output("latest", latest, {Dtype::int32}, {B, T});
  check_output("labels", labels, {Dtype::int32}, {B, T});
  parallel_for(B, threads, [&](int64_t b) {
    std::vector<std::pair<int64_t, int32_t>> sorted(T);  // (token, position)
    for (int32_t i = 0; i < T; ++i) sorted[i] = {at<int64_t>(tokens, b, i), i};
    std::sort(sorted.begin(), sorted.end());
    for (int32_t n = 0, label = -1; n < T; ++n) {
      const bool repeats = n > 0 && sorted[n].first == sorted[n - 1].first;
      at<int32_t>(latest, b, sorted[n].second) = repeats ? sorted[n - 1].second : none;
      at<int32_t>(labels, b, sorted[n].second) = label += !repeats;
    }
  });
}

}  // namespace headscope::attention
