// Activations, gates and soft-capping. The two on rows write whole Vecs.
#pragma once

#include "kernels/kernels.h"
#include "simd/math.h"

namespace samewise::SAMEWISE_SET {

SAMEWISE_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::relu:
      return max(splat(0), x);
    case Activation::gelu:
      return gelu_erf(x);
    case Activation::gelu_tanh:
      return gelu_tanh(x);
    case Activation::silu:
      return times_sigmoid(x, x);
    case Activation::sigmoid:
      return times_sigmoid(splat(1), x);
    default:
      return x;
  }
}

// y = x * activation(gates)
inline void gate(const float* x, const float* gates, Activation activation, int count, float* y) {
  for (int i = 0; i < count; i += kLanes) store(y + i, load(x + i) * activate(activation, load(gates + i)));
}

SAMEWISE_INLINE Vec capped(Vec x, float cap) { return splat(cap) * tanh(x * splat(1 / cap)); }

// y = cap * tanh(x / cap)
inline void soft_cap(const float* x, float cap, int count, float* y) {
  for (int i = 0; i < count; i += kLanes) store(y + i, capped(load(x + i), cap));
}

}  // namespace samewise::SAMEWISE_SET
