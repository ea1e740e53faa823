// Elementary functions from + - * / and fma alone, since libm's vary between machines.
#pragma once

#include "simd/vec.h"

namespace samewise::SAMEWISE_SET {

// Coefficients from the highest power down.
template <int N>
SAMEWISE_INLINE Vec polynomial(Vec x, const float (&coefficients)[N]) {
  Vec sum = splat(coefficients[0]);
  SAMEWISE_UNROLL
  for (int i = 1; i < N; ++i) sum = fma(sum, x, splat(coefficients[i]));
  return sum;
}

// ln 2 in two parts, the first so short that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// 2^n * exp(r), with n the nearest integer to x / ln 2 and a Taylor series for the remainder r.
// Exactly 0 below -64, which keeps slow denormals out of the products that follow, and constant above 64.
SAMEWISE_INLINE Vec exp(Vec x) {
  constexpr float kLimit = 64;
  constexpr float kBiasedRounder = kRounder + 127;  // Leaves n + 127 in the low bits: the exponent field of 2^n.
  const Vec clamped = max(splat(-kLimit), min(splat(kLimit), x));
  const Vec biased = fma(clamped, splat(1.44269504f), splat(kBiasedRounder));
  const Vec n = biased - splat(kBiasedRounder);
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), clamped));
  const Vec series = polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  return if_less(x, splat(-kLimit), splat(0), series * shift_left<23>(biased));
}

// log((1 + s) / (1 - s)) for |s| below 0.18.
SAMEWISE_INLINE Vec log_ratio(Vec s) { return s * polynomial(s * s, {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f}); }

// n ln 2 + log(m), where x = 2^n * m and m is within a factor of sqrt(2) of 1. For positive, normal x.
SAMEWISE_INLINE Vec log(Vec x) {
  const Vec one = splat(1), root_two = splat(1.41421356f);
  const Vec fraction = bit_or(bit_and(x, splat_bits(0x007fffff)), one);
  const Vec exponent = bit_or(shift_right<23>(x), splat(0x1p23f)) - splat(0x1p23f + 127);
  const Vec m = if_less(fraction, root_two, fraction, fraction * splat(0.5f));
  const Vec n = if_less(fraction, root_two, exponent, exponent + one);
  return fma(n, splat(kLn2High), fma(n, splat(kLn2Low), log_ratio((m - one) / (m + one))));
}

// log(1 + exp(x))
SAMEWISE_INLINE Vec softplus(Vec x) {
  const Vec small = exp(splat(0) - abs(x));
  return max(splat(0), x) + if_less(small, splat(0.4f), log_ratio(small / (splat(2) + small)), log(splat(1) + small));
}

// A Taylor series near 0, where the quotient would lose its low bits.
SAMEWISE_INLINE Vec tanh(Vec x) {
  const Vec one = splat(1), size = abs(x), small = exp(splat(-2) * size), quotient = (one - small) / (one + small);
  const Vec series = x * polynomial(x * x, {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f});
  return if_less(size, splat(0.3f), series, if_less(x, splat(0), splat(0) - quotient, quotient));
}

// x * sigmoid(u)
SAMEWISE_INLINE Vec times_sigmoid(Vec x, Vec u) { return x / (splat(1) + exp(splat(0) - u)); }

// 0.5 * (1 + tanh(u)) is sigmoid(2u).
SAMEWISE_INLINE Vec gelu_tanh(Vec x) {
  constexpr float kScale = 1.59576912f;  // 2 * sqrt(2 / pi)
  return times_sigmoid(x, x * fma(x * x, splat(kScale * 0.044715f), splat(kScale)));
}

// erfc(z) = exp(-z^2) * t * P(t) with t = 1 / (1 + 0.4 z): a minimax fit, within 1e-8 before rounding.
SAMEWISE_INLINE Vec gelu_erf(Vec x) {
  const Vec one = splat(1), z = abs(x) * splat(0.707106781f);
  const Vec t = one / fma(z, splat(0.4f), one);
  const Vec fit = polynomial(
      t, {0.0302808394f, -0.349775343f, 1.01504222f, -0.702749428f, 0.669546831f, 0.0971232263f, 0.240531644f});
  const Vec tail = splat(0.5f) * t * fit * exp(splat(0) - z * z);
  return x * if_less(x, splat(0), tail, one - tail);
}

}  // namespace samewise::SAMEWISE_SET
