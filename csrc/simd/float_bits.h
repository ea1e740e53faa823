// A float32's bits, and conversions to and from float16, in plain C++.
//
// The exponent biases are 127 and 15, which differ by 112. float32 has 13 more bits of fraction.
#pragma once

#include <cstdint>
#include <cstring>

namespace samewise {

inline uint32_t to_bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Without branches, so that loops over it vectorise.
inline float from_half(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000u} << 16;
  const int32_t magnitude = half & 0x7fff;
  const uint32_t subnormal = to_bits(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  return from_bits(sign | (magnitude < 0x400 ? subnormal : normal));
}

// Rounds to the nearest, and a tie to even.
inline uint16_t to_half(float value) {
  const uint32_t sign = to_bits(value) >> 16 & 0x8000;
  const int32_t magnitude = static_cast<int32_t>(to_bits(value) & 0x7fffffff);
  // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so this addition does the rounding.
  const uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) & 0x7ff;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t nan_or_infinity = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  return static_cast<uint16_t>(sign | (magnitude < (113 << 23)   ? subnormal
                                       : magnitude < (143 << 23) ? normal
                                                                 : nan_or_infinity));
}

}  // namespace samewise
