// A linear layer's entry point: it checks the arguments and shares out the work.
#pragma once

#include <string>

#include "parallel.h"
#include "problem.h"

namespace headscope::linear {

// With the instruction set "avx512_bf16", x may be bfloat16 too, beside a bfloat16 weight with dense rows. K is then
// even, and x starts at a multiple of 4 bytes.
void run_linear(Linear layer, const std::string& isa, Threads threads);

}  // namespace headscope::linear
