// How a tile sums the products of weights and quants over one run: rows that share a scale. The sum is always exact,
// but a set may have a quicker way for small weights. That way keeps the quants in another form, so `quantize` and the
// tile must take the same RunSum.
//
// A type has:
//   start     a sum that begins at this number
//   store     writes sixteen quants in the form that `add` reads
//   Weights   a quad, as `prepare` gives it to `add`
//   add       the products of the first or second half of a step
//   total     the run's sum, after a whole number of steps
#pragma once

#include "kernels/grouped_formats.h"

namespace samewise::SAMEWISE_SET {

// For any bytes, as in the int8 matmul.
struct WideRunSum {
  using Weights = WeightQuads;

  static SAMEWISE_INLINE WideRunSum start(int32_t value) { return {splat_int(value)}; }
  static SAMEWISE_INLINE void store(Quant* quants, size_t k, Vec values) { store_quants(quants + k, values); }
  static SAMEWISE_INLINE Weights prepare(Vec quad) { return to_quads(quad); }
  SAMEWISE_INLINE void add(Weights w, const Quant* quants, size_t k, int) { sum = dot4(sum, w, quants + k); }
  SAMEWISE_INLINE IntVec total() const { return sum; }

  IntVec sum;
};

template <class Format>
struct RunSumOf {
  using Type = WideRunSum;
};

#if defined(SAMEWISE_VEC_PAIR_SUMS)

// Each 16-bit sum takes half of the rows. It holds a whole run of four-bit codes, and a step of five or six bits.
template <int Bits>
struct NarrowRunSum {
  using Weights = Vec;
  static constexpr int kLargestProduct = 128 * ((1 << Bits) - 1);  // A value that is not finite is stored as -128.
  static constexpr bool kHoldsRun = kUnitRows / 2 * kLargestProduct <= INT16_MAX;
  static_assert(kInt4Group <= kUnitRows && 2 * kShortRun <= kUnitRows, "no run is longer than a unit");
  static_assert(kStepRows / 2 * kLargestProduct <= INT16_MAX);

  static SAMEWISE_INLINE NarrowRunSum start(int32_t value) { return {zero_pairs(), splat_int(value)}; }
  static SAMEWISE_INLINE void store(Quant* quants, size_t k, Vec values) {
    store_bytes(reinterpret_cast<int8_t*>(quants) + k, values);
  }
  static SAMEWISE_INLINE Weights prepare(Vec quad) { return quad; }
  SAMEWISE_INLINE void add(Weights w, const Quant* quants, size_t k, int half) {
    pairs = dot_pairs(pairs, w, reinterpret_cast<const int8_t*>(quants) + k);
    if (half && !kHoldsRun) *this = {zero_pairs(), add_pairs(sum, pairs)};
  }
  SAMEWISE_INLINE IntVec total() const { return kHoldsRun ? add_pairs(sum, pairs) : sum; }

  PairSums pairs;
  IntVec sum;
};

template <int Bits>
struct RunSumOf<SplitCodes<Bits>> {
  using Type = NarrowRunSum<Bits>;
};

#endif

template <class Format>
using RunSum = typename RunSumOf<Format>::Type;

}  // namespace samewise::SAMEWISE_SET
