// The formats of a quantized checkpoint's weights, which stay packed. Whatever the file, a weight is
//
//   fma(scale, code, offset)
//
// with a scale and an offset for each group of a column's rows. That one rounding gives the bits that the file's own
// formula gives in float32; checkpoint/quantized.py says why. A layout pairs a type of codes with a type of scales, and
// a panel (formats.h) holds all of its scales and then all of its codes.
//
// Codes come in units of 32 rows, which are read in four steps. A step gives two quads, each with a byte for each of
// four rows, as in Int8Format. A type of codes has:
//   kLines    the cache lines of a unit
//   kZero     the code of a weight of zero, where the scales have no offsets of their own
//   quad      the first or second quad of a step
//   value     one row of a quad, as floats
//
// Scales lie in planes, each with 16 values, one for each column, for each group. A type has:
//   planes    their sizes, for packing
//   get       the scale and offset of one row
#pragma once

#include "kernels/tile.h"

namespace samewise::SAMEWISE_SET {

constexpr int kUnitRows = 32, kStepRows = 8;

SAMEWISE_INLINE Vec load_line(const char* from, size_t line) {
  return load(reinterpret_cast<const float*>(from) + line * kLanes);
}

SAMEWISE_INLINE Vec splat_bytes(uint32_t byte) { return splat_bits(byte * 0x01010101); }

// Codes that stand for the numbers that they are.
struct IntegerCodes {
  static SAMEWISE_INLINE Vec value(Vec quad, int byte) {
    static constexpr uint8_t kPicks[2][16] = {
        {1, 128, 128, 128, 5, 128, 128, 128, 9, 128, 128, 128, 13, 128, 128, 128},
        {2, 128, 128, 128, 6, 128, 128, 128, 10, 128, 128, 128, 14, 128, 128, 128}};
    if (byte == 0) return ints_to_floats(bit_and(quad, splat_bits(0xff)));
    return ints_to_floats(byte == 3 ? shift_right<24>(quad) : shuffle_bytes(quad, repeat_bytes(kPicks[byte - 1])));
  }
};

// Four lines have the low four bits, with a step's two quads in each. Any higher bits follow, in a line or two.
template <int Bits>
struct SplitCodes : IntegerCodes {
  static constexpr int kLines = Bits, kZero = 1 << (Bits - 1), kHighBits = Bits - 4;

  static SAMEWISE_INLINE Vec quad(const char* unit, unsigned step, int half) {
    const Vec pair = load_line(unit, step);
    const Vec low = bit_and(half ? shift_right<4>(pair) : pair, splat_bytes(0xf));
    if constexpr (kHighBits == 0) return low;
    const unsigned bit = 2 * kHighBits * step;
    const Vec both = shift_right_by(load_line(unit, 4 + bit / 8), bit % 8);
    const Vec high = half ? shift_left<4 - kHighBits>(both) : shift_left<4>(both);
    return bit_or(low, bit_and(high, splat_bytes(((1 << kHighBits) - 1) << 4)));
  }
};

struct ByteCodes : IntegerCodes {
  static constexpr int kLines = 8, kZero = 128;

  static SAMEWISE_INLINE Vec quad(const char* unit, unsigned step, int half) {
    return load_line(unit, 2 * step + half);
  }
};

// Four bits choose one of IQ4's sixteen levels.
struct TableCodes : IntegerCodes {
  static constexpr int kLines = 4, kZero = 128;

  static SAMEWISE_INLINE Vec quad(const char* unit, unsigned step, int half) {
    static constexpr uint8_t kLevels[] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
    return shuffle_bytes(repeat_bytes(kLevels), SplitCodes<4>::quad(unit, step, half));
  }
};

// E4M3 has a sign, four bits of exponent and three of fraction. With 112 added to the exponent, a normal value reads as
// a 256th of itself. A subnormal one has then gained a leading 1, which the second term takes away.
struct Fp8Codes : ByteCodes {
  static constexpr int kZero = 0;

  static SAMEWISE_INLINE Vec value(Vec quad, int byte) {
    const Vec top = byte == 3 ? quad : shift_left<24>(shift_right_by(quad, 8 * byte));
    const Vec read = bit_or(bit_and(shift_right<4>(top), splat_bits(0x07f00000)), splat_bits(112 << 23));
    const Vec magnitude = min(read * splat(256), fma(read, splat(512), splat(-0x1p-6f)));
    return bit_or(magnitude, bit_and(top, splat_bits(0x80000000)));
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
  if (codes == Codes::bits8) return f(ByteCodes{});
  return f(Fp8Codes{});
}

template <class F>
SAMEWISE_INLINE auto with_scales(Scales scales, F f) {
  if (scales == Scales::halves) return f(HalfScales{});
  if (scales == Scales::nested) return f(NestedScales<false>{});
  if (scales == Scales::nested_with_minimums) return f(NestedScales<true>{});
  return f(FloatScales{});
}

}  // namespace samewise::SAMEWISE_SET
