// Compiled once for each instruction set.
#include "kernels/attention.h"
#include "kernels/logits.h"
#include "kernels/matmul.h"
#include "kernels/norm_rope.h"
#include "kernels/peaks.h"

#define SAMEWISE_QUOTE(name) #name
#define SAMEWISE_NAME(name) SAMEWISE_QUOTE(name)

namespace samewise::SAMEWISE_SET {

extern const KernelSet kernels;
const KernelSet kernels = {SAMEWISE_NAME(SAMEWISE_SET),
                           sizeof(CodeBlock),
                           kPairsStrips,
                           multiply,
                           multiply_panel,
                           quantize,
                           normalize,
                           rope,
                           round_to_half,
                           attend,
                           copy_finite,
                           subtract,
                           maximum,
                           log_sum_exp,
                           find_above,
                           exponentiate,
                           add_gumbel_noise,
                           add_slack,
                           read_memory,
                           multiply_in_registers};

}  // namespace samewise::SAMEWISE_SET
