// Vec in plain C++, for any processor. vec.h lists what each set defines.
#pragma once

#include <cmath>
#include <functional>

#include "simd/float_bits.h"

namespace samewise::portable {

// Two Vecs of sums take half of x86-64's sixteen 128-bit registers, if the compiler vectorises at all.
constexpr int kAccumulators = 2, kTileRows = 2;

struct Vec {
  float lane[16];
};

template <class F, class... Vecs>
inline Vec map_lanes(F f, const Vecs&... v) {
  Vec result;
  for (int i = 0; i < 16; ++i) result.lane[i] = f(v.lane[i]...);
  return result;
}

inline Vec load(const float* p) {
  Vec result;
  std::memcpy(result.lane, p, sizeof result.lane);
  return result;
}
inline Vec load_half(const uint16_t* p) {
  Vec result;
  for (int i = 0; i < 16; ++i) result.lane[i] = from_half(p[i]);
  return result;
}
inline void store(float* p, const Vec& a) { std::memcpy(p, a.lane, sizeof a.lane); }
inline void store_half(uint16_t* p, const Vec& a) {
  for (int i = 0; i < 16; ++i) p[i] = to_half(a.lane[i]);
}
inline Vec splat(float x) {
  return map_lanes([x] { return x; });
}
inline Vec operator+(Vec a, Vec b) { return map_lanes(std::plus<>(), a, b); }
inline Vec operator-(Vec a, Vec b) { return map_lanes(std::minus<>(), a, b); }
inline Vec operator*(Vec a, Vec b) { return map_lanes(std::multiplies<>(), a, b); }
inline Vec operator/(Vec a, Vec b) { return map_lanes(std::divides<>(), a, b); }
inline Vec fma(Vec a, Vec b, Vec c) {
  return map_lanes([](float x, float y, float z) { return std::fma(x, y, z); }, a, b, c);
}
inline Vec if_less(Vec a, Vec b, Vec x, Vec y) {
  return map_lanes([](float p, float q, float r, float s) { return p < q ? r : s; }, a, b, x, y);
}
inline Vec max(Vec a, Vec b) { return if_less(b, a, a, b); }
inline Vec min(Vec a, Vec b) { return if_less(a, b, a, b); }
inline bool any_greater(const Vec& a, const Vec& b) {
  bool any = false;
  for (int i = 0; i < 16; ++i) any |= a.lane[i] > b.lane[i];
  return any;
}
inline Vec bit_and(Vec a, Vec b) {
  return map_lanes([](float x, float y) { return from_bits(to_bits(x) & to_bits(y)); }, a, b);
}
inline Vec bit_or(Vec a, Vec b) {
  return map_lanes([](float x, float y) { return from_bits(to_bits(x) | to_bits(y)); }, a, b);
}
template <int N>
inline Vec shift_left(Vec a) {
  return map_lanes([](float x) { return from_bits(to_bits(x) << N); }, a);
}
template <int N>
inline Vec shift_right(Vec a) {
  return map_lanes([](float x) { return from_bits(to_bits(x) >> N); }, a);
}
inline Vec shift_right_by(Vec a, int count) {
  return map_lanes([=](float x) { return from_bits(to_bits(x) >> count); }, a);
}
inline Vec ints_to_floats(Vec a) {
  return map_lanes([](float x) { return static_cast<float>(static_cast<int32_t>(to_bits(x))); }, a);
}
inline Vec load_bytes(const int8_t* p) {
  Vec result;
  for (int i = 0; i < 16; ++i) result.lane[i] = p[i];
  return result;
}
inline Vec repeat_bytes(const uint8_t* p) {
  Vec result;
  for (int i = 0; i < 16; i += 4) std::memcpy(result.lane + i, p, 16);
  return result;
}
inline Vec shuffle_bytes(const Vec& a, const Vec& picks) {
  const auto *from = reinterpret_cast<const uint8_t*>(a.lane), *pick = reinterpret_cast<const uint8_t*>(picks.lane);
  uint8_t bytes[sizeof a];
  for (size_t i = 0; i < sizeof a; ++i) bytes[i] = pick[i] < 16 ? from[i / 16 * 16 + pick[i]] : 0;
  return read_as<Vec>(bytes);
}

template <class Combine>
inline float reduce(Vec x, Combine combine) {
  for (int half = 8; half > 0; half /= 2) {
    Vec upper = x;
    std::memcpy(upper.lane, x.lane + half, half * sizeof(float));
    x = combine(x, upper);
  }
  return x.lane[0];
}

constexpr int kInt8Accumulators = 2, kInt8TileRows = 2;
using Quant = int8_t;
struct WeightQuads {
  unsigned char lane[16][4];
};
struct IntVec {
  int32_t lane[16];
};

inline IntVec splat_int(int32_t x) {
  IntVec result;
  for (int32_t& lane : result.lane) lane = x;
  return result;
}
inline Vec to_floats(const IntVec& a) {
  Vec result;
  for (int i = 0; i < 16; ++i) result.lane[i] = static_cast<float>(a.lane[i]);
  return result;
}
inline void store_quants(Quant* p, const Vec& a) {
  for (int i = 0; i < 16; ++i) p[i] = static_cast<Quant>(std::isnan(a.lane[i]) ? 0 : a.lane[i]);
}
inline WeightQuads load_quads(const char* p) { return read_as<WeightQuads>(p); }
inline WeightQuads to_quads(const Vec& a) { return read_as<WeightQuads>(a.lane); }
inline IntVec dot4(IntVec sums, const WeightQuads& quads, const Quant* x) {
  for (int i = 0; i < 16; ++i) {
    const unsigned char* const w = quads.lane[i];
    sums.lane[i] += w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3];
  }
  return sums;
}

}  // namespace samewise::portable
