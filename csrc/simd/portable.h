#pragma once

#include <cmath>

#include "simd/float_bits.h"

#define SAMEWISE_SET portable

namespace samewise::portable {

constexpr int kAccumulators = 2, kTileRows = 2;

struct Vec {
  float lane[16];
};

template <class F, class... Vecs>
inline Vec each(F f, const Vecs&... v) {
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
  return each([x] { return x; });
}
inline Vec operator+(Vec a, Vec b) {
  return each([](float x, float y) { return x + y; }, a, b);
}
inline Vec operator-(Vec a, Vec b) {
  return each([](float x, float y) { return x - y; }, a, b);
}
inline Vec operator*(Vec a, Vec b) {
  return each([](float x, float y) { return x * y; }, a, b);
}
inline Vec operator/(Vec a, Vec b) {
  return each([](float x, float y) { return x / y; }, a, b);
}
inline Vec fma(Vec a, Vec b, Vec c) {
  return each([](float x, float y, float z) { return std::fma(x, y, z); }, a, b, c);
}
inline Vec if_less(Vec a, Vec b, Vec x, Vec y) {
  return each([](float p, float q, float r, float s) { return p < q ? r : s; }, a, b, x, y);
}
inline Vec max(Vec a, Vec b) { return if_less(b, a, a, b); }
inline Vec min(Vec a, Vec b) { return if_less(a, b, a, b); }
inline bool any_greater(const Vec& a, const Vec& b) {
  bool any = false;
  for (int i = 0; i < 16; ++i) any |= a.lane[i] > b.lane[i];
  return any;
}
inline Vec bit_and(Vec a, Vec b) {
  return each([](float x, float y) { return from_bits(to_bits(x) & to_bits(y)); }, a, b);
}
inline Vec bit_or(Vec a, Vec b) {
  return each([](float x, float y) { return from_bits(to_bits(x) | to_bits(y)); }, a, b);
}
template <int N>
inline Vec shift_left(Vec a) {
  return each([](float x) { return from_bits(to_bits(x) << N); }, a);
}
template <int N>
inline Vec shift_right(Vec a) {
  return each([](float x) { return from_bits(to_bits(x) >> N); }, a);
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

constexpr int kIntegerAccumulators = 2, kIntegerTileRows = 2;
using Code = int8_t;
using Quads = const unsigned char*;
struct Ints {
  int32_t lane[16];
};

inline Ints splat_int(int32_t x) {
  Ints result;
  for (int32_t& lane : result.lane) lane = x;
  return result;
}
inline Vec to_floats(const Ints& a) {
  Vec result;
  for (int i = 0; i < 16; ++i) result.lane[i] = static_cast<float>(a.lane[i]);
  return result;
}
inline void store_codes(Code* p, const Vec& a) {
  for (int i = 0; i < 16; ++i) p[i] = static_cast<Code>(std::isnan(a.lane[i]) ? 0 : a.lane[i]);
}
inline Quads load_quads(const char* p) { return reinterpret_cast<Quads>(p); }
inline Ints dot(Ints sums, Quads w, const Code* x) {
  for (int i = 0; i < 16; ++i, w += 4) sums.lane[i] += w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3];
  return sums;
}

}  // namespace samewise::portable
