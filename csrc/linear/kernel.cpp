// The inner loops of a linear layer, compiled once per instruction set. No standard library code is used here.
#include "few_rows.h"
#include "packed.h"

namespace headscope::linear {

const Kernel HEADSCOPE_KERNEL{multiply_packed, stream_outputs, stream_inputs, add_sums};

}  // namespace headscope::linear
