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

inline float from_half(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000u} << 16, rest = half & 0x7fffu;
  if (rest >= 0x7c00) return from_bits(sign | 0x7f800000 | rest << 13);
  if (rest < 0x400) return from_bits(sign | to_bits(static_cast<float>(rest) * 0x1p-24f));
  return from_bits(sign | ((rest << 13) + (112 << 23)));
}

// The float16 equal to `value`, if there is one; otherwise one that from_half does not turn back into it.
inline uint16_t to_half(float value) {
  const uint32_t sign = to_bits(value) >> 16 & 0x8000, rest = to_bits(value) & 0x7fffffff;
  const uint32_t subnormal = to_bits(from_bits(rest) + 0.5f) & 0x3ff, normal = (rest - (112 << 23)) >> 13 & 0x7fff;
  return static_cast<uint16_t>(sign | (rest < (113 << 23) ? subnormal : normal));
}

}  // namespace samewise
