// Vec on AVX-512, as one register. vec.h lists what each set defines.
#pragma once

#include <immintrin.h>

#define SAMEWISE_VEC_X86

namespace samewise::SAMEWISE_SET {

// Of the 32 registers, 24 hold sums, as 12 rows by 2 Vecs or 6 by 4. The rest are for weights and activations.
constexpr int kAccumulators = 24, kTileRows = 12;

struct Vec {
  __m512 v;
};

SAMEWISE_INLINE __m512i as_bits(Vec a) { return _mm512_castps_si512(a.v); }
SAMEWISE_INLINE Vec as_floats(__m512i a) { return {_mm512_castsi512_ps(a)}; }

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
SAMEWISE_INLINE Vec bit_and(Vec a, Vec b) { return as_floats(_mm512_and_si512(as_bits(a), as_bits(b))); }
SAMEWISE_INLINE Vec bit_or(Vec a, Vec b) { return as_floats(_mm512_or_si512(as_bits(a), as_bits(b))); }
template <int N>
SAMEWISE_INLINE Vec shift_left(Vec a) {
  return as_floats(_mm512_slli_epi32(as_bits(a), N));
}
template <int N>
SAMEWISE_INLINE Vec shift_right(Vec a) {
  return as_floats(_mm512_srli_epi32(as_bits(a), N));
}
SAMEWISE_INLINE Vec shift_right_by(Vec a, int count) {
  return as_floats(_mm512_srlv_epi32(as_bits(a), _mm512_set1_epi32(count)));
}
SAMEWISE_INLINE Vec ints_to_floats(Vec a) { return {_mm512_cvtepi32_ps(as_bits(a))}; }
SAMEWISE_INLINE __m128i load_16_bytes(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
SAMEWISE_INLINE Vec load_bytes(const int8_t* p) { return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_16_bytes(p)))}; }
SAMEWISE_INLINE Vec repeat_bytes(const uint8_t* p) { return as_floats(_mm512_broadcast_i32x4(load_16_bytes(p))); }
SAMEWISE_INLINE Vec shuffle_bytes(Vec a, Vec picks) {
  return as_floats(_mm512_shuffle_epi8(as_bits(a), as_bits(picks)));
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
using Int32s = __v16si;
#else
using Int32s = __m512i;
#endif
struct IntVec {
  Int32s v;
};

SAMEWISE_INLINE IntVec splat_int(int32_t x) { return {Int32s(_mm512_set1_epi32(x))}; }
SAMEWISE_INLINE Vec to_floats(IntVec a) { return {_mm512_cvtepi32_ps(__m512i(a.v))}; }
SAMEWISE_INLINE __m512i splat_word(const void* p) { return _mm512_set1_epi32(read_as<int32_t>(p)); }

#if defined(SAMEWISE_BUILD_avx512vnni)

constexpr int kInt8Accumulators = 24, kInt8TileRows = 12;
using Quant = int8_t;
using WeightQuads = __m512i;

SAMEWISE_INLINE void store_quants(Quant* p, Vec a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a.v)));
}
SAMEWISE_INLINE WeightQuads to_quads(Vec a) { return as_bits(a); }
SAMEWISE_INLINE IntVec dot4(IntVec sums, WeightQuads w, const Quant* x) {
  return {Int32s(_mm512_dpbusd_epi32(__m512i(sums.v), w, splat_word(x)))};
}

#else

// Without VNNI both sides widen to 16 bits, as in avx2.h. That takes registers from the sums.
constexpr int kInt8Accumulators = 20, kInt8TileRows = 10;
using Quant = int16_t;
struct WeightQuads {
  __m512i even, odd;
};

SAMEWISE_INLINE void store_quants(Quant* p, Vec a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(_mm512_permute_ps(a.v, 0xd8))));
}
SAMEWISE_INLINE WeightQuads to_quads(Vec a) {
  const __m512i bytes = as_bits(a);
  return {_mm512_and_si512(bytes, _mm512_set1_epi16(0xff)), _mm512_srli_epi16(bytes, 8)};
}
SAMEWISE_INLINE IntVec dot4(IntVec sums, WeightQuads w, const Quant* x) {
  const __m512i even = _mm512_madd_epi16(w.even, splat_word(x)), odd = _mm512_madd_epi16(w.odd, splat_word(x + 2));
  return {Int32s(_mm512_add_epi32(__m512i(sums.v), _mm512_add_epi32(even, odd)))};
}

#endif

SAMEWISE_INLINE WeightQuads load_quads(const char* p) { return to_quads(as_floats(_mm512_loadu_si512(p))); }

}  // namespace samewise::SAMEWISE_SET
