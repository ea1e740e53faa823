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

// The float16 equal to `value`, if there is one; otherwise one that from_half does not turn back into it.
inline uint16_t to_half(float value) {
  const uint32_t sign = to_bits(value) >> 16 & 0x8000, rest = to_bits(value) & 0x7fffffff;
  const uint32_t subnormal = to_bits(from_bits(rest) + 0.5f) & 0x3ff, normal = (rest - (112 << 23)) >> 13 & 0x7fff;
  return static_cast<uint16_t>(sign | (rest < (113 << 23) ? subnormal : normal));
}

}  // namespace samewise
