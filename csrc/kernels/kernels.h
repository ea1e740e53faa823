// What one instruction set offers: single-threaded pieces of work on plain data.
//
// This header and those beside it are compiled once per set, so they hold no inline function outside the set's own
// namespace: the linker could pick, for everyone, a copy built for a processor that the user lacks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace samewise {

constexpr int kLanes = 16;
constexpr int kPageTokens = kLanes;
constexpr int kStripColumns = 2 * kLanes;  // The unit of a matrix product: two panels.
constexpr int kQueryTile = 6;              // The most queries that attention holds scores for at once.
constexpr int kBlockDepth = 4 * kLanes;    // How many activations share a scale in an integer product.
constexpr int kWeightOffset = 128;         // An 8-bit weight is stored with this added.

enum class Storage { float32, bfloat16, float16, int8 };
enum class Activation { none, relu, gelu, gelu_tanh, silu };

// A matrix of activations. Each row can be read for a whole strip past its last column.
struct Rows {
  float* data;
  size_t stride;
};

// Rows rounded to 8 bits, in blocks of the set's own format: every row's first block, then every row's second.
struct Codes {
  char* data;
  size_t rows;
};

// y = activation(x W + bias) + residual. When gated, a strip's second panel multiplies its first.
struct Product {
  Rows x, y, residual;
  const char* panels;
  size_t panel_bytes;
  Storage storage;
  int depth;
  const float* bias;
  Activation activation;
  bool gated;
  Codes codes;          // For int8, in place of x.
  const float* scales;  // For int8, one for each column.
};

// Upper bounds on a row of logits: estimate + by_error * error + by_norm * norm + bias, for each token.
struct Slack {
  const float *error, *norm, *bias;
  float by_error, by_norm;
};

struct Norm {
  const float* weight;
  const float* bias;
  int width;
  float epsilon, scale;
  bool centred;
};

// One key-value head's view of the pages: keys as [head_dim][16], then values as [16][value_stride].
struct HeadPages {
  float* data;
  size_t page_stride;
  int head_dim, value_stride;
  bool is_half;  // Whether they are float16. `data` and `page_stride` count floats even so.
};

// Consecutive query tokens against the keys of one sequence, for the query heads that share one key-value head.
struct Attention {
  Rows queries, out;  // At the first token and the first of those heads.
  int tokens, heads;
  HeadPages cache;
  const int32_t* pages;
  int first_position, keys;
  bool causal;
  int window;  // If not 0, a causal query sees only this many keys, the last being its own.
  float scale;
  // Per head, a bias for each (key - query) from -(reach + 16) to reach + 15, constant beyond +-reach. May be null.
  const float* bias;
  int reach;
  float* scratch;  // kQueryTile * (keys rounded up to a page + 2 * value_stride) floats.
};

struct KernelSet {
  const char* name;
  int code_block_bytes;
  bool pairs_strips;  // Whether a product goes faster through two strips at once.
  // One strip, or two if the set pairs them. `next` is as many weights again, to be fetched meanwhile.
  void (*multiply)(const Product&, int first_row, int rows, int strip, int strips, const char* next);
  void (*multiply_panel)(const Product&, int row, int panel, float* y);  // Not for int8, and only with the bias.
  void (*quantize)(const float* x, const float* balance, int depth, Codes, int row,
                   float* errors);  // `errors` may be null.
  void (*normalize)(const Norm&, const float* x, float* y);
  void (*rope)(const float* x, const float* cos_sin, int heads, int head_dim, float* y);
  void (*round_to_half)(const float* x, int count, uint16_t* y);  // In whole Vecs.
  void (*attend)(const Attention&);

  // On a row of scores, padded with minus infinity to whole Vecs.
  float (*copy_finite)(const float* x, int count, float* y);  // The maximum, or NaN unless all are finite. It pads y.
  void (*subtract)(float* x, int count, float first, float second);
  float (*maximum)(const float* x, int count);
  float (*log_sum_exp)(const float* x, int count, float maximum);           // Of x - maximum.
  int (*find_above)(const float* x, int from, int count, float threshold);  // `count` if there is none.
  void (*exponentiate)(const float* x, int count, float maximum, float log_sum, float* y);
  void (*add_gumbel_noise)(const float* x, int first_token, int count, uint64_t key, float* y);
  void (*add_slack)(const Slack&, const float* estimates, int count, float* y);

  // Nothing but reading, and nothing but multiply-adds: the limits that a profile compares with.
  float (*read_memory)(const float* from, size_t count);
  double (*multiply_in_registers)(bool integer, int steps, float* sink);  // Returns how many multiply-adds it made.
};

}  // namespace samewise
