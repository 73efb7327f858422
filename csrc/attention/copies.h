// Where each token last stood before. headscope_kernels/attention/copies.py has the twin for other devices.
#pragma once

#include "array.h"
#include "parallel.h"

namespace headscope::attention {

// All are [B, T]. `latest` gets the position of each token's latest earlier copy, or `none`; `labels` its rank among
// the sequence's distinct tokens.
void run_copies(const Array& tokens, const Array& latest, const Array& labels, int32_t none, Threads threads);

}  // namespace headscope::attention
