// The selector's passes over one row of the vocabulary.
#pragma once

#include <math.h>

#include "kernels/kernels.h"
#include "simd/math.h"

namespace samewise::SAMEWISE_SET {

inline bool all_finite(const float* x, int count) {
  Vec poison = splat(0);  // x * 0 is NaN unless x is finite.
  for (int i = 0; i < count; i += kLanes) poison = bit_or(poison, load_up_to(x + i, count - i, 0) * splat(0));
  return sum_lanes(poison) == 0;
}

inline float maximum(const float* x, int count) {
  Vec highest = splat(-INFINITY);
  for (int i = 0; i < count; i += kLanes) highest = max(highest, load(x + i));
  return max_lanes(highest);
}

// Summed in blocks: one chain over a whole vocabulary would lose the many small terms.
inline float log_sum_exp(const float* x, int count, float maximum) {
  constexpr int kBlock = 32 * kLanes;
  double total = 0;
  for (int start = 0; start < count; start += kBlock) {
    Vec sum = splat(0);
    for (int i = start; i < count && i < start + kBlock; i += kLanes) sum = sum + exp(load(x + i) - splat(maximum));
    total += sum_lanes(sum);
  }
  return max_lanes(log(splat(static_cast<float>(total))));
}

inline int find_above(const float* x, int from, int count, float threshold) {
  while (from < count) {
    if (from % kLanes == 0 && !any_greater(load(x + from), splat(threshold))) {
      from += kLanes;
    } else if (x[from] > threshold) {
      return from;
    } else {
      ++from;
    }
  }
  return count;
}

}  // namespace samewise::SAMEWISE_SET
