// The formats of a quantized checkpoint's weights, which stay packed. Whatever the file, a weight is
//
//   fma(scale, code, offset)
//
// with a scale and an offset for each group of a column's rows. That one rounding gives the bits that the file's own
// formula gives in float32; checkpoint/quantized.py says why. A layout pairs a type of codes with a type of scales, and
// a panel (formats.h) holds all of its scales and then all of its codes.
//
// Codes come in units of 32 rows. Unpacked, a unit is eight quads: a byte for each code, as in Int8Format. A type has:
//   kLines    the cache lines of a unit
//   kZero     the code of a weight of zero, where the scales have no offsets of their own
//   quad      one of a unit's quads
//
// Scales lie in planes, each with 16 values, one for each column, for each group. A type has:
//   planes    their sizes, for packing
//   get       the scale and offset of one row
#pragma once

#include "kernels/tile.h"

namespace samewise::SAMEWISE_SET {

constexpr int kUnitRows = 32, kUnitQuads = kUnitRows / 4;

SAMEWISE_INLINE Vec load_line(const char* from, int line) {
  return load(reinterpret_cast<const float*>(from) + line * kLanes);
}

SAMEWISE_INLINE Vec splat_bytes(uint32_t byte) { return splat_bits(byte * 0x01010101); }

// Four lines have the low four bits, with two quads in each. Any higher bits follow, in a line or two.
template <int Bits>
struct SplitCodes {
  static constexpr int kLines = Bits, kZero = 1 << (Bits - 1), kHighBits = Bits - 4;

  template <int Index>
  static SAMEWISE_INLINE Vec quad(const char* unit) {
    const Vec pair = load_line(unit, Index / 2);
    const Vec low = bit_and(Index % 2 ? shift_right<4>(pair) : pair, splat_bytes(0xf));
    if constexpr (kHighBits == 0) {
      return low;
    } else {
      constexpr int kBit = Index * kHighBits % 8;
      Vec high = load_line(unit, 4 + Index * kHighBits / 8);
      if constexpr (kBit < 4) high = shift_left<4 - kBit>(high);
      if constexpr (kBit > 4) high = shift_right<kBit - 4>(high);
      return bit_or(low, bit_and(high, splat_bytes(((1 << kHighBits) - 1) << 4)));
    }
  }
};

// Also for FP8, whose bytes become floats in another way.
struct ByteCodes {
  static constexpr int kLines = 8, kZero = 128;

  template <int Index>
  static SAMEWISE_INLINE Vec quad(const char* unit) {
    return load_line(unit, Index);
  }
};

// Four bits choose one of IQ4's sixteen levels.
struct TableCodes {
  static constexpr int kLines = 4, kZero = 128;

  template <int Index>
  static SAMEWISE_INLINE Vec quad(const char* unit) {
    static constexpr uint8_t kLevels[] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
    return shuffle_bytes(repeat_bytes(kLevels), SplitCodes<4>::quad<Index>(unit));
  }
};

struct Affine {
  Vec scale, offset;
};

// For one column.
struct Plane {
  int count, element_bytes;
};

struct Planes {
  Plane planes[4];
};

// A float16 for each group, as in Q8_0.
struct HalfScales {
  static Planes planes(const GroupLayout& layout) { return {{{layout.groups, 2}}}; }

  static SAMEWISE_INLINE Affine get(const GroupLayout& layout, const char* panel, int row, float zero) {
    const Vec scale = load_half(reinterpret_cast<const uint16_t*>(panel) + layout.row_groups[row] * kLanes);
    return {scale, scale * splat(-zero)};
  }
};

// A float16 for each 256 rows, times an int8 for each group, as in Q6_K. Q4_K's offsets are a second such product.
template <bool HasMinimums>
struct NestedScales {
  static constexpr int kOuterRows = 256;

  static Planes planes(const GroupLayout& layout) {
    const Plane outer{(layout.k + kOuterRows - 1) / kOuterRows, 2}, inner{layout.groups, 1};
    return HasMinimums ? Planes{{outer, inner, outer, inner}} : Planes{{outer, inner}};
  }

  static SAMEWISE_INLINE Affine get(const GroupLayout& layout, const char* panel, int row, float zero) {
    const size_t outer_bytes = (layout.k + kOuterRows - 1u) / kOuterRows * 2 * kLanes;
    const auto product = [&](const char* planes) {
      return load_half(reinterpret_cast<const uint16_t*>(planes) + 1u * row / kOuterRows * kLanes) *
             load_bytes(reinterpret_cast<const int8_t*>(planes + outer_bytes) + layout.row_groups[row] * kLanes);
    };
    const Vec scale = product(panel);
    if constexpr (HasMinimums) return {scale, splat(0) - product(panel + outer_bytes + layout.groups * kLanes)};
    return {scale, scale * splat(-zero)};
  }
};

// A float32 scale and offset for each group, as for GPTQ and AWQ.
struct FloatScales {
  static Planes planes(const GroupLayout& layout) { return {{{layout.groups, 4}, {layout.groups, 4}}}; }

  static SAMEWISE_INLINE Affine get(const GroupLayout& layout, const char* panel, int row, float) {
    const int group = layout.row_groups[row];
    return {load_line(panel, group), load_line(panel, layout.groups + group)};
  }
};

// Each calls f with a value of the traits type.

template <class F>
SAMEWISE_INLINE auto with_codes(Codes codes, F f) {
  if (codes == Codes::bits4) return f(SplitCodes<4>{});
  if (codes == Codes::bits5) return f(SplitCodes<5>{});
  if (codes == Codes::bits6) return f(SplitCodes<6>{});
  if (codes == Codes::table4) return f(TableCodes{});
  return f(ByteCodes{});
}

template <class F>
SAMEWISE_INLINE auto with_scales(Scales scales, F f) {
  if (scales == Scales::halves) return f(HalfScales{});
  if (scales == Scales::nested) return f(NestedScales<false>{});
  if (scales == Scales::nested_with_minimums) return f(NestedScales<true>{});
  return f(FloatScales{});
}

}  // namespace samewise::SAMEWISE_SET
