// The int8 matmul: activations are quantized on the fly, in blocks, and meet the weights of Int8Format.
//
//   y[row][column] = scale[column] * sum over blocks of (block.scale * sum over the block's 64 k of quant * weight)
//
// The inner sum is an exact integer, and the blocks join in one chain of fused multiply-adds. So here too an output's
// bits depend on nothing but its own row.
//
// QuantizedActivations are in order of k first, so that a tile finds the blocks of its rows side by side:
//
//   | k 0-63: row 0, row 1, ... | k 64-127: row 0, row 1, ... | ...
#pragma once

#include "kernels/formats.h"
#include "kernels/run_sums.h"

namespace samewise::SAMEWISE_SET {

// Each block has a scale of its own, so that an outlier blunts only its neighbours.
struct QuantizedBlock {
  Quant quants[kQuantBlock];  // In the form that the weights' RunSum reads.
  float scale;
  int32_t compensation;  // What a sum starts from, to take the weights' zero point back out of it.
  union {
    int32_t group_compensations[2];           // The same for int4.
    float run_sums[kQuantBlock / kShortRun];  // For grouped weights, each run's sum, in the place of its start.
  };
};

// Quantizes x * smoothing into one row of `to`. `errors`, unless null, gets what rounding took from each value.
// The weights' `codes` choose the form of the quants. `run` is that of grouped weights, or 0.
inline void quantize(const float* x, const float* smoothing, int k, Codes codes, int run, QuantizedActivations to,
                     int row, float* errors) {
  constexpr int kVecs = kQuantBlock / kLanes;
  QuantizedBlock* block = reinterpret_cast<QuantizedBlock*>(to.data) + row;
  for (int start = 0; start < k; start += kQuantBlock, block += to.rows) {
    // The floor on the magnitude keeps the inverse scale finite in a block of zeros.
    Vec values[kVecs], largest = splat(1e-30f), totals[2] = {splat(0), splat(0)};
    for (int i = 0, at = start; i < kVecs; ++i, at += kLanes) {
      values[i] = at < k ? load_up_to(x + at, k - at, 0) * load(smoothing + at) : splat(0);
      largest = max(abs(values[i]), largest);
    }
    const float scale = max_lanes(largest) / 127, inverse = 1 / scale;
    for (int i = 0; i < kVecs; ++i) {
      const Vec rounded = fma(values[i], splat(inverse), splat(kRounder)) - splat(kRounder);
      with_codes(codes, [&](auto format) { RunSum<decltype(format)>::store(block->quants, i * kLanes, rounded); });
      if (errors) store(errors + start + i * kLanes, fma(rounded, splat(-scale), values[i]));
      totals[2 * i / kVecs] = totals[2 * i / kVecs] + rounded;
      if (run == kShortRun) block->run_sums[i] = scale * sum_lanes(rounded);
    }
    // A value that is not finite makes the sum NaN, which the scale passes on.
    const float sums[2] = {sum_lanes(totals[0]), sum_lanes(totals[1])}, sum = sums[0] + sums[1];
    const bool is_finite = sum == sum;
    block->scale = is_finite ? scale : sum;
    block->compensation = is_finite ? -Int8Format::kZeroPoint * static_cast<int32_t>(sum) : 0;
    for (int half = 0; half < 2; ++half) {
      if (run == 2 * kShortRun) block->run_sums[2 * half] = scale * sums[half];
      if (run == 0)
        block->group_compensations[half] = is_finite ? -Int4Format::kZeroPoint * static_cast<int32_t>(sums[half]) : 0;
    }
  }
}

// Leaves the columns' scales to the epilogue. The integer sums take the registers, so the float sums stay in memory.
template <int Height, int Width>
SAMEWISE_FLAT void matmul_int8_tile(const MatmulArgs& args, const TileArgs& part) {
  constexpr int kUnroll = unroll_factor(Height, Width);
  const char* panel = part.panels;
  float* const out = part.sums;
  Prefetcher<Width, kUnroll> prefetcher(part, args.panel_bytes);
  const size_t panel_bytes = args.panel_bytes;
  const QuantizedBlock* blocks = reinterpret_cast<const QuantizedBlock*>(args.quantized_x.data) + part.first_row;
  Tile<IntVec, Height, Width> tile;
  tile.for_each([=](IntVec&, int r, int c) { store(out + r * kSumsStride + c * kLanes, splat(0)); });
  for (const char* end = panel + panel_bytes; panel != end; blocks += args.quantized_x.rows) {
    tile.for_each([=](IntVec& sum, int r, int) { sum = splat_int(blocks[r].compensation); });
    // A step is four rows of the weights: a quad in each lane, and one cache line of each panel.
    SAMEWISE_ROLLED
    for (int k = 0; k < kQuantBlock; k += 4 * kUnroll) {
      prefetcher.advance();
      unroll<kUnroll>([&](int step) {
        WeightQuads w[Width];
        unroll<Width>([&](int c) { w[c] = Int8Format::widen(panel + c * panel_bytes); });
        tile.for_each([&](IntVec& sum, int r, int c) { sum = dot4(sum, w[c], blocks[r].quants + k + 4 * step); });
        panel += 4 * kLanes;
      });
    }
    compiler_barrier();
    float scales[Height];
    unroll<Height>([&](int r) { scales[r] = blocks[r].scale; });
    tile.for_each([&](IntVec& sum, int r, int c) {
      float* const to = out + r * kSumsStride + c * kLanes;
      store(to, fma(to_floats(sum), splat(scales[r]), load(to)));
    });
  }
}

}  // namespace samewise::SAMEWISE_SET
