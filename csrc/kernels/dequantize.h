// Reading panels in a grouped format (grouped_formats.h), and turning them into float32.
#pragma once

#include "kernels/grouped_formats.h"

namespace samewise::SAMEWISE_SET {

// Goes along k through neighbouring panels, and meanwhile prefetches its tile's share of the next ones.
template <class Format, int Width>
class GroupedReader {
 public:
  SAMEWISE_INLINE GroupedReader(const GroupLayout& layout, const TileArgs& tile, size_t panel_bytes)
      : layout_(layout),
        panels_(tile.panels),
        codes_(panels_ + layout.scale_bytes),
        panel_bytes_(panel_bytes),
        prefetcher_(tile, panel_bytes, pace(layout)) {}

  static unsigned pace(const GroupLayout& layout) { return (layout.step_bytes + kStreams - 1) / kStreams; }

  // Call it for each step, with its first row.
  SAMEWISE_INLINE void begin_step(size_t row) {
    unit_ = codes_ + row / kUnitRows * Format::kLines * kCacheLine;
    step_ = row % kUnitRows / kStepRows;
    prefetcher_.advance();
  }

  SAMEWISE_INLINE Vec quad(int panel, int half) const {
    return Format::quad(unit_ + panel * panel_bytes_, step_, half);
  }

  SAMEWISE_INLINE void read_scales(int row, Affine (&to)[Width]) const {
    with_scales(layout_.scales, [&](auto scales) {
      unroll<Width>([&](int c) { to[c] = scales.get(layout_, panels_ + c * panel_bytes_, row, Format::kZero); });
    });
  }

 private:
  // Enough that a step moves none by more than a cache line, with room for the scales.
  static constexpr int kStreams = Format::kLines / 4 + 1;

  const GroupLayout layout_;
  const char *const panels_, *const codes_;
  const size_t panel_bytes_;
  Prefetcher<Width, kStreams> prefetcher_;
  const char* unit_ = nullptr;
  unsigned step_ = 0;
};

template <class Format>
SAMEWISE_INLINE Vec weight_of(Vec quad, int byte, const Affine& affine) {
  return fma(affine.scale, Format::value(quad, byte), affine.offset);
}

// Writes a Vec for each row into `panel.sums`, `stride` floats apart, in whole runs and steps.
template <class Format>
SAMEWISE_FLAT void dequantize_rows(const GroupLayout& layout, const TileArgs& panel, size_t panel_bytes, int start,
                                   int end, size_t stride) {
  GroupedReader<Format, 1> reader(layout, panel, panel_bytes);
  float* to = panel.sums;
  const auto write = [&](int first, int last, auto affine_of) {
    for (int row = first; row < last; row += kStepRows) {
      reader.begin_step(row);
      const Vec quads[] = {reader.quad(0, 0), reader.quad(0, 1)};
      unroll<kStepRows>(
          [&](int i) { store(to + i * stride, weight_of<Format>(quads[i / 4], i % 4, affine_of(row + i))); });
      to += kStepRows * stride;
    }
  };
  const int run = layout.run;
  if (run == 1) return write(start, end, [&](int row) { return FloatScales::get(layout, panel.panels, row, 0); });
  for (int first = start; first < end; first += run) {
    Affine affine[1];
    reader.read_scales(first, affine);
    write(first, first + run, [&](int) { return *affine; });
  }
}

// The chunk of one panel that begins at row `start`. It prefetches the same part of the next panel.
inline void dequantize(const GroupLayout& layout, const char* panel, const char* next, size_t panel_bytes, int start,
                       float* weights, size_t stride) {
  with_codes(layout.codes, [&](auto format) {
    using Format = decltype(format);
    const size_t done = start / kStepRows * GroupedReader<Format, 1>::pace(layout);
    dequantize_rows<Format>(layout, {0, panel, next + done, 0, 1, weights}, panel_bytes, start,
                            smaller(start + kChunkRows, layout.k), stride);
  });
}

// The same, with a Vec for each row.
inline void read_chunk(const GroupLayout& layout, const char* panel, int start, float* weights) {
  dequantize(layout, panel, panel, 0, start, weights, kLanes);
}

}  // namespace samewise::SAMEWISE_SET
