// Vec on NEON, as four registers. vec.h lists what each set defines.
#pragma once

#include <arm_neon.h>

#include <functional>

namespace samewise::neon {

// Of the 32 registers, 20 hold sums. That leaves four for a Vec of weights, and one for each row's activation.
constexpr int kAccumulators = 5, kTileRows = 5;

struct Vec {
  float32x4_t q[4];
};

template <class F, class... Vecs>
SAMEWISE_INLINE Vec map_registers(F f, Vecs... v) {
  return {{f(v.q[0]...), f(v.q[1]...), f(v.q[2]...), f(v.q[3]...)}};
}

SAMEWISE_INLINE uint32x4_t as_bits(float32x4_t a) { return vreinterpretq_u32_f32(a); }
SAMEWISE_INLINE float32x4_t as_floats(uint32x4_t a) { return vreinterpretq_f32_u32(a); }
SAMEWISE_INLINE float32x4_t widen(const uint16_t* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }

SAMEWISE_INLINE Vec load(const float* p) {
  return {{vld1q_f32(p), vld1q_f32(p + 4), vld1q_f32(p + 8), vld1q_f32(p + 12)}};
}
SAMEWISE_INLINE Vec load_half(const uint16_t* p) { return {{widen(p), widen(p + 4), widen(p + 8), widen(p + 12)}}; }
SAMEWISE_INLINE void store(float* p, Vec a) {
  vst1q_f32(p, a.q[0]);
  vst1q_f32(p + 4, a.q[1]);
  vst1q_f32(p + 8, a.q[2]);
  vst1q_f32(p + 12, a.q[3]);
}
SAMEWISE_INLINE void store_half(uint16_t* p, Vec a) {
  for (int i = 0; i < 4; ++i) vst1_u16(p + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.q[i])));
}
SAMEWISE_INLINE Vec splat(float x) { return {{vdupq_n_f32(x), vdupq_n_f32(x), vdupq_n_f32(x), vdupq_n_f32(x)}}; }
SAMEWISE_INLINE Vec operator+(Vec a, Vec b) { return map_registers(std::plus<>(), a, b); }
SAMEWISE_INLINE Vec operator-(Vec a, Vec b) { return map_registers(std::minus<>(), a, b); }
SAMEWISE_INLINE Vec operator*(Vec a, Vec b) { return map_registers(std::multiplies<>(), a, b); }
SAMEWISE_INLINE Vec operator/(Vec a, Vec b) { return map_registers(std::divides<>(), a, b); }
SAMEWISE_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return map_registers([](auto x, auto y, auto z) { return vfmaq_f32(z, x, y); }, a, b, c);
}
SAMEWISE_INLINE Vec if_less(Vec a, Vec b, Vec x, Vec y) {
  return map_registers([](auto p, auto q, auto r, auto s) { return vbslq_f32(vcltq_f32(p, q), r, s); }, a, b, x, y);
}
// Not vmaxq and vminq, which treat NaN and signed zero differently from x86.
SAMEWISE_INLINE Vec max(Vec a, Vec b) { return if_less(b, a, a, b); }
SAMEWISE_INLINE Vec min(Vec a, Vec b) { return if_less(a, b, a, b); }
SAMEWISE_INLINE bool any_greater(Vec a, Vec b) {
  const auto half = [&](int i) { return vorrq_u32(vcgtq_f32(a.q[i], b.q[i]), vcgtq_f32(a.q[i + 1], b.q[i + 1])); };
  return vmaxvq_u32(vorrq_u32(half(0), half(2))) != 0;
}
SAMEWISE_INLINE Vec bit_and(Vec a, Vec b) {
  return map_registers([](auto x, auto y) { return as_floats(vandq_u32(as_bits(x), as_bits(y))); }, a, b);
}
SAMEWISE_INLINE Vec bit_or(Vec a, Vec b) {
  return map_registers([](auto x, auto y) { return as_floats(vorrq_u32(as_bits(x), as_bits(y))); }, a, b);
}
template <int N>
SAMEWISE_INLINE Vec shift_left(Vec a) {
  return map_registers([](auto x) { return as_floats(vshlq_n_u32(as_bits(x), N)); }, a);
}
template <int N>
SAMEWISE_INLINE Vec shift_right(Vec a) {
  return map_registers([](auto x) { return as_floats(vshrq_n_u32(as_bits(x), N)); }, a);
}
SAMEWISE_INLINE Vec shift_right_by(Vec a, int count) {
  return map_registers([=](auto x) { return as_floats(vshlq_u32(as_bits(x), vdupq_n_s32(-count))); }, a);
}
SAMEWISE_INLINE Vec ints_to_floats(Vec a) {
  return map_registers([](auto x) { return vcvtq_f32_s32(vreinterpretq_s32_f32(x)); }, a);
}
SAMEWISE_INLINE Vec load_bytes(const int8_t* p) {
  const int16x8_t low = vmovl_s8(vld1_s8(p)), high = vmovl_s8(vld1_s8(p + 8));
  return {{vcvtq_f32_s32(vmovl_s16(vget_low_s16(low))), vcvtq_f32_s32(vmovl_high_s16(low)),
           vcvtq_f32_s32(vmovl_s16(vget_low_s16(high))), vcvtq_f32_s32(vmovl_high_s16(high))}};
}
SAMEWISE_INLINE Vec repeat_bytes(const uint8_t* p) {
  const float32x4_t bytes = vreinterpretq_f32_u8(vld1q_u8(p));
  return {{bytes, bytes, bytes, bytes}};
}
SAMEWISE_INLINE Vec shuffle_bytes(Vec a, Vec picks) {
  return map_registers(
      [](auto x, auto y) { return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(x), vreinterpretq_u8_f32(y))); },
      a, picks);
}

