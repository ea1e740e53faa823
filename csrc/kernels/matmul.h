// y = activation(x W + bias) + residual, over weights in packed panels (formats.h).
//
// weights/linear.cpp gives each call a block of rows and one or two strips. The call cuts its rows into register tiles
// (tile.h), runs each through the whole of k, and applies the epilogue to its sums:
//
//               |  panel  |  panel  |   <- a strip: 32 outputs, or 16 as gate and up
//   rows 0-5    |      tile 0       |   A tile that is too wide for the registers goes through its panels in turns.
//   rows 6-11   |      tile 1       |
//
// k is never split, so each output is a single chain of fused multiply-adds.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/low_rank.h"
#include "kernels/matmul_grouped.h"
#include "kernels/matmul_int4.h"

namespace samewise::SAMEWISE_SET {

// Takes the rows of W in pairs, since bfloat16 packs them so.
template <class Format, int Height, int Width>
SAMEWISE_FLAT void matmul_float_tile(const MatmulArgs& args, const TileArgs& part) {
  constexpr int kPairBytes = 2 * kLanes * sizeof(typename Format::Element);
  constexpr int kUnroll = unroll_factor(Height, Width);
  const size_t stride = args.x.stride, panel_bytes = args.panel_bytes;
  const float* x = args.x.data + part.first_row * stride;
  const float* const end = x + args.k;
  const char* panel = part.panels;
  Prefetcher<Width, kUnroll * kPairBytes / kCacheLine> prefetcher(part, panel_bytes);
  Tile<Vec, Height, Width> tile;
  tile.clear();
  const auto add_pair = [&]() {
    tile.add_outer_product(x, stride, [&](int c) { return Format::widen(panel + c * panel_bytes, 0); });
    tile.add_outer_product(x + 1, stride, [&](int c) { return Format::widen(panel + c * panel_bytes, 1); });
    x += 2;
    panel += kPairBytes;
  };
  for (const float* const unrolled_end = end - args.k % (2 * kUnroll); x != unrolled_end;) {
    prefetcher.advance();
    unroll<kUnroll>([&](int) { add_pair(); });
  }
  // What is left of k: a pair, and a single row.
  if constexpr (kUnroll > 1) {
    while (end - x > 1) add_pair();
  }
  if (x != end) tile.add_outer_product(x, stride, [&](int c) { return Format::widen(panel + c * panel_bytes, 0); });
  tile.write(part.sums, kSumsStride);
}

// From one strip's sums to y: the int8 scales, the bias, the adapters, the activation, the gate and the residual.
inline void epilogue(const MatmulArgs& args, const float* sums, int first_row, int rows, int strip) {
  const int output_panels = args.gated ? 1 : 2;
  // Copies, which the compiler need not load again after each store to y.
  const float *const scales = args.scales, *const bias = args.bias;
  const Rows y = args.y, residual = args.residual;
  const Activation activation = args.activation;
  const bool gated = args.gated;
  const LowRankRow* const low_rank = args.low_rank;
  for (int r = 0; r < rows; ++r) {
    const LowRankRow adapter = low_rank ? low_rank[first_row + r] : LowRankRow{};
    const auto biased = [&](int panel) {
      const int column = strip * kStripColumns + panel * kLanes;
      Vec sum = load(sums + r * kSumsStride + panel * kLanes);
      if (scales) sum = sum * load(scales + column);
      if (bias) sum = sum + load(bias + column);
      return adapter.panels ? sum + low_rank_up(adapter, 2 * strip + panel) : sum;
    };
    for (int panel = 0; panel < output_panels; ++panel) {
      const size_t row = first_row + r, column = (strip * output_panels + panel) * kLanes;
      Vec value = activate(activation, biased(panel));
      if (gated) value = value * biased(1);
      if (residual.data) value = value + load(residual.data + row * residual.stride + column);
      store(y.data + row * y.stride + column, value);
    }
  }
}

// Outputs lie a row apart, where no processor looks ahead, so they are fetched while their sums are made.
SAMEWISE_INLINE void prefetch_outputs(const MatmulArgs& args, int first_row, int rows, int strip, int strips) {
  const int width = args.gated ? kLanes : kStripColumns;
  for (size_t row = first_row; row < size_t{1} * first_row + rows; ++row) {
    for (int column = strip * width; column < (strip + strips) * width; column += kLanes) {
      prefetch(args.y.data + row * args.y.stride + column);
      if (args.residual.data) prefetch(args.residual.data + row * args.residual.stride + column);
    }
  }
}

// With registers for 6 rows by 4 panels, a step needs 10 loads for its 24 multiply-adds, where 12 by 2 needs 14.
constexpr bool kPairsStrips = kAccumulators >= 24;

template <class Format, int Strips>
void matmul_strips(const MatmulArgs& args, int first_row, int rows, int strip, const char* next) {
  constexpr int kPanels = 2 * Strips;
  constexpr int kMaxSums = Format::kQuantized ? kInt8Accumulators : kAccumulators;
  constexpr int kMaxHeight = (Format::kQuantized ? kInt8TileRows : kTileRows) / Strips;
  for_each_height<kMaxHeight>(rows, [&](auto height, int offset, int index, int num_tiles) {
    constexpr int kHeight = decltype(height)::value, kWidth = tile_width(kHeight, kPanels, kMaxSums);
    const int row = first_row + offset;
    alignas(kCacheLine) float sums[kHeight * kSumsStride];
    prefetch_outputs(args, row, kHeight, strip, Strips);
    for (int c = 0; c < kPanels; c += kWidth) {
      const char* const panels = args.panels + (2 * strip + c) * args.panel_bytes;
      const TileArgs part{row, panels, next + c * args.panel_bytes, index, num_tiles, sums + c * kLanes};
      if constexpr (std::is_same_v<Format, Int4Format>) {
        matmul_int4_tile<kHeight, kWidth>(args, part);
      } else if constexpr (Format::kQuantized) {
        matmul_int8_tile<kHeight, kWidth>(args, part);
      } else {
        matmul_float_tile<Format, kHeight, kWidth>(args, part);
      }
    }
    for (int i = 0; i < Strips; ++i) epilogue(args, sums + i * kStripColumns, row, kHeight, strip + i);
  });
}

template <int Strips>
void matmul_grouped_strips(const MatmulArgs& args, int first_row, int rows, int strip, const char* next) {
  alignas(kCacheLine) float sums[kMaxGroupedRows * kSumsStride];
  matmul_grouped<2 * Strips>(args, {first_row, args.panels + 2 * strip * args.panel_bytes, next, 0, 1, sums}, rows);
  for (int i = 0; i < Strips; ++i) epilogue(args, sums + i * kStripColumns, first_row, rows, strip + i);
}

// One strip, or two if kPairsStrips. `next` is as many weights again, to be prefetched meanwhile.
inline void matmul(const MatmulArgs& args, int first_row, int rows, int strip, int strips, const char* next) {
  if (args.low_rank) prefetch_low_rank(args.low_rank + first_row, rows, 2 * strip, 2 * strips);
  with_constant<kPairsStrips ? 2 : 1>(strips, [&](auto constant) {
    constexpr int kStrips = decltype(constant)::value;
    if (args.layout) return matmul_grouped_strips<kStrips>(args, first_row, rows, strip, next);
    with_format(args.storage,
                [&](auto format) { matmul_strips<decltype(format), kStrips>(args, first_row, rows, strip, next); });
  });
}

// 16 outputs of one row, with the bits that `matmul` gives them. Not if quantized, and with no epilogue but the bias.
inline void matmul_panel(const MatmulArgs& args, int row, int panel, float* y) {
  // Nothing has prefetched this panel, and the next is unknown, so the tile prefetches 16 cache lines ahead of itself.
  constexpr int kLeadBytes = 16 * kCacheLine;
  const char* weights = args.panels + panel * args.panel_bytes;
  const TileArgs part{row, weights, weights + (args.panel_bytes > kLeadBytes ? kLeadBytes : 0), 0, 1, y};
  with_format(args.storage, [&](auto format) {
    if constexpr (!decltype(format)::kQuantized) matmul_float_tile<decltype(format), 1, 1>(args, part);
  });
  if (args.bias) store(y, load(y) + load(args.bias + panel * kLanes));
}

}  // namespace samewise::SAMEWISE_SET
