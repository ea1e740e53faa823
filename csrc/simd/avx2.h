// Vec on AVX2, as two registers. vec.h lists what each set defines.
#pragma once

#include <immintrin.h>

#define SAMEWISE_VEC_X86

namespace samewise::SAMEWISE_SET {

// Of the 16 registers, 12 hold sums. That leaves two for a Vec of weights, one for an activation, and one spare.
constexpr int kAccumulators = 6, kTileRows = 6;

struct Vec {
  __m256 lo, hi;
};

SAMEWISE_INLINE Vec load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
SAMEWISE_INLINE Vec load_half(const uint16_t* p) {
  const auto* halves = reinterpret_cast<const __m128i*>(p);
  return {_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}
SAMEWISE_INLINE void store(float* p, Vec a) {
  _mm256_storeu_ps(p, a.lo);
  _mm256_storeu_ps(p + 8, a.hi);
}
SAMEWISE_INLINE void store_half(uint16_t* p, Vec a) {
  auto* halves = reinterpret_cast<__m128i*>(p);
  _mm_storeu_si128(halves, _mm256_cvtps_ph(a.lo, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(a.hi, _MM_FROUND_TO_NEAREST_INT));
}
SAMEWISE_INLINE Vec splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
SAMEWISE_INLINE Vec operator+(Vec a, Vec b) { return {_mm256_add_ps(a.lo, b.lo), _mm256_add_ps(a.hi, b.hi)}; }
SAMEWISE_INLINE Vec operator-(Vec a, Vec b) { return {_mm256_sub_ps(a.lo, b.lo), _mm256_sub_ps(a.hi, b.hi)}; }
SAMEWISE_INLINE Vec operator*(Vec a, Vec b) { return {_mm256_mul_ps(a.lo, b.lo), _mm256_mul_ps(a.hi, b.hi)}; }
SAMEWISE_INLINE Vec operator/(Vec a, Vec b) { return {_mm256_div_ps(a.lo, b.lo), _mm256_div_ps(a.hi, b.hi)}; }
SAMEWISE_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}
SAMEWISE_INLINE Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.lo, b.lo), _mm256_max_ps(a.hi, b.hi)}; }
SAMEWISE_INLINE Vec min(Vec a, Vec b) { return {_mm256_min_ps(a.lo, b.lo), _mm256_min_ps(a.hi, b.hi)}; }
SAMEWISE_INLINE Vec if_less(Vec a, Vec b, Vec x, Vec y) {
  return {_mm256_blendv_ps(y.lo, x.lo, _mm256_cmp_ps(a.lo, b.lo, _CMP_LT_OQ)),
          _mm256_blendv_ps(y.hi, x.hi, _mm256_cmp_ps(a.hi, b.hi, _CMP_LT_OQ))};
}
SAMEWISE_INLINE bool any_greater(Vec a, Vec b) {
  return _mm256_movemask_ps(_mm256_or_ps(_mm256_cmp_ps(a.lo, b.lo, _CMP_GT_OQ), _mm256_cmp_ps(a.hi, b.hi, _CMP_GT_OQ)));
}
SAMEWISE_INLINE Vec bit_and(Vec a, Vec b) { return {_mm256_and_ps(a.lo, b.lo), _mm256_and_ps(a.hi, b.hi)}; }
SAMEWISE_INLINE Vec bit_or(Vec a, Vec b) { return {_mm256_or_ps(a.lo, b.lo), _mm256_or_ps(a.hi, b.hi)}; }
template <int N>
SAMEWISE_INLINE Vec shift_left(Vec a) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.lo), N)),
          _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.hi), N))};
}
template <int N>
SAMEWISE_INLINE Vec shift_right(Vec a) {
  return {_mm256_castsi256_ps(_mm256_srli_epi32(_mm256_castps_si256(a.lo), N)),
          _mm256_castsi256_ps(_mm256_srli_epi32(_mm256_castps_si256(a.hi), N))};
}
SAMEWISE_INLINE Vec shift_right_by(Vec a, int count) {
  return {_mm256_castsi256_ps(_mm256_srlv_epi32(_mm256_castps_si256(a.lo), _mm256_set1_epi32(count))),
          _mm256_castsi256_ps(_mm256_srlv_epi32(_mm256_castps_si256(a.hi), _mm256_set1_epi32(count)))};
}
SAMEWISE_INLINE Vec ints_to_floats(Vec a) {
  return {_mm256_cvtepi32_ps(_mm256_castps_si256(a.lo)), _mm256_cvtepi32_ps(_mm256_castps_si256(a.hi))};
}
SAMEWISE_INLINE Vec load_bytes(const int8_t* p) {
  const auto eight = [](const int8_t* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
  };
  return {eight(p), eight(p + 8)};
}
SAMEWISE_INLINE Vec repeat_bytes(const uint8_t* p) {
  const __m256 both =
      _mm256_castsi256_ps(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
  return {both, both};
}
SAMEWISE_INLINE Vec shuffle_bytes(Vec a, Vec picks) {
  const auto shuffle = [](__m256 x, __m256 y) {
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_castps_si256(x), _mm256_castps_si256(y)));
  };
  return {shuffle(a.lo, picks.lo), shuffle(a.hi, picks.hi)};
}

template <class Combine>
SAMEWISE_INLINE float reduce(Vec x, Combine combine) {
  const auto join = [&](__m256 a, __m256 b) { return combine(Vec{a, a}, Vec{b, b}).lo; };
  __m256 y = join(x.lo, x.hi);
  y = join(y, _mm256_permute2f128_ps(y, y, 1));
  y = join(y, _mm256_permute_ps(y, 0x4e));
  return _mm256_cvtss_f32(join(y, _mm256_permute_ps(y, 0xb1)));
}

