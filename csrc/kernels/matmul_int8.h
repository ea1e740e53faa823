// Products in 8 bits. A block's sum is an exact integer, and the blocks join in one chain of fused multiply-adds, so
// here too an output's bits depend on nothing but its own row.
#pragma once

#include "kernels/tile.h"

namespace samewise::SAMEWISE_SET {

// Each block has a scale of its own, so that an outlier blunts only its neighbours.
struct CodeBlock {
  Code codes[kBlockDepth];
  float scale;
  int32_t start;  // Takes the weights' offset back out of the sum.
};

inline void quantize(const float* x, const float* balance, int depth, Codes to, int row, float* errors) {
  constexpr int kVecs = kBlockDepth / kLanes;
  constexpr float kRounder = 12582912.0f;
  CodeBlock* block = reinterpret_cast<CodeBlock*>(to.data) + row;
  for (int start = 0; start < depth; start += kBlockDepth, block += to.rows) {
    Vec values[kVecs], largest = splat(1e-30f), total = splat(0);
    for (int i = 0, at = start; i < kVecs; ++i, at += kLanes) {
      values[i] = at < depth ? load_up_to(x + at, depth - at, 0) * load(balance + at) : splat(0);
      largest = max(bit_and(values[i], splat_bits(0x7fffffff)), largest);
    }
    const float scale = max_lanes(largest) / 127, inverse = 1 / scale;
    for (int i = 0; i < kVecs; ++i) {
      const Vec code = fma(values[i], splat(inverse), splat(kRounder)) - splat(kRounder);
      store_codes(block->codes + i * kLanes, code);
      if (errors) store(errors + start + i * kLanes, fma(code, splat(-scale), values[i]));
      total = total + code;
    }
    // A value that is not finite makes the sum NaN, which the scale passes on.
    const float sum = sum_lanes(total);
    block->scale = sum == sum ? scale : sum;
    block->start = sum == sum ? -kWeightOffset * static_cast<int32_t>(sum) : 0;
  }
}

template <int Height, int Width>
SAMEWISE_FLAT void multiply_integer_tile(const Product& p, const TileJob& job) {
  constexpr int kSteps = steps_per_turn(Height, Width);
  const char* panel = job.panels;
  float* const out = job.sums;
  Lookahead<Width, kSteps> ahead(job.next, p.panel_bytes, job.tile, job.tiles);
  const size_t panel_bytes = p.panel_bytes;
  const CodeBlock* blocks = reinterpret_cast<const CodeBlock*>(p.codes.data) + job.row;
  Grid<Ints, Height, Width> tile;
  tile.for_each([=](Ints&, int r, int c) { store(out + r * kSumsStride + c * kLanes, splat(0)); });
  for (const char* end = panel + panel_bytes; panel != end; blocks += p.codes.rows) {
    tile.for_each([=](Ints& sum, int r, int) { sum = splat_int(blocks[r].start); });
    SAMEWISE_ROLLED
    for (int start = 0; start < kBlockDepth; start += 4 * kSteps) {
      ahead.advance();
      repeat<kSteps>([&](int step) {
        Quads w[Width];
        repeat<Width>([&](int c) { w[c] = load_quads(panel + c * panel_bytes); });
        tile.for_each([&](Ints& sum, int r, int c) { sum = dot(sum, w[c], blocks[r].codes + start + 4 * step); });
        panel += 4 * kLanes;
      });
    }
    forget_memory();
    float scales[Height];
    repeat<Height>([&](int r) { scales[r] = blocks[r].scale; });
    tile.for_each([&](Ints& sum, int r, int c) {
      float* const to = out + r * kSumsStride + c * kLanes;
      store(to, fma(to_floats(sum), splat(scales[r]), load(to)));
    });
  }
}

}  // namespace samewise::SAMEWISE_SET
