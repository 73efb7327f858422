// The attention kernel's entry points: they check the arguments, choose an instruction set and share out the work.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "parallel.h"
#include "problem.h"

namespace headscope::attention {

// Those that this processor runs, best first.
std::vector<std::string> instruction_sets();
// Throws unless it is among those.
void check_instruction_set(const std::string& isa);

using NamedArrays = std::vector<std::pair<std::string, Array>>;

void run_rows(const Logits& logits, Rows rows, const NamedArrays& statistics, Pattern pattern, const std::string& isa,
              Threads threads);
void run_backward(const Logits& logits, const Backward& backward, const std::string& isa, Threads threads);

// What the launchers share.
void check_logits(const Logits& logits);
const Kernel& choose_kernel(const std::string& isa, Dtype dtype);
char* thread_scratch(size_t bytes);

}  // namespace headscope::attention
