// The kernels of one instruction set, as a table of functions. Each is single-threaded work on plain data; the callers
// in weights/, graph/ and sampler/ own the memory and the threads.
//
// This header and those beside it are compiled once per set, so they hold no inline function outside the set's own
// namespace: the linker could pick, for everyone, a copy built for a processor that the user lacks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace samewise {

// Floats in a Vec: one AVX-512 register, and one cache line. It is the same on every set, and so are the sums' orders.
constexpr int kLanes = 16;
// A page's keys lie across the lanes, so that one Vec scores a whole page.
constexpr int kPageTokens = kLanes;
// A strip is two panels (formats.h), and the least that a matmul computes: a gated one needs a gate and an up panel.
constexpr int kStripColumns = 2 * kLanes;
// The queries that share each load of a key or value. Six fill a register tile on AVX2 (6 x 1 Vecs) and on AVX-512
// (6 x 4).
constexpr int kQueryTile = 6;
// The most queries that attention takes at once. They share each trip of a page from memory, but each needs scratch for
// a score per key, which should stay in the second-level cache.
constexpr int kQueryBlock = 4 * kQueryTile;
// How many activations share a scale in an int8 or int4 matmul. Smaller blocks round more finely, but each block ends
// in a conversion to float.
constexpr int kQuantBlock = 4 * kLanes;
// How many weights of a column share a scale in int4.
constexpr int kInt4Group = kQuantBlock / 2;

// The rows of a grouped matrix that are unpacked at once, and the most rows of activations that then pass through them.
constexpr int kChunkRows = 2 * kQuantBlock, kMaxGroupedRows = 96;
// Unless its groups are scattered, this many consecutive rows of a grouped matrix share a scale, or twice as many.
constexpr int kShortRun = kLanes;

// Of weights. `grouped` is for those of a quantized checkpoint, and each of the others has a type in formats.h.
enum class Storage { float32, bfloat16, float16, int8, int4, grouped };
// Each has a type in grouped_formats.h.
enum class Codes { bits4, bits5, bits6, bits8, table4, fp8 };
enum class Scales { halves, nested, nested_with_minimums, floats };
enum class Activation { none, relu, gelu, gelu_tanh, silu, sigmoid };

// A row-major matrix of activations. Each row can be read for a whole strip past its last column.
struct Rows {
  float* data;
  size_t stride;
};

// Rows rounded to 8 bits, as the set's own QuantizedBlocks. matmul_int8.h has the layout.
struct QuantizedActivations {
  char* data;
  size_t rows;
};

struct GroupLayout {
  Codes codes;
  Scales scales;
  int k, groups;
  int run;                    // The rows come in runs of this many from one group: 32, 16 or 1.
  const int32_t* row_groups;  // Padded to whole blocks.
  size_t scale_bytes;         // Of a panel.
  unsigned step_bytes;        // A panel's bytes for each eight rows, rounded up.
};

// An adapter's up matrix for one panel of outputs: a Vec for each of `rank` entries of the hidden row, from `first` on.
struct LowRankPanel {
  const float* weights;
  int first, rank;
};

// One row's adapter, or nulls. low_rank.h has the arithmetic.
struct LowRankRow {
  float* hidden;
  const LowRankPanel* panels;
};

// y = activation(x W + bias) + residual. When gated, y = activation(gate) * up + residual.
struct MatmulArgs {
  Rows x, y, residual;
  const char* panels;
  size_t panel_bytes;
  Storage storage;
  int k;
  const float* bias;
  Activation activation;
  bool gated;
  QuantizedActivations quantized_x;  // In place of x, unless null.
  const float* scales;               // For int8, one for each column.
  const GroupLayout* layout;         // For grouped weights.
  const LowRankRow* low_rank;        // For each row, what is added to x W. May be null.
};

// What turns a row of estimated logits into upper bounds; weights/screen.h has the proof. For each token t,
//   logit[t] <= estimate[t] + error_factor * error[t] + norm_factor * norm[t] + bias[t].
struct ErrorBound {
  const float *error, *norm, *bias;
  float error_factor, norm_factor;
};

struct NormArgs {
  const float* weight;
  const float* bias;  // May be null.
  int width;
  float epsilon, scale;
  bool centred;  // LayerNorm if so, and otherwise RMSNorm.
};

