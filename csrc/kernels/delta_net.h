// One token of a gated delta net, for one head of values. Prefill and decode both run it, token by token.
//
// The head's queries, keys and values each pass through a short convolution over time. Then, with k and q normalised,
//   S = decay S,   S += k (beta (v - S^T k))^T,   out = S^T q.
// Its state is the convolution's last inputs, and then S. Each column of S is a recurrence of its own:
//
//   inputs  [taps - 1][queries | keys | values]   each part in whole strips
//   S       [strips of values][key_dim][32]
#pragma once

#include <math.h>

#include "kernels/elementwise.h"

namespace samewise::SAMEWISE_SET {

// Of the inputs from `column` of the state on. `y` gets whole strips, with zeros after `count`.
inline void convolve(const DeltaArgs& args, int part, int count, int column, float* y) {
  const int history = args.taps - 1;
  for (int i = 0; i < count || i % kStripColumns; i += kLanes) {
    Vec sum = splat(0);
    for (int tap = 0; tap <= history; ++tap) {
      const Vec x = tap < history ? load(args.from + tap * args.input_floats + column + i)
                                  : load_up_to(args.inputs[part] + i, count - i, 0);
      sum = fma(load_up_to(args.weights[part] + tap * args.weight_stride + i, count - i, 0), x, sum);
      if (tap > 0) store(args.to + (tap - 1) * args.input_floats + column + i, x);
    }
    store(y + i, activate(args.activation, sum));
  }
}

inline void to_length(float* x, int count, float length) {
  Vec squares = splat(0);
  for (int i = 0; i < count; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const Vec factor = splat(length / sqrtf(sum_lanes(squares) + 1e-6f));
  for (int i = 0; i < count; i += kLanes) store(x + i, load(x + i) * factor);
}

inline void gated_delta(const DeltaArgs& args) {
  const int key_dim = args.key_dim, key_floats = (key_dim + kStripColumns - 1) / kStripColumns * kStripColumns;
  float *const q = args.scratch, *const k = q + key_floats, *const v = k + key_floats;
  convolve(args, 0, key_dim, 0, q);
  convolve(args, 1, key_dim, key_floats, k);
  convolve(args, 2, args.value_dim, 2 * key_floats, v);
  to_length(q, key_dim, 1 / sqrtf(static_cast<float>(key_dim)));
  to_length(k, key_dim, 1);
  const Vec beta = times_sigmoid(splat(1), splat(args.strength));
  const Vec decay = exp(splat(0) - exp(splat(args.log_rate)) * softplus(splat(args.step)));

  const size_t start = (args.taps - 1) * args.input_floats;
  for (int column = 0; column < args.value_dim; column += kStripColumns) {
    const float* const from = args.from + start + size_t{1} * column * key_dim;
    float* const to = args.to + start + size_t{1} * column * key_dim;
    Vec recalled[2] = {splat(0), splat(0)}, delta[2], out[2] = {splat(0), splat(0)};
    for (int i = 0; i < key_dim; ++i) {
      SAMEWISE_UNROLL
      for (int c = 0; c < 2; ++c) {
        const int at = i * kStripColumns + c * kLanes;
        prefetch(to + at);
        recalled[c] = fma(splat(k[i]), load(from + at), recalled[c]);
      }
    }
    for (int c = 0; c < 2; ++c) delta[c] = (load(v + column + c * kLanes) - decay * recalled[c]) * beta;
    for (int i = 0; i < key_dim; ++i) {
      SAMEWISE_UNROLL
      for (int c = 0; c < 2; ++c) {
        const int at = i * kStripColumns + c * kLanes;
        prefetch(from + at, key_dim * kStripColumns * sizeof(float));
        const Vec state = fma(splat(k[i]), delta[c], decay * load(from + at));
        store(to + at, state);
        out[c] = fma(splat(q[i]), state, out[c]);
      }
    }
    for (int c = 0, at = column; c < 2 && at < args.value_dim; ++c, at += kLanes)
      store_up_to(args.out + at, args.value_dim - at, out[c]);
  }
}

}  // namespace samewise::SAMEWISE_SET