template <class Combine>
SAMEWISE_INLINE float reduce(Vec x, Combine combine) {
  const auto join = [&](float32x4_t a, float32x4_t b) { return combine(Vec{{a, a, a, a}}, Vec{{b, b, b, b}}).q[0]; };
  float32x4_t y = join(join(x.q[0], x.q[2]), join(x.q[1], x.q[3]));
  y = join(y, vextq_f32(y, y, 2));
  return vgetq_lane_f32(join(y, vextq_f32(y, y, 1)), 0);
}

// Both sides widen to 16 bits. The weights then take eight registers, which leaves fewer for sums.
constexpr int kInt8Accumulators = 4, kInt8TileRows = 4;
using Quant = int16_t;
struct IntVec {
  int32x4_t q[4];
};
// The lanes' k-th weights, in two halves.
struct WeightQuads {
  int16x8_t low[4], high[4];
};

SAMEWISE_INLINE IntVec splat_int(int32_t x) {
  return {{vdupq_n_s32(x), vdupq_n_s32(x), vdupq_n_s32(x), vdupq_n_s32(x)}};
}
SAMEWISE_INLINE Vec to_floats(IntVec a) {
  return {{vcvtq_f32_s32(a.q[0]), vcvtq_f32_s32(a.q[1]), vcvtq_f32_s32(a.q[2]), vcvtq_f32_s32(a.q[3])}};
}
SAMEWISE_INLINE void store_quants(Quant* p, Vec a) {
  for (int i = 0; i < 4; ++i) vst1_s16(p + 4 * i, vmovn_s32(vcvtq_s32_f32(a.q[i])));
}
SAMEWISE_INLINE WeightQuads load_quads(const char* p) {
  const uint8x16x4_t bytes = vld4q_u8(reinterpret_cast<const uint8_t*>(p));
  WeightQuads w;
  for (int k = 0; k < 4; ++k) {
    w.low[k] = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes.val[k])));
    w.high[k] = vreinterpretq_s16_u16(vmovl_high_u8(bytes.val[k]));
  }
  return w;
}
SAMEWISE_INLINE WeightQuads to_quads(Vec a) {
  float lanes[16];
  store(lanes, a);
  return load_quads(reinterpret_cast<const char*>(lanes));
}
SAMEWISE_INLINE IntVec dot4(IntVec sums, WeightQuads w, const Quant* x) {
  for (int k = 0; k < 4; ++k) {
    sums = {{vmlal_n_s16(sums.q[0], vget_low_s16(w.low[k]), x[k]), vmlal_high_n_s16(sums.q[1], w.low[k], x[k]),
             vmlal_n_s16(sums.q[2], vget_low_s16(w.high[k]), x[k]), vmlal_high_n_s16(sums.q[3], w.high[k], x[k])}};
  }
  return sums;
}

}  // namespace samewise::neon
