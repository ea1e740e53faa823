// The formats of packed weights. Each is one traits type: how a weight is packed, and how a panel is widened.
//
// A weight matrix W has k rows, one for each input, and a column for each output. It is cut into panels of 16 columns.
// A panel is contiguous and in order of k, so a matmul reads it once from start to end, a Vec of columns at a time.
// With w(row, column), a panel starts:
//
//   float32, float16   w(0,0) w(0,1) ... w(0,15) | w(1,0) w(1,1) ... w(1,15) | ...
//   bfloat16           w(0,0) w(1,0)  w(0,1) w(1,1) ... w(0,15) w(1,15) | w(2,0) w(3,0) ...
//   int8               w(0,0) w(1,0) w(2,0) w(3,0)  w(0,1) w(1,1) w(2,1) w(3,1) ... w(3,15) | w(4,0) ...
//   int4               as int8, with rows 0 to 3 in the low halves of the bytes and rows 4 to 7 in the high halves.
//                      Before each block of 64 rows come the scales of its two groups, laid out as bfloat16.
//
// A format has:
//   kRowMultiple   what k is padded to
//   kQuantized     whether it has scales, and takes quantized activations (matmul_int8.h)
//   widen          a panel's bytes to registers, for the matmul. Unless quantized, row 0 or 1 of a pair of rows.
//                  int4 has none, since its lines read as the four-bit codes of grouped_formats.h.
//
// and, if each weight has bytes of its own:
//   Element        what holds one weight
//   kInterleave    how many consecutive rows of a column lie side by side
//   pack, unpack   one weight from and to float32, for weights/packing.h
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

// 4.5 bits for each weight. matmul_int4.h says what they mean, and packs them.
struct Int4Format {
  static constexpr int kRowMultiple = kQuantBlock, kZeroPoint = 8;
  static constexpr int kBlockBytes = kLanes * (2 * sizeof(uint16_t) + kQuantBlock / 2);
  static constexpr bool kQuantized = true;

  // Which of its eight rows a lane has in this nibble, from the lowest.
  static constexpr int row_of(int nibble) { return nibble / 2 + nibble % 2 * 4; }
};

// Calls f with a value of the storage's format. Not for `grouped`.
template <class F>
SAMEWISE_INLINE auto with_format(Storage storage, F f) {
  if (storage == Storage::float32) return f(Float32Format{});
  if (storage == Storage::bfloat16) return f(Bfloat16Format{});
  if (storage == Storage::float16) return f(Float16Format{});
  if (storage == Storage::int8) return f(Int8Format{});
  return f(Int4Format{});
}

}  // namespace samewise::SAMEWISE_SET
