#pragma once

#include <immintrin.h>

#define SAMEWISE_SET avx512

namespace samewise::avx512 {

constexpr int kAccumulators = 24, kTileRows = 12;

struct Vec {
  __m512 v;
};

SAMEWISE_INLINE __m512i bits(Vec a) { return _mm512_castps_si512(a.v); }
SAMEWISE_INLINE Vec from_bits(__m512i a) { return {_mm512_castsi512_ps(a)}; }

SAMEWISE_INLINE Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }
SAMEWISE_INLINE Vec load_half(const uint16_t* p) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)))};
}
SAMEWISE_INLINE void store(float* p, Vec a) { _mm512_storeu_ps(p, a.v); }
SAMEWISE_INLINE Vec splat(float x) { return {_mm512_set1_ps(x)}; }
SAMEWISE_INLINE Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.v, b.v)}; }
SAMEWISE_INLINE Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.v, b.v)}; }
SAMEWISE_INLINE Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.v, b.v)}; }
SAMEWISE_INLINE Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.v, b.v)}; }
SAMEWISE_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
SAMEWISE_INLINE Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.v, b.v)}; }
SAMEWISE_INLINE Vec min(Vec a, Vec b) { return {_mm512_min_ps(a.v, b.v)}; }
SAMEWISE_INLINE Vec if_less(Vec a, Vec b, Vec x, Vec y) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), y.v, x.v)};
}
SAMEWISE_INLINE bool any_greater(Vec a, Vec b) { return _mm512_cmp_ps_mask(a.v, b.v, _CMP_GT_OQ) != 0; }
SAMEWISE_INLINE Vec bit_and(Vec a, Vec b) { return from_bits(_mm512_and_si512(bits(a), bits(b))); }
SAMEWISE_INLINE Vec bit_or(Vec a, Vec b) { return from_bits(_mm512_or_si512(bits(a), bits(b))); }
template <int N>
SAMEWISE_INLINE Vec shift_left(Vec a) {
  return from_bits(_mm512_slli_epi32(bits(a), N));
}
template <int N>
SAMEWISE_INLINE Vec shift_right(Vec a) {
  return from_bits(_mm512_srli_epi32(bits(a), N));
}

}  // namespace samewise::avx512
