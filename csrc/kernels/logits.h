// The selector's passes over one row of the vocabulary.
#pragma once

#include <math.h>

#include "kernels/kernels.h"
#include "simd/math.h"

namespace samewise::SAMEWISE_SET {

inline float copy_finite(const float* x, int count, float* y) {
  Vec poison = splat(0), highest = splat(-INFINITY);  // x * 0 is NaN unless x is finite.
  const auto take = [&](Vec values, Vec checked, float* to) {
    poison = bit_or(poison, checked * splat(0)), highest = max(highest, values), store(to, values);
  };
  const int whole = count / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) {
    prefetch(reinterpret_cast<uintptr_t>(x + i) + 2048);
    take(load(x + i), load(x + i), y + i);
  }
  if (const int rest = count - whole) {
    float last[kLanes] = {};
    std::memcpy(last, x + whole, rest * sizeof(float));
    take(first_lanes(load(last), rest, -INFINITY), load(last), y + whole);
  }
  return sum_lanes(poison) == 0 ? max_lanes(highest) : NAN;
}

inline void subtract(float* x, int count, float first, float second) {
  for (int i = 0; i < count; i += kLanes) store(x + i, load(x + i) - splat(first) - splat(second));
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

inline void exponentiate(const float* x, int count, float maximum, float log_sum, float* y) {
  for (int i = 0; i < count; i += kLanes) store(y + i, exp(load(x + i) - splat(maximum) - splat(log_sum)));
}

// MurmurHash3's finaliser.
SAMEWISE_INLINE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Each token's noise is -log(-log(1 - u)), for a uniform u that depends on the key and the token alone.
inline void add_gumbel_noise(const float* x, int first_token, int count, uint64_t key, float* y) {
  constexpr int kBlock = 8 * kLanes;
  const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
  for (int start = 0; start < count; start += kBlock) {
    // Both u and 1 - u come from the integer: a rare token wins only on a tiny u, which 1 - u would round away.
    float uniform[kBlock], complement[kBlock];
    for (int i = 0; i < kBlock; ++i) {
      const uint32_t bits = scramble(scramble(static_cast<uint32_t>(first_token + start + i) ^ low) + high);
      uniform[i] = (static_cast<float>(static_cast<int32_t>(bits >> 1)) + 0.5f) * 0x1p-31f;
      complement[i] = (static_cast<float>(static_cast<int32_t>(~bits >> 1)) + 0.5f) * 0x1p-31f;
    }
    for (int i = 0; i < kBlock && start + i < count; i += kLanes) {
      const Vec u = load(uniform + i);
      const Vec exponential =
          if_less(u, splat(0.25f), log_ratio(u / (splat(2) - u)), splat(0) - log(load(complement + i)));
      store(y + start + i, load(x + start + i) - log(exponential));
    }
  }
}

inline void add_slack(const Slack& slack, const float* estimates, int count, float* y) {
  const Vec by_error = splat(slack.by_error), by_norm = splat(slack.by_norm);
  for (int i = 0; i < count; i += kLanes) {
    const Vec bound = fma(by_error, load(slack.error + i), fma(by_norm, load(slack.norm + i), load(estimates + i)));
    store(y + i, slack.bias ? bound + load(slack.bias + i) : bound);
  }
}

}  // namespace samewise::SAMEWISE_SET
