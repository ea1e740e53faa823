// Compiled once for each instruction set, and defines its table. For AVX2, the build makes SAMEWISE_SET the namespace
// avx2, SAMEWISE_SET_NAME the string "avx2", and SAMEWISE_SET_TABLE avx2_kernels.
#include "kernels/attention.h"
#include "kernels/delta_net.h"
#include "kernels/logits.h"
#include "kernels/matmul.h"
#include "kernels/norm_rope.h"
#include "kernels/peaks.h"

namespace samewise {

using namespace SAMEWISE_SET;

const KernelSet SAMEWISE_SET_TABLE = {SAMEWISE_SET_NAME, sizeof(QuantizedBlock), kPairsStrips,
                                      // matmul.h, matmul_int8.h, matmul_int4.h, dequantize.h
                                      matmul, matmul_panel, quantize, pack_int4, read_chunk,
                                      // low_rank.h
                                      low_rank_down,
                                      // norm_rope.h, attention.h
                                      norm, rope, round_to_half, attention, attention_weights, attention_stage,
                                      // elementwise.h, delta_net.h
                                      gate, soft_cap, gated_delta,
                                      // logits.h
                                      copy_finite, log_softmax, maximum, log_sum_exp, find_above, softmax,
                                      add_gumbel_noise, upper_bounds,
                                      // peaks.h
                                      read_memory, multiply_add_in_registers};

}  // namespace samewise
