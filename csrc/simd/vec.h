// Vec: sixteen float lanes on every instruction set, so that one source gives the same bits on all of them.
//
// Each header defines, in the namespace of its set:
//   kAccumulators, kTileRows   how many Vecs of sums a tile may keep in registers, and the most rows it spans
//   load, load_half, store, store_half, splat, + - * /, fma
//   max(a, b), min(a, b)       `a > b ? a : b` and `a < b ? a : b`, so a NaN in b comes through
//   if_less(a, b, x, y)        `a < b ? x : y`
//   any_greater(a, b)
//   shift_left<N>, shift_right<N>, bit_and, bit_or   on the lanes' bits
//   shift_right_by(x, count)   the same, by a count that is known only when it runs
//   ints_to_floats             takes the lanes' bits for integers
//   load_bytes                 sixteen int8 as floats
//   repeat_bytes               sixteen bytes, in each quarter of a Vec
//   shuffle_bytes(x, picks)    for each pick from 0 to 15, that byte of its quarter of x; for 128, zero
//   reduce(x, combine)         lane i with lane i + 8, then i + 4, i + 2 and i + 1: the one tree of every reduction
//
// and for the int8 and int4 matmuls, whose sums are exact on every set:
//   kInt8Accumulators, kInt8TileRows
//   Quant, store_quants        how this set keeps a quantized activation, from -127 to 127
//   WeightQuads, load_quads    four unsigned bytes of weights for each lane
//   to_quads                   the same from the bits of a Vec
//   IntVec, splat_int, to_floats
//   dot4(sums, quads, quants)  adds to each lane the products of its four weights with four quants
//
// A set that is quicker with small weights also defines SAMEWISE_VEC_PAIR_SUMS, and for kernels/run_sums.h:
//   PairSums, zero_pairs       two 16-bit sums in each lane
//   dot_pairs, store_bytes     as dot4 and store_quants, for those
//   add_pairs(sums, pairs)     adds both of each lane's to an IntVec
//
// The build defines SAMEWISE_SET as the set's name, and SAMEWISE_BUILD_<set>. Code outside the kernels gets `portable`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// SAMEWISE_FLAT makes a tile one function of its own, with all its lambdas inlined and the registers to itself.
#if defined(_MSC_VER)
#define SAMEWISE_INLINE __forceinline
#define SAMEWISE_UNROLL
#define SAMEWISE_ROLLED
#define SAMEWISE_FLAT
#else
#define SAMEWISE_INLINE inline __attribute__((always_inline))
#define SAMEWISE_UNROLL _Pragma("GCC unroll 16")
#define SAMEWISE_ROLLED _Pragma("GCC unroll 1")
#define SAMEWISE_FLAT __attribute__((flatten, noinline))
#endif

namespace samewise::SAMEWISE_SET {

// The bytes at any address, as a T.
template <class T>
SAMEWISE_INLINE T read_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

}  // namespace samewise::SAMEWISE_SET

#if defined(SAMEWISE_BUILD_avx512) || defined(SAMEWISE_BUILD_avx512vnni)
#include "simd/avx512.h"
#elif defined(SAMEWISE_BUILD_avx2) || defined(SAMEWISE_BUILD_avx2vnni)
#include "simd/avx2.h"
#elif defined(SAMEWISE_BUILD_neon)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace samewise::SAMEWISE_SET {

// 1.5 * 2^23. From there on floats are 1 apart, so adding it rounds to an integer, which the low bits then hold.
constexpr float kRounder = 12582912.0f;

// Takes an integer, since a prefetch may point past the end of an allocation.
SAMEWISE_INLINE void prefetch(uintptr_t address) {
#if !defined(_MSC_VER)
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  __asm__ volatile("");  // Or GCC drops any function that only prefetches.
#elif defined(SAMEWISE_VEC_X86)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0);
#endif
}

// Only into the second-level cache, which can wait for more lines at once than the first.
SAMEWISE_INLINE void prefetch_far(uintptr_t address) {
#if !defined(_MSC_VER)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  __asm__ volatile("");
#elif defined(SAMEWISE_VEC_X86)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T1);
#endif
}

SAMEWISE_INLINE void prefetch(const void* from, size_t bytes_ahead = 0) {
  prefetch(reinterpret_cast<uintptr_t>(from) + bytes_ahead);
}

// fma(a, b, sum), in the sum's own register. Left to choose, GCC moves a full tile's sums about, and spills some.
SAMEWISE_INLINE Vec fma_in_place(Vec sum, Vec a, Vec b) {
#if defined(__GNUC__) && defined(SAMEWISE_VEC_X86)
  const auto in_place = [](auto total, auto x, auto y) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(x), "v"(y));
    return total;
  };
#if defined(SAMEWISE_BUILD_avx512) || defined(SAMEWISE_BUILD_avx512vnni)
  return {in_place(sum.v, a.v, b.v)};
#else
  return {in_place(sum.lo, a.lo, b.lo), in_place(sum.hi, a.hi, b.hi)};
#endif
#else
  return fma(a, b, sum);
#endif
}

// The compiler then keeps no second copy of what it has stored.
SAMEWISE_INLINE void compiler_barrier() {
#if defined(__GNUC__)
  __asm__ volatile("" ::: "memory");
#endif
}

// From here on, a barrier holds for this local array too.
SAMEWISE_INLINE void keep_in_memory([[maybe_unused]] const void* array) {
#if defined(__GNUC__)
  __asm__ volatile("" ::"r"(array) : "memory");
#endif
}

SAMEWISE_INLINE Vec splat_bits(uint32_t bits) { return splat(read_as<float>(&bits)); }

SAMEWISE_INLINE Vec abs(Vec x) { return bit_and(x, splat_bits(0x7fffffff)); }

SAMEWISE_INLINE Vec lane_numbers() {
  static constexpr float kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// The first `count` lanes of x, and `fill` in the others.
SAMEWISE_INLINE Vec first_lanes(Vec x, int count, float fill) {
  return if_less(lane_numbers(), splat(static_cast<float>(count)), x, splat(fill));
}

// `fill` in the first `skipped` lanes, and x in the others.
SAMEWISE_INLINE Vec last_lanes(Vec x, int skipped, float fill) {
  return if_less(lane_numbers(), splat(static_cast<float>(skipped)), splat(fill), x);
}

// Reads a whole Vec, of which `remaining` lanes may be all that count.
SAMEWISE_INLINE Vec load_up_to(const float* from, int remaining, float fill) {
  return remaining >= 16 ? load(from) : first_lanes(load(from), remaining, fill);
}

SAMEWISE_INLINE void store_up_to(float* to, int remaining, Vec x) {
  if (remaining >= 16) return store(to, x);
  float lanes[16];
  store(lanes, x);
  std::memcpy(to, lanes, remaining * sizeof(float));
}

SAMEWISE_INLINE float sum_lanes(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; });
}

SAMEWISE_INLINE float max_lanes(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return max(a, b); });
}

}  // namespace samewise::SAMEWISE_SET
