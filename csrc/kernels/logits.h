// The sampler's passes over one row of logits or scores, with a value for each token of the vocabulary.
//
// `copy_finite` pads a row with minus infinity to whole Vecs. The others read and write whole Vecs, and count on that.
#pragma once

#include <math.h>

#include "kernels/kernels.h"
#include "simd/math.h"

namespace samewise::SAMEWISE_SET {

// Returns the maximum, or NaN unless all values are finite. `x` need not be padded.
inline float copy_finite(const float* x, int count, float* y) {
  // This is the first pass over logits that other threads may have written, so it prefetches. The distance was found
  // by timing: a shorter one hides less of the wait, and a longer one leaves more of the row's start uncovered.
  constexpr int kLeadBytes = 2048;
  Vec poison = splat(0), highest = splat(-INFINITY);
  const auto take = [&](Vec values, Vec checked, float* to) {
    poison = bit_or(poison, checked * splat(0));  // x * 0 is NaN unless x is finite.
    highest = max(highest, values);
    store(to, values);
  };
  const int whole = count / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) {
    prefetch(x + i, kLeadBytes);
    take(load(x + i), load(x + i), y + i);
  }
  if (const int rest = count - whole) {
    float last[kLanes] = {};
    std::memcpy(last, x + whole, rest * sizeof(float));
    take(first_lanes(load(last), rest, -INFINITY), load(last), y + whole);
  }
  return sum_lanes(poison) == 0 ? max_lanes(highest) : NAN;
}

// In place, given the row's `maximum` and `log_sum_exp`.
inline void log_softmax(float* x, int count, float maximum, float log_sum) {
  for (int i = 0; i < count; i += kLanes) store(x + i, load(x + i) - splat(maximum) - splat(log_sum));
}

inline float maximum(const float* x, int count) {
  Vec highest = splat(-INFINITY);
  for (int i = 0; i < count; i += kLanes) highest = max(highest, load(x + i));
  return max_lanes(highest);
}

// Of x - maximum. One float32 chain over a whole vocabulary would lose the many small terms, so each lane adds only 32
// before the total goes on in double. Changing the block changes the bits.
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

// The first index from `from` on whose value is above the threshold, or `count`.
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

// Given the row's `maximum` and `log_sum_exp`.
inline void softmax(const float* x, int count, float maximum, float log_sum, float* y) {
  for (int i = 0; i < count; i += kLanes) store(y + i, exp(load(x + i) - splat(maximum) - splat(log_sum)));
}

// MurmurHash3's finaliser.
SAMEWISE_INLINE uint32_t fmix32(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Each token's noise is -log(-log(1 - u)), for a uniform u that depends on the key and the token alone.
inline void add_gumbel_noise(const float* x, int first_token, int count, uint64_t key, float* y) {
  // Vec has no integer multiply, so the hash is a plain loop for the compiler to vectorise, a block at a time.
  constexpr int kBlock = 8 * kLanes;
  const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
  for (int start = 0; start < count; start += kBlock) {
    // Both u and 1 - u come from the integer: a rare token wins only on a tiny u, which 1 - u would round away.
    float uniform[kBlock], complement[kBlock];
    for (int i = 0; i < kBlock; ++i) {
      const uint32_t bits = fmix32(fmix32(static_cast<uint32_t>(first_token + start + i) ^ low) + high);
      uniform[i] = (static_cast<float>(static_cast<int32_t>(bits >> 1)) + 0.5f) * 0x1p-31f;
      complement[i] = (static_cast<float>(static_cast<int32_t>(~bits >> 1)) + 0.5f) * 0x1p-31f;
    }
    for (int i = 0; i < kBlock && start + i < count; i += kLanes) {
      const Vec u = load(uniform + i);
      // -log(1 - u) is log_ratio(u / (2 - u)), and a u below 0.25 keeps that argument within its range.
      const Vec exponential =
          if_less(u, splat(0.25f), log_ratio(u / (splat(2) - u)), splat(0) - log(load(complement + i)));
      store(y + start + i, load(x + start + i) - log(exponential));
    }
  }
}

// The formula is at ErrorBound.
inline void upper_bounds(const ErrorBound& bound, const float* estimates, int count, float* y) {
  const Vec error_factor = splat(bound.error_factor), norm_factor = splat(bound.norm_factor);
  for (int i = 0; i < count; i += kLanes) {
    const Vec partial = fma(norm_factor, load(bound.norm + i), load(estimates + i));
    const Vec upper = fma(error_factor, load(bound.error + i), partial);
    store(y + i, bound.bias ? upper + load(bound.bias + i) : upper);
  }
}

}  // namespace samewise::SAMEWISE_SET