// GCC keeps sums in registers only if their type has lanes of their size, which __m256i does not.
#if defined(__GNUC__)
using Int32s = __v8si;
using Int16s = __v16hi;
#else
using Int32s = __m256i;
using Int16s = __m256i;
#endif
struct IntVec {
  Int32s lo, hi;
};
struct Bytes {
  __m256i lo, hi;
};

SAMEWISE_INLINE IntVec splat_int(int32_t x) { return {Int32s(_mm256_set1_epi32(x)), Int32s(_mm256_set1_epi32(x))}; }
SAMEWISE_INLINE Vec to_floats(IntVec a) {
  return {_mm256_cvtepi32_ps(__m256i(a.lo)), _mm256_cvtepi32_ps(__m256i(a.hi))};
}
SAMEWISE_INLINE Bytes as_bytes(Vec a) { return {_mm256_castps_si256(a.lo), _mm256_castps_si256(a.hi)}; }
SAMEWISE_INLINE __m256i splat_word(const void* p) { return _mm256_set1_epi32(read_as<int32_t>(p)); }
SAMEWISE_INLINE __m256i to_shorts(__m256 lo, __m256 hi) {
  return _mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_cvtps_epi32(lo), _mm256_cvtps_epi32(hi)), 0xd8);
}

SAMEWISE_INLINE void store_bytes(int8_t* p, Vec a) {
  const __m256i shorts = to_shorts(a.lo, a.hi);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p),
                   _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1)));
}

#if defined(SAMEWISE_BUILD_avx2vnni)

constexpr int kInt8Accumulators = 6, kInt8TileRows = 6;
using Quant = int8_t;
using WeightQuads = Bytes;

SAMEWISE_INLINE void store_quants(Quant* p, Vec a) { store_bytes(p, a); }
SAMEWISE_INLINE WeightQuads to_quads(Vec a) { return as_bytes(a); }
SAMEWISE_INLINE IntVec dot4(IntVec sums, WeightQuads w, const Quant* x) {
  return {Int32s(_mm256_dpbusd_avx_epi32(__m256i(sums.lo), w.lo, splat_word(x))),
          Int32s(_mm256_dpbusd_avx_epi32(__m256i(sums.hi), w.hi, splat_word(x)))};
}

#else

// Without VNNI, the instruction that multiplies bytes saturates, so both sides widen to 16 bits. A mask and a shift
// split a lane's weights into (0, 2) and (1, 3), and the quants are stored in that order. Widened weights take four
// registers and the products need some too, which leaves eight for sums.
constexpr int kInt8Accumulators = 4, kInt8TileRows = 4;
using Quant = int16_t;
struct WeightQuads {
  Bytes even, odd;
};

SAMEWISE_INLINE void store_quants(Quant* p, Vec a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      to_shorts(_mm256_permute_ps(a.lo, 0xd8), _mm256_permute_ps(a.hi, 0xd8)));
}
SAMEWISE_INLINE WeightQuads to_quads(Vec a) {
  const Bytes bytes = as_bytes(a);
  const __m256i low = _mm256_set1_epi16(0xff);
  return {{_mm256_and_si256(bytes.lo, low), _mm256_and_si256(bytes.hi, low)},
          {_mm256_srli_epi16(bytes.lo, 8), _mm256_srli_epi16(bytes.hi, 8)}};
}
SAMEWISE_INLINE IntVec dot4(IntVec sums, WeightQuads w, const Quant* x) {
  const auto add = [](IntVec to, Bytes weights, __m256i pair) {
    Int32s lo = Int32s(_mm256_add_epi32(__m256i(to.lo), _mm256_madd_epi16(weights.lo, pair)));
    Int32s hi = Int32s(_mm256_add_epi32(__m256i(to.hi), _mm256_madd_epi16(weights.hi, pair)));
#if defined(__GNUC__)
    __asm__("" : "+x"(lo), "+x"(hi));  // Reordering the additions would take more registers than there are.
#endif
    return IntVec{lo, hi};
  };
  return add(add(sums, w.even, splat_word(x)), w.odd, splat_word(x + 2));
}

// Weights of up to six bits cannot saturate `maddubs`, which makes twice as many products as `madd`.
#define SAMEWISE_VEC_PAIR_SUMS

// Two 16-bit sums in each lane. The caller sees to it that they do not overflow.
struct PairSums {
  Int16s lo, hi;
};

SAMEWISE_INLINE PairSums zero_pairs() { return {Int16s(_mm256_setzero_si256()), Int16s(_mm256_setzero_si256())}; }
SAMEWISE_INLINE PairSums dot_pairs(PairSums sums, Vec quads, const int8_t* x) {
  const Bytes w = as_bytes(quads);
  Int16s lo = Int16s(_mm256_add_epi16(__m256i(sums.lo), _mm256_maddubs_epi16(w.lo, splat_word(x))));
  Int16s hi = Int16s(_mm256_add_epi16(__m256i(sums.hi), _mm256_maddubs_epi16(w.hi, splat_word(x))));
#if defined(__GNUC__)
  __asm__("" : "+x"(lo), "+x"(hi));  // As in dot4.
#endif
  return {lo, hi};
}
SAMEWISE_INLINE IntVec add_pairs(IntVec sums, PairSums pairs) {
  const auto add = [](Int32s to, Int16s both) {
    return Int32s(_mm256_add_epi32(__m256i(to), _mm256_madd_epi16(__m256i(both), _mm256_set1_epi16(1))));
  };
  return {add(sums.lo, pairs.lo), add(sums.hi, pairs.hi)};
}

#endif

SAMEWISE_INLINE WeightQuads load_quads(const char* p) { return to_quads(load(reinterpret_cast<const float*>(p))); }

}  // namespace samewise::SAMEWISE_SET
