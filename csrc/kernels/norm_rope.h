// Kernels that take one row of activations.
#pragma once

#include <math.h>

#include "kernels/kernels.h"
#include "simd/vec.h"

namespace samewise::SAMEWISE_SET {

inline void normalize(const Norm& norm, const float* x, float* y) {
  const int width = norm.width;
  float mean = 0;
  if (norm.centred) {
    Vec sum = splat(0);
    for (int i = 0; i < width; i += kLanes) sum = sum + load_up_to(x + i, width - i, 0);
    mean = sum_lanes(sum) / static_cast<float>(width);
  }
  Vec squares = splat(0);
  for (int i = 0; i < width; i += kLanes) {
    const Vec deviation = load_up_to(x + i, width - i, mean) - splat(mean);
    squares = fma(deviation, deviation, squares);
  }
  const Vec inverse = splat(1 / sqrtf(sum_lanes(squares) / static_cast<float>(width) + norm.epsilon));
  for (int i = 0; i < width; i += kLanes) {
    Vec value = (load(x + i) - splat(mean)) * inverse * load(norm.weight + i);
    if (norm.bias) value = value + load(norm.bias + i);
    store(y + i, value * splat(norm.scale));
  }
}

inline void round_to_half(const float* x, int count, uint16_t* y) {
  for (int i = 0; i < count; i += kLanes) store_half(y + i, load(x + i));
}

// Element i of a head turns with element i + head_dim / 2.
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
