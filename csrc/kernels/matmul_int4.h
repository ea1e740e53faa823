// The int4 matmul, and the rounding of its weights. Activations are those of the int8 matmul (matmul_int8.h).
//
// A group is 32 weights of a column, which is half a block. Each is the group's scale times a level from -8 to 7. So
//
//   y[row][column] = sum over groups of (block.scale * scale * sum over the group's k of quant * level)
//
// The inner sum is an exact integer, and the groups join in one chain of fused multiply-adds.
#pragma once

#include "kernels/matmul_int8.h"

namespace samewise::SAMEWISE_SET {

// Adds half of the last place, and keeps the high half of the bits.
SAMEWISE_INLINE Vec round_to_bfloat16(Vec x) {
  const Vec power_of_two = bit_and(x, splat_bits(0xff800000));
  return bit_and(fma(power_of_two, splat(0x1p-8f), x), splat_bits(0xffff0000));
}

// The scales of one group in each column. Each puts the weight of the greatest magnitude at the lowest level, so that
// both it and zero are kept; fitting the scales by least squares gave no lower perplexity. A weight that is not finite
// makes the scale NaN.
inline Vec choose_scales(const float* weights) {
  Vec extreme = splat(1e-30f), zero_or_nan = splat(0);  // The floor keeps the inverse finite in a group of zeros.
  for (int row = 0; row < kInt4Group; ++row) {
    const Vec weight = load(weights + row * kLanes);
    extreme = if_less(abs(extreme), abs(weight), weight, extreme);
    zero_or_nan = zero_or_nan + (weight - weight);
  }
  return round_to_bfloat16(extreme / splat(-Int4Format::kZeroPoint) + zero_or_nan);
}

// The nearest level with its zero point, in the lowest four bits.
SAMEWISE_INLINE Vec nibble_of(Vec weight, Vec inverse_scale) {
  const Vec level = min(splat(15), max(splat(0), fma(weight, inverse_scale, splat(Int4Format::kZeroPoint))));
  return bit_and(level + splat(kRounder), splat_bits(0xf));
}

// From a panel of float32, with whole blocks of rows, to one of Int4Format.
inline void pack_int4(const float* weights, int rows, char* panel) {
  float* line = reinterpret_cast<float*>(panel);
  for (int block = 0; block < rows / kQuantBlock; ++block) {
    const Vec scales[2] = {choose_scales(weights), choose_scales(weights + kInt4Group * kLanes)};
    store(line, bit_or(shift_right<16>(scales[0]), scales[1]));
    line += kLanes;
    for (const Vec scale : scales) {
      const Vec inverse = splat(1) / scale;
      for (int i = 0; i < kInt4Group / 8; ++i, weights += 8 * kLanes, line += kLanes) {
        Vec nibbles = splat(0);
        for (int nibble = 7; nibble >= 0; --nibble) {
          const Vec weight = load(weights + Int4Format::row_of(nibble) * kLanes);
          nibbles = bit_or(shift_left<4>(nibbles), nibble_of(weight, inverse));
        }
        store(line, nibbles);
      }
    }
  }
}

template <int Height, int Width>
SAMEWISE_FLAT void matmul_int4_tile(const MatmulArgs& args, const TileArgs& part) {
  // Three streams divide a block's nine cache lines, and are enough for a small tile.
  constexpr int kStreams = unroll_factor(Height, Width) > 1 ? 3 : 1, kLines = kInt4Group / 8;
  const char* panel = part.panels;
  float* const out = part.sums;
  Prefetcher<Width, kStreams> prefetcher(part, args.panel_bytes);
  const size_t panel_bytes = args.panel_bytes;
  const QuantizedBlock* blocks = reinterpret_cast<const QuantizedBlock*>(args.quantized_x.data) + part.first_row;
  using Levels = SplitCodes<4>;
  using Sum = RunSum<Levels>;
  Tile<Sum, Height, Width> tile;
  tile.for_each([=](Sum&, int r, int c) { store(out + r * kSumsStride + c * kLanes, splat(0)); });
  for (const char* end = panel + panel_bytes; panel != end; blocks += args.quantized_x.rows) {
    const char* const scales = panel;
    panel += kCacheLine;
    prefetcher.advance();
    SAMEWISE_UNROLL
    for (int group = 0; group < 2; ++group) {
      tile.for_each([=](Sum& sum, int r, int) { sum = Sum::start(blocks[r].group_compensations[group]); });
      SAMEWISE_ROLLED
      for (int line = 0; line < kLines; ++line, panel += kCacheLine) {
        if (kStreams == 1 || line == 2 - group) prefetcher.advance();
        unroll<2>([&](int half) {
          const int k = group * kInt4Group + 8 * line + 4 * half;
          Sum::Weights w[Width];
          unroll<Width>([&](int c) { w[c] = Sum::prepare(Levels::quad(panel + c * panel_bytes, 0, half)); });
          tile.for_each([&](Sum& sum, int r, int c) { sum.add(w[c], blocks[r].quants, k, half); });
        });
      }
      compiler_barrier();
      tile.for_each([&](Sum& sum, int r, int c) {
        const Vec scale = Bfloat16Format::widen(scales + c * panel_bytes, group) * splat(blocks[r].scale);
        float* const to = out + r * kSumsStride + c * kLanes;
        store(to, fma(to_floats(sum.total()), scale, load(to)));
      });
    }
  }
}

}  // namespace samewise::SAMEWISE_SET