// One key-value head of one layer, in every page of the pool. attention.h has the layout.
struct KVHead {
  float* data;
  size_t page_stride;
  int head_dim, value_stride;
  bool is_half;  // Whether keys and values are float16. `data` and `page_stride` count floats even so.
};

// Consecutive query tokens against the keys of one sequence, for the query heads that share one key-value head.
struct AttentionArgs {
  Rows queries, out;  // At the first token and the first of those heads.
  int num_tokens, heads;
  KVHead cache;
  const int32_t* page_table;
  int table_stride;
  int first_position, num_keys;
  bool causal;
  int window;        // If not 0, a query sees only the keys that are less than this far from it.
  int block;         // If not 0, a key stands for this many tokens, and a query's position is that of its block.
  float scale, cap;  // A cap of 0 is none.
  // A relative position bias, or null. Each head has a value for each (key - query) from -(max_distance + 16) to
  // max_distance + 15, constant beyond +-max_distance.
  const float* bias;
  int max_distance;
  float* scratch;  // kQueryBlock * (num_keys rounded up to a page + kLanes + 2 * value_stride) floats.
  // Unless null, the log of each softmax's denominator. With a `block` they are read, and `out` holds the result for
  // those other keys, with which these share one softmax. Otherwise they are written.
  Rows log_totals;
};

// delta_net.h has the arithmetic. The three parts are the head's queries, keys and values.
struct DeltaArgs {
  size_t weight_stride, input_floats;  // From one tap to the next, in the weights and in the state.
  int key_dim, value_dim, taps;
  Activation activation;
  const float *inputs[3], *weights[3];
  float strength, step, log_rate;  // beta = sigmoid(strength), and decay = exp(-exp(log_rate) softplus(step)).
  const float* from;               // The state before the token, which may also be `to`.
  float *to, *out;
  float* scratch;  // input_floats of them.
};

enum class AttentionStage { prepare, score, softmax, sum_values };

// Each function is described where it is defined.
struct KernelSet {
  const char* name;
  int quantized_block_bytes;
  bool pairs_strips;  // Whether a matmul goes faster through two strips at once.

  // matmul.h, matmul_int8.h, matmul_int4.h, dequantize.h
  void (*matmul)(const MatmulArgs&, int first_row, int rows, int strip, int strips, const char* next);
  void (*matmul_panel)(const MatmulArgs&, int row, int panel, float* y);
  void (*quantize)(const float* x, const float* smoothing, int k, Codes, int run, QuantizedActivations, int row,
                   float* errors);
  void (*pack_int4)(const float* weights, int rows, char* panel);
  void (*read_chunk)(const GroupLayout&, const char* panel, int start, float* weights);

  // low_rank.h
  void (*low_rank_down)(const float* panel, int k, const float* const* x, float* const* hidden, int rows);

  // norm_rope.h, attention.h
  void (*norm)(const NormArgs&, const float* x, float* y);
  void (*rope)(const float* x, const float* cos_sin, int heads, int head_dim, float* y);
  void (*round_to_half)(const float* x, int count, uint16_t* y);
  void (*attention)(const AttentionArgs&);
  void (*attention_weights)(const AttentionArgs&);
  void (*attention_stage)(const AttentionArgs&, AttentionStage, int begin, int end, int parts);

  // elementwise.h, delta_net.h
  void (*gate)(const float* x, const float* gates, Activation, int count, float* y);
  void (*soft_cap)(const float* x, float cap, int count, float* y);
  void (*gated_delta)(const DeltaArgs&);

  // logits.h
  float (*copy_finite)(const float* x, int count, float* y);
  void (*log_softmax)(float* x, int count, float maximum, float log_sum);
  float (*maximum)(const float* x, int count);
  float (*log_sum_exp)(const float* x, int count, float maximum);
  int (*find_above)(const float* x, int from, int count, float threshold);
  void (*softmax)(const float* x, int count, float maximum, float log_sum, float* y);
  void (*add_gumbel_noise)(const float* x, int first_token, int count, uint64_t key, float* y);
  void (*upper_bounds)(const ErrorBound&, const float* estimates, int count, float* y);

  // peaks.h
  float (*read_memory)(const float* from, size_t count);
  double (*multiply_add_in_registers)(bool integer, int steps, float* sink);
};

// Only those of the target's architecture are defined. runtime/cpu_features.h says which this processor runs.
extern const KernelSet avx512vnni_kernels, avx512_kernels, avx2vnni_kernels, avx2_kernels, neon_kernels,
    portable_kernels;

}  // namespace samewise
