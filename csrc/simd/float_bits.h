// Exact conversions between float32 and the narrower storage types.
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

inline float from_bfloat(uint16_t bits) { return from_bits(uint32_t{bits} << 16); }

inline uint16_t to_bfloat(float value) { return static_cast<uint16_t>(to_bits(value) >> 16); }

// Without branches, so that loops over it vectorise.
inline float from_half(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000u} << 16;
  const int32_t rest = half & 0x7fff;
  const uint32_t subnormal = to_bits(static_cast<float>(rest) * 0x1p-24f);
  const uint32_t normal = (rest << 13) + (rest >= 0x7c00 ? 224 << 23 : 112 << 23);
  return from_bits(sign | (rest < 0x400 ? subnormal : normal));
}

// Rounds to the nearest, and a tie to even.
inline uint16_t to_half(float value) {
  const uint32_t sign = to_bits(value) >> 16 & 0x8000;
  const int32_t rest = static_cast<int32_t>(to_bits(value) & 0x7fffffff);
  const uint32_t subnormal = to_bits(from_bits(rest) + 0.5f) & 0x7ff;
  const uint32_t normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  const uint32_t beyond = rest > 0x7f800000 ? 0x7e00 : 0x7c00;
  return static_cast<uint16_t>(sign | (rest < (113 << 23) ? subnormal : rest < (143 << 23) ? normal : beyond));
}

}  // namespace samewise
