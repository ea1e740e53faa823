// Cosine and sine for rope's angles, in double precision from basic operations, since libm's vary between machines.
#pragma once

#include "common.h"

namespace samewise {

// A Taylor series on what is left after whole quarter turns. Accurate to float32's rounding for angles up to 2**26.
inline std::pair<double, double> cos_sin(double angle) {
  // Pi / 2 in two parts, the first so short that its product with `quarters` is exact.
  constexpr double kHalfPiHigh = 1.570796310901641845703125, kHalfPiLow = 1.589325477352819669e-8;
  constexpr double kTwoOverPi = 0.63661977236758134;
  const double quarters = std::floor(angle * kTwoOverPi + 0.5);
  const double r = angle - quarters * kHalfPiHigh - quarters * kHalfPiLow;
  double cos = 1, sin = 1;
  for (int n = 14; n > 0; n -= 2) {
    cos = 1 - cos * r * r * (1.0 / (n * (n - 1)));
    sin = 1 - sin * r * r * (1.0 / (n * (n + 1)));
  }
  sin *= r;
  const double quadrant = quarters - 4 * std::floor(quarters / 4);
  if (quadrant == 1) return {-sin, cos};
  if (quadrant == 2) return {-cos, -sin};
  if (quadrant == 3) return {sin, -cos};
  return {cos, sin};
}

}  // namespace samewise
