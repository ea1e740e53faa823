#pragma once

#include <immintrin.h>

#if defined(SAMEWISE_BUILD_avx512vnni)
#define SAMEWISE_SET avx512vnni
#else
#define SAMEWISE_SET avx512
#endif

namespace samewise::SAMEWISE_SET {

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
SAMEWISE_INLINE void store_half(uint16_t* p, Vec a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}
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

template <class Combine>
SAMEWISE_INLINE float reduce(Vec x, Combine combine) {
  x = combine(x, Vec{_mm512_shuffle_f32x4(x.v, x.v, 0x4e)});
  x = combine(x, Vec{_mm512_shuffle_f32x4(x.v, x.v, 0xb1)});
  x = combine(x, Vec{_mm512_permute_ps(x.v, 0x4e)});
  return _mm512_cvtss_f32(combine(x, Vec{_mm512_permute_ps(x.v, 0xb1)}).v);
}

// GCC keeps sums in registers only if their type has 32-bit lanes, which __m512i does not.
#if defined(__GNUC__)
using Words = __v16si;
#else
using Words = __m512i;
#endif
struct Ints {
  Words v;
};

SAMEWISE_INLINE Ints splat_int(int32_t x) { return {Words(_mm512_set1_epi32(x))}; }
SAMEWISE_INLINE Vec to_floats(Ints a) { return {_mm512_cvtepi32_ps(__m512i(a.v))}; }
SAMEWISE_INLINE __m512i splat_word(const void* p) {
  int32_t word;
  std::memcpy(&word, p, sizeof word);
  return _mm512_set1_epi32(word);
}

#if defined(SAMEWISE_BUILD_avx512vnni)

constexpr int kIntegerAccumulators = 24, kIntegerTileRows = 12;
using Code = int8_t;
using Quads = __m512i;

SAMEWISE_INLINE void store_codes(Code* p, Vec a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a.v)));
}
SAMEWISE_INLINE Quads load_quads(const char* p) { return _mm512_loadu_si512(p); }
SAMEWISE_INLINE Ints dot(Ints sums, Quads w, const Code* x) {
  return {Words(_mm512_dpbusd_epi32(__m512i(sums.v), w, splat_word(x)))};
}

#else

// As in avx2.h.
constexpr int kIntegerAccumulators = 20, kIntegerTileRows = 10;
using Code = int16_t;
struct Quads {
  __m512i even, odd;
};

SAMEWISE_INLINE void store_codes(Code* p, Vec a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(_mm512_permute_ps(a.v, 0xd8))));
}
SAMEWISE_INLINE Quads load_quads(const char* p) {
  const __m512i bytes = _mm512_loadu_si512(p);
  return {_mm512_and_si512(bytes, _mm512_set1_epi16(0xff)), _mm512_srli_epi16(bytes, 8)};
}
SAMEWISE_INLINE Ints dot(Ints sums, Quads w, const Code* x) {
  const __m512i even = _mm512_madd_epi16(w.even, splat_word(x)), odd = _mm512_madd_epi16(w.odd, splat_word(x + 2));
  return {Words(_mm512_add_epi32(__m512i(sums.v), _mm512_add_epi32(even, odd)))};
}

#endif

}  // namespace samewise::SAMEWISE_SET
