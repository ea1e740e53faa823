// The matmul over grouped formats (grouped_formats.h).
//
// With float32 activations, an output is one chain in order of k, with the bits that the dequantized weights give. A
// few rows dequantize in registers. More rows share a chunk of dequantized weights, and their sums wait in memory from
// one chunk to the next.
//
// With quantized activations (matmul_int8.h), each run of a group adds
//
//   block.scale * scale * (sum over the run of quant * code) + offset * (block.scale * sum over the run of quant)
//
// where both sums are exact integers.
#pragma once

#include "kernels/dequantize.h"
#include "kernels/matmul_int8.h"

namespace samewise::SAMEWISE_SET {

// A tile that dequantizes needs a third of the registers for that. Beyond two such tiles, chunks were quicker.
constexpr int kFewRows = 4, kFewAccumulators = 2 * kAccumulators / 3;
constexpr int kGroupedTileRows = 6;

// k is in whole runs.
template <class Format, int Height, int Width>
SAMEWISE_FLAT void matmul_codes_tile(const MatmulArgs& args, const TileArgs& part) {
  GroupedReader<Format, Width> reader(*args.layout, part, args.panel_bytes);
  const size_t stride = args.x.stride;
  const float* const x = args.x.data + part.first_row * stride;
  Tile<Vec, Height, Width> tile;
  tile.clear();
  for (int first = 0, k = args.k, run = args.layout->run; first < k; first += run) {
    Affine affine[Width];
    reader.read_scales(first, affine);
    SAMEWISE_ROLLED
    for (size_t row = first; row < size_t{1} * first + run; row += kStepRows) {
      reader.begin_step(row);
      Vec quads[Width];
      unroll<kStepRows>([&](int i) {
        if (i % 4 == 0) unroll<Width>([&](int c) { quads[c] = reader.quad(c, i / 4); });
        tile.add_outer_product(x + row + i, stride,
                               [&](int c) { return weight_of<Format>(quads[c], i % 4, affine[c]); });
      });
    }
  }
  tile.write(part.sums, kSumsStride);
}

// As in int8, the integer sums take the registers, and the float sums stay in memory.
template <class Format, int Height, int Width>
SAMEWISE_FLAT void matmul_integer_tile(const MatmulArgs& args, const TileArgs& part) {
  GroupedReader<Format, Width> reader(*args.layout, part, args.panel_bytes);
  const QuantizedBlock* const first_blocks =
      reinterpret_cast<const QuantizedBlock*>(args.quantized_x.data) + part.first_row;
  const size_t block_stride = args.quantized_x.rows;
  float* const out = part.sums;
  using Sum = RunSum<Format>;
  Tile<Sum, Height, Width> tile;
  tile.for_each([=](Sum&, int r, int c) { store(out + r * kSumsStride + c * kLanes, splat(0)); });
  for (unsigned first = 0, k = args.k, run = args.layout->run; first < k; first += run) {
    const QuantizedBlock* const blocks = first_blocks + first / kQuantBlock * block_stride;
    const size_t block_start = first / kQuantBlock * kQuantBlock;
    Affine affine[Width];
    reader.read_scales(first, affine);
    if constexpr (Height > 2) keep_in_memory(affine);
    tile.for_each([](Sum& sum, int, int) { sum = Sum::start(0); });
    SAMEWISE_ROLLED
    for (size_t row = first; row < first + run; row += kStepRows) {
      reader.begin_step(row);
      unroll<2>([&](int half) {
        const size_t k = row - block_start + 4 * half;
        typename Sum::Weights w[Width];
        unroll<Width>([&](int c) { w[c] = Sum::prepare(reader.quad(c, half)); });
        tile.for_each([&](Sum& sum, int r, int c) { sum.add(w[c], blocks[r].quants, k, half); });
        if constexpr (Height > 4) compiler_barrier();  // Or the packed lines would be kept, in too many registers.
      });
    }
    const size_t place = first % kQuantBlock / kShortRun;
    tile.for_each([&](Sum& sum, int r, int c) {
      if (c == 0) compiler_barrier();
      float* const to = out + r * kSumsStride + c * kLanes;
      const Vec shifted = fma(affine[c].offset, splat(blocks[r].run_sums[place]), load(to));
      store(to, fma(to_floats(sum.total()), affine[c].scale * splat(blocks[r].scale), shifted));
    });
  }
}

// Goes on with the chains in `sums`, through dequantized weights that have `Panels` Vecs in each row.
template <int Panels, int Height, int Width>
SAMEWISE_FLAT void matmul_chunk_tile(const float* x, size_t stride, const float* weights, int count, float* sums) {
  Tile<Vec, Height, Width> tile;
  tile.read(sums, kSumsStride);
  for (const float* const end = x + count; x != end; ++x, weights += Panels * kLanes)
    tile.add_outer_product(x, stride, [&](int c) { return load(weights + c * kLanes); });
  tile.write(sums, kSumsStride);
}

// Calls f(height, width, tile) for each tile of `whole`, with the first two as constants.
template <int Panels, int MaxHeight, int Accumulators, class F>
SAMEWISE_INLINE void for_each_part(const TileArgs& whole, int rows, size_t panel_bytes, F f) {
  for_each_height<(MaxHeight < Accumulators ? MaxHeight : Accumulators)>(
      rows, [&](auto height, int row, int index, int num_tiles) {
        constexpr int kWidth = tile_width(decltype(height)::value, Panels, Accumulators);
        for (int c = 0; c < Panels; c += kWidth) {
          const TileArgs part{whole.first_row + row,
                              whole.panels + c * panel_bytes,
                              whole.next_panels + c * panel_bytes,
                              index,
                              num_tiles,
                              whole.sums + row * kSumsStride + c * kLanes};
          f(height, std::integral_constant<int, kWidth>{}, part);
        }
      });
}

template <int Panels>
void matmul_by_chunks(const MatmulArgs& args, const TileArgs& whole, int rows) {
  const size_t stride = args.x.stride, panel_bytes = args.panel_bytes;
  alignas(kCacheLine) float weights[kChunkRows * Panels * kLanes];
  for (int i = 0; i < rows * kSumsStride; i += kLanes) store(whole.sums + i, splat(0));
  for (int start = 0; start < args.k; start += kChunkRows) {
    for (size_t c = 0, at = 0; c < Panels; ++c, at += panel_bytes)
      dequantize(*args.layout, whole.panels + at, whole.next_panels + at, panel_bytes, start, weights + c * kLanes,
                 Panels * kLanes);
    for_each_part<Panels, kGroupedTileRows, kAccumulators>(
        whole, rows, panel_bytes, [&](auto height, auto width, const TileArgs& part) {
          const float* const x = args.x.data + part.first_row * stride + start;
          const size_t column = (part.sums - whole.sums) % kSumsStride;
          matmul_chunk_tile<Panels, height(), width()>(x, stride, weights + column, smaller(kChunkRows, args.k - start),
                                                       part.sums);
        });
  }
}

// The sums of at most kMaxGroupedRows rows by some panels.
template <int Panels>
void matmul_grouped(const MatmulArgs& args, const TileArgs& whole, int rows) {
  const GroupLayout& layout = *args.layout;
  const size_t panel_bytes = args.panel_bytes;
  if (args.quantized_x.data) {
    return with_codes(layout.codes, [&](auto format) {
      using Format = decltype(format);
      if constexpr (!std::is_same_v<Format, Fp8Codes>) {
        for_each_part<Panels, kGroupedTileRows, kInt8Accumulators>(
            whole, rows, panel_bytes, [&](auto height, auto width, const TileArgs& part) {
              matmul_integer_tile<Format, height(), width()>(args, part);
            });
      }
    });
  }
  if constexpr (kFewAccumulators > 1) {
    if (rows <= 2 * kFewRows && layout.run > 1 && layout.k % layout.run == 0) {
      return with_codes(layout.codes, [&](auto format) {
        using Format = decltype(format);
        for_each_part<Panels, kFewRows, kFewAccumulators>(whole, rows, panel_bytes,
                                                          [&](auto height, auto width, const TileArgs& part) {
                                                            matmul_codes_tile<Format, height(), width()>(args, part);
                                                          });
      });
    }
  }
  matmul_by_chunks<Panels>(args, whole, rows);
}

}  // namespace samewise::SAMEWISE_SET
