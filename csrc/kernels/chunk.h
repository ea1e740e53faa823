// A chunk is a few rows of a panel in a grouped format (grouped_formats.h), unpacked in the first-level cache. Every
// format looks the same there, so none needs a matmul of its own.
#pragma once

#include "kernels/grouped_formats.h"

namespace samewise::SAMEWISE_SET {

struct UnpackedChunk {
  Vec quads[kChunkRows / 4];
  Affine runs[kChunkRows / kShortRun];  // One for each GroupLayout::run rows, unless that is 1.
};

// Which rows of which panels.
struct ChunkRange {
  const GroupLayout& layout;
  const char* panels;
  size_t panel_bytes;
  int num_panels, start, count;
  size_t lead;  // How far on the bytes lie that are prefetched meanwhile.
};

template <class Format, int... Index>
SAMEWISE_INLINE void unpack_unit(Format, const char* unit, Vec* quads, std::integer_sequence<int, Index...>) {
  const Vec unpacked[] = {Format::template quad<Index>(unit)...};
  ((quads[Index] = unpacked[Index]), ...);
}

// In whole blocks of kQuantBlock rows, to which a panel is padded.
SAMEWISE_FLAT inline void unpack(const ChunkRange& range, UnpackedChunk* chunks) {
  const GroupLayout layout = range.layout;
  const int rows = (range.count + kQuantBlock - 1) / kQuantBlock * kQuantBlock, start = range.start;
  const size_t lead = range.lead, panel_bytes = range.panel_bytes;
  const char* const panels = range.panels;
  const int num_panels = range.num_panels;
  const float zero = with_codes(layout.codes, [&](auto format) {
    for (int c = 0; c < num_panels; ++c) {
      const char* unit = panels + c * panel_bytes + layout.scale_bytes + start / kUnitRows * format.kLines * kCacheLine;
      for (int row = 0; row < rows; row += kUnitRows, unit += format.kLines * kCacheLine) {
        unroll<decltype(format)::kLines>([&](int line) { prefetch(unit + line * kCacheLine, lead); });
        unpack_unit(format, unit, chunks[c].quads + row / 4, std::make_integer_sequence<int, kUnitQuads>{});
      }
    }
    return format.kZero;
  });
  for (size_t at = start / kChunkRows * layout.scale_step; at < layout.scale_bytes;) {
    for (int c = 0; c < num_panels; ++c) prefetch(panels + c * panel_bytes + at, lead);
    if ((at += kCacheLine) >= (start / kChunkRows + 1) * layout.scale_step) break;
  }
  if (layout.run == 1) return;
  with_scales(layout.scales, [&](auto format) {
    for (int row = 0, i = 0; row < rows; row += layout.run, ++i) {
      for (int c = 0; c < num_panels; ++c)
        chunks[c].runs[i] = format.get(layout, panels + c * panel_bytes, start + row, zero);
    }
  });
}

// One of the four rows of a quad, in the lowest byte of each lane.
SAMEWISE_INLINE Vec byte_of(Vec quad, int byte) {
  static constexpr uint8_t kPicks[2][16] = {{1, 128, 128, 128, 5, 128, 128, 128, 9, 128, 128, 128, 13, 128, 128, 128},
                                            {2, 128, 128, 128, 6, 128, 128, 128, 10, 128, 128, 128, 14, 128, 128, 128}};
  if (byte == 0) return bit_and(quad, splat_bits(0xff));
  return byte == 3 ? shift_right<24>(quad) : shuffle_bytes(quad, repeat_bytes(kPicks[byte - 1]));
}

// E4M3 has a sign, four bits of exponent and three of fraction. With 112 added to the exponent, a normal value reads as
// a 256th of itself. A subnormal one has then gained a leading 1, which the second term takes away.
SAMEWISE_INLINE Vec from_fp8(Vec byte) {
  const Vec read = bit_or(bit_and(shift_left<20>(byte), splat_bits(0x07f00000)), splat_bits(112 << 23));
  const Vec magnitude = min(read * splat(256), fma(read, splat(512), splat(-0x1p-6f)));
  return bit_or(magnitude, bit_and(shift_left<24>(byte), splat_bits(0x80000000)));
}

SAMEWISE_INLINE Vec weight_of(Vec code, const Affine& affine) { return fma(affine.scale, code, affine.offset); }

// The unpacked chunks as float32, with `num_panels` Vecs for each row.
SAMEWISE_FLAT inline void dequantize(const ChunkRange& range, const UnpackedChunk* chunks, float* weights) {
  const GroupLayout layout = range.layout;
  const int num_panels = range.num_panels, count = range.count, start = range.start;
  const auto convert = [&](auto to_float) {
    for (int c = 0; c < num_panels; ++c) {
      const char* const panel = range.panels + c * range.panel_bytes;
      const auto write = [&](int row, auto affine_of) {
        const Vec quad = chunks[c].quads[row / 4];
        unroll<4>([&](int i) {
          store(weights + ((row + i) * num_panels + c) * kLanes, weight_of(to_float(byte_of(quad, i)), affine_of(i)));
        });
      };
      if (layout.run == 1) {
        for (int row = 0; row < count; row += 4)
          write(row, [&](int i) { return FloatScales::get(layout, panel, start + row + i, 0); });
        continue;
      }
      for (int row = 0, run = 0; row < count; ++run) {
        const Affine affine = chunks[c].runs[run];
        for (const int end = row + layout.run; row < end; row += 4) write(row, [&](int) { return affine; });
      }
    }
  };
  if (layout.codes == Codes::fp8) return convert([](Vec byte) { return from_fp8(byte); });
  convert([](Vec byte) { return ints_to_floats(byte); });
}

// The chunk of one panel that begins at row `start`, with a Vec for each row.
inline void read_chunk(const GroupLayout& layout, const char* panel, int start, float* weights) {
  const ChunkRange range{layout, panel, 0, 1, start, smaller(kChunkRows, layout.k - start), 0};
  UnpackedChunk chunk;
  unpack(range, &chunk);
  dequantize(range, &chunk, weights);
}

}  // namespace samewise::SAMEWISE_SET
