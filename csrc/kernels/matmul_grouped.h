// The matmul over grouped formats. It goes along k chunk by chunk (chunk.h), and takes all its rows through each.
//
// With float32 activations, the sums wait in memory between chunks, so an output is still one chain in order of k. It
// has the bits that the dequantized weights give. With quantized ones (matmul_int8.h), each run of a group adds
//
//   block.scale * scale * (sum over the run of quant * code) + offset * (block.scale * sum over the run of quant)
//
// where both sums are exact integers.
#pragma once

#include "kernels/chunk.h"
#include "kernels/matmul_int8.h"

namespace samewise::SAMEWISE_SET {

// For rows that share the dequantized weights.
template <int Height, int Width>
SAMEWISE_FLAT void widened_tile(const float* x, size_t stride, const float* weights, int num_panels, int count,
                                float* sums) {
  Tile<Vec, Height, Width> tile;
  tile.read(sums, kSumsStride);
  for (const float* const end = x + count; x != end; ++x, weights += num_panels * kLanes)
    tile.add_outer_product(x, stride, [&](int c) { return load(weights + c * kLanes); });
  tile.write(sums, kSumsStride);
}

// For a lone tile, which dequantizes in registers. `count` is in whole runs.
template <int Height, int Width>
SAMEWISE_FLAT void codes_tile(const float* x, size_t stride, const UnpackedChunk* chunks, int run, int count,
                              float* sums) {
  Tile<Vec, Height, Width> tile;
  tile.read(sums, kSumsStride);
  for (int row = 0, i = 0; row < count; ++i) {
    SAMEWISE_ROLLED
    for (const int end = row + run; row < end; row += 4) {
      unroll<4>([&](int byte) {
        tile.add_outer_product(x + row + byte, stride, [&](int c) {
          return weight_of(ints_to_floats(byte_of(chunks[c].quads[1u * row / 4], byte)), chunks[c].runs[i]);
        });
      });
    }
  }
  tile.write(sums, kSumsStride);
}

template <int Height, int Width>
SAMEWISE_FLAT void integer_tile(const QuantizedBlock* blocks, size_t stride, const UnpackedChunk* chunks, int run,
                                int count, float* sums) {
  Tile<IntVec, Height, Width> tile;
  for (int start = 0, i = 0; start < count; start += kQuantBlock, blocks += stride) {
    for (int k = 0; k < kQuantBlock; ++i) {
      const int first = k;
      tile.for_each([](IntVec& sum, int, int) { sum = splat_int(0); });
      SAMEWISE_ROLLED
      for (; k < first + run; k += 8) {
        unroll<2>([&](int step) {
          WeightQuads w[Width];
          unroll<Width>([&](int c) { w[c] = to_quads(chunks[c].quads[1u * (start + k) / 4 + step]); });
          tile.for_each([&](IntVec& sum, int r, int c) { sum = dot4(sum, w[c], blocks[r].quants + k + 4 * step); });
        });
      }
      compiler_barrier();
      const int part = 1u * first / run;
      tile.for_each([&](IntVec& sum, int r, int c) {
        const Affine& affine = chunks[c].runs[i];
        float* const to = sums + r * kSumsStride + c * kLanes;
        const Vec shifted = fma(affine.offset, splat(blocks[r].run_sums[part]), load(to));
        store(to, fma(to_floats(sum), affine.scale * splat(blocks[r].scale), shifted));
      });
    }
  }
}

// Calls f(height, width, row, panel) for each tile, with the first two as constants.
template <int Panels, int MaxHeight, int Accumulators, class F>
SAMEWISE_INLINE void for_each_grouped_tile(int rows, F f) {
  for_each_height<MaxHeight>(rows, [&](auto height, int row, int, int) {
    constexpr int kWidth = tile_width(decltype(height)::value, Panels, Accumulators);
    for (int c = 0; c < Panels; c += kWidth) f(height, std::integral_constant<int, kWidth>{}, row, c);
  });
}

// At most kMaxGroupedRows rows. `next` is as many panels again, to be prefetched meanwhile.
template <int Panels>
void grouped_sums(const MatmulArgs& args, int first_row, int rows, const char* panels, const char* next, float* sums) {
  constexpr int kHeight = kTileRows < 6 ? kTileRows : 6, kIntHeight = kInt8TileRows < 6 ? kInt8TileRows : 6;
  const GroupLayout& layout = *args.layout;
  const size_t stride = args.x.stride, block_stride = args.quantized_x.rows;
  UnpackedChunk chunks[Panels];
  alignas(kCacheLine) float weights[kChunkRows * Panels * kLanes];
  for (int i = 0; i < rows * kSumsStride; i += kLanes) store(sums + i, splat(0));
  for (int start = 0; start < args.k; start += kChunkRows) {
    const int count = smaller(kChunkRows, args.k - start);
    const ChunkRange range{layout, panels, args.panel_bytes, Panels, start, count, static_cast<size_t>(next - panels)};
    const float* const x = args.x.data + first_row * stride + start;
    const auto sums_of = [=](int row, int panel) { return sums + row * kSumsStride + panel * kLanes; };
    unpack(range, chunks);
    if (args.quantized_x.data) {
      const QuantizedBlock* const blocks = reinterpret_cast<const QuantizedBlock*>(args.quantized_x.data) +
                                           start / kQuantBlock * block_stride + first_row;
      for_each_grouped_tile<Panels, kIntHeight, kInt8Accumulators>(rows, [&](auto height, auto width, int r, int c) {
        integer_tile<height(), width()>(blocks + r, block_stride, chunks + c, layout.run, count, sums_of(r, c));
      });
    } else if (rows <= kHeight && layout.run > 1 && layout.codes != Codes::fp8 && count % layout.run == 0) {
      for_each_grouped_tile<Panels, kHeight, kAccumulators>(rows, [&](auto height, auto width, int r, int c) {
        codes_tile<height(), width()>(x + r * stride, stride, chunks + c, layout.run, count, sums_of(r, c));
      });
    } else {
      dequantize(range, chunks, weights);
      for_each_grouped_tile<Panels, kHeight, kAccumulators>(rows, [&](auto height, auto width, int r, int c) {
        widened_tile<height(), width()>(x + r * stride, stride, weights + c * kLanes, Panels, count, sums_of(r, c));
      });
    }
  }
}

}  // namespace samewise::SAMEWISE_SET
