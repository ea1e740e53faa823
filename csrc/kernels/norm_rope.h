// LayerNorm, RMSNorm and rotary position embedding, each on one token's row of activations.
#pragma once

#include <math.h>

#include "kernels/kernels.h"
#include "simd/vec.h"

namespace samewise::SAMEWISE_SET {

// y = ((x - mean) / sqrt(variance + epsilon) * weight + bias) * scale, in whole Vecs. RMSNorm takes the mean as 0.
inline void norm(const NormArgs& args, const float* x, float* y) {
  const int width = args.width;
  float mean = 0;
  if (args.centred) {
    Vec sum = splat(0);
    for (int i = 0; i < width; i += kLanes) sum = sum + load_up_to(x + i, width - i, 0);
    mean = sum_lanes(sum) / static_cast<float>(width);
  }
  Vec squares = splat(0);
  for (int i = 0; i < width; i += kLanes) {
    const Vec deviation = load_up_to(x + i, width - i, mean) - splat(mean);
    squares = fma(deviation, deviation, squares);
  }
  const Vec inverse = splat(1 / sqrtf(sum_lanes(squares) / static_cast<float>(width) + args.epsilon));
  for (int i = 0; i < width; i += kLanes) {
    Vec value = (load(x + i) - splat(mean)) * inverse * load(args.weight + i);
    if (args.bias) value = value + load(args.bias + i);
    store(y + i, value * splat(args.scale));
  }
}

// The "rotate half" form, as in GPT-NeoX and Llama: element i of a head turns with element i + head_dim / 2.
// `cos_sin` has the token's head_dim / 2 cosines, and then its sines.
inline void rope(const float* x, const float* cos_sin, int heads, int head_dim, float* y) {
  const int half = head_dim / 2;
  for (int head = 0; head < heads; ++head, x += head_dim, y += head_dim) {
    for (int i = 0; i < half; i += kLanes) {
      const Vec a = load(x + i), b = load(x + half + i), cos = load(cos_sin + i), sin = load(cos_sin + half + i);
      store_up_to(y + i, half - i, a * cos - b * sin);
      store_up_to(y + half + i, half - i, b * cos + a * sin);
    }
  }
}

}  // namespace samewise::SAMEWISE_SET
