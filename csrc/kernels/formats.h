// The formats of packed weights. Each is one traits type: how a weight is packed, and how a panel is widened.
//
// A weight matrix W has k rows, one for each input, and a column for each output. It is cut into panels of 16 columns.
// A panel is contiguous and in order of k, so a matmul reads it once from start to end, a Vec of columns at a time.
// With w(row, column), a panel starts:
//
//   float32, float16   w(0,0) w(0,1) ... w(0,15) | w(1,0) w(1,1) ... w(1,15) | ...
//   bfloat16           w(0,0) w(1,0)  w(0,1) w(1,1) ... w(0,15) w(1,15) | w(2,0) w(3,0) ...
//   int8               w(0,0) w(1,0) w(2,0) w(3,0)  w(0,1) w(1,1) w(2,1) w(3,1) ... w(3,15) | w(4,0) ...
//
// A format has:
//   Element        what holds one weight
//   kInterleave    how many consecutive rows of a column lie side by side
//   kRowMultiple   what k is padded to
//   kQuantized     whether it has scales, and takes quantized activations (matmul_int8.h)
//   pack, unpack   one weight from and to float32, for weights/matrix.cpp
//   widen          a panel's bytes to registers, for the matmul. Unless quantized, row 0 or 1 of a pair of rows.
#pragma once

#include "kernels/kernels.h"
#include "simd/float_bits.h"
#include "simd/vec.h"

namespace samewise::SAMEWISE_SET {

struct Float32Format {
  using Element = float;
  static constexpr int kInterleave = 1, kRowMultiple = 2;
  static constexpr bool kQuantized = false;

  static Element pack(float x) { return x; }
  static float unpack(Element x) { return x; }
  static SAMEWISE_INLINE Vec widen(const char* pair, int row) {
    return load(reinterpret_cast<const float*>(pair) + row * kLanes);
  }
};

// A bfloat16 is the high half of a float32. Two rows share each 32-bit lane, so one shift or mask widens either.
struct Bfloat16Format {
  using Element = uint16_t;
  static constexpr int kInterleave = 2, kRowMultiple = 2;
  static constexpr bool kQuantized = false;

  static Element pack(float x) { return static_cast<Element>(to_bits(x) >> 16); }
  static float unpack(Element x) { return from_bits(uint32_t{x} << 16); }
  static SAMEWISE_INLINE Vec widen(const char* pair, int row) {
    const auto* both = reinterpret_cast<const float*>(pair);
    return row == 0 ? shift_left<16>(load(both)) : bit_and(load(both), splat_bits(0xffff0000));
  }
};

struct Float16Format {
  using Element = uint16_t;
  static constexpr int kInterleave = 1, kRowMultiple = 2;
  static constexpr bool kQuantized = false;

  static Element pack(float x) { return to_half(x); }
  static float unpack(Element x) { return from_half(x); }
  static SAMEWISE_INLINE Vec widen(const char* pair, int row) {
    return load_half(reinterpret_cast<const Element*>(pair) + row * kLanes);
  }
};

// Weights from -127 to 127, once divided by their column's scale. The layout is that of VNNI's dot product, which
// takes four unsigned bytes in each lane; hence the zero point.
struct Int8Format {
  using Element = uint8_t;
  static constexpr int kInterleave = 4, kRowMultiple = kQuantBlock, kZeroPoint = 128;
  static constexpr bool kQuantized = true;

  static Element pack(float x) { return static_cast<Element>(to_bits(x + (kRounder + kZeroPoint))); }
  static float unpack(Element x) { return static_cast<float>(x - kZeroPoint); }
  static SAMEWISE_INLINE WeightQuads widen(const char* four_rows) { return load_quads(four_rows); }
};

// Calls f with a value of the storage's format.
template <class F>
SAMEWISE_INLINE auto with_format(Storage storage, F f) {
  if (storage == Storage::float32) return f(Float32Format{});
  if (storage == Storage::bfloat16) return f(Bfloat16Format{});
  if (storage == Storage::float16) return f(Float16Format{});
  return f(Int8Format{});
}

}  // namespace samewise::SAMEWISE_SET
