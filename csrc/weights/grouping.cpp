// Codes are packed a quad at a time: four rows of one column, in the bytes of a word.
#include "weights/grouping.h"

#include "kernels/grouped_formats.h"

namespace samewise {
namespace {

using namespace portable;

constexpr int kUnitQuads = kUnitRows / 4;

Planes planes_of(const GroupLayout& layout) {
  return with_scales(layout.scales, [&](auto format) { return format.planes(layout); });
}

int unit_lines(const GroupLayout& layout) {
  return with_codes(layout.codes, [](auto format) { return format.kLines; });
}

// The most rows that always share a group, of the lengths that the kernels know.
int longest_run(const std::vector<int32_t>& row_groups) {
  for (size_t run : {2 * kShortRun, kShortRun}) {
    bool holds = true;
    for (size_t row = 0; row < row_groups.size(); ++row) holds &= row_groups[row] == row_groups[row / run * run];
    if (holds) return static_cast<int>(run);
  }
  return 1;
}

// A type of codes has as many lines as a code has bits.
template <int Bits>
void pack_unit(const uint32_t* quads, uint32_t* words) {
  constexpr int kHighBits = Bits - 4;
  constexpr uint32_t kBytes = 0x01010101;
  uint32_t lines[Bits] = {};
  for (int i = 0; i < kUnitQuads; ++i) {
    if constexpr (Bits == 8) {
      lines[i] = quads[i];
    } else {
      lines[i / 2] |= (quads[i] & 0xf * kBytes) << i % 2 * 4;
      if constexpr (kHighBits > 0)
        lines[4 + i * kHighBits / 8] |= (quads[i] >> 4 & ((1 << kHighBits) - 1) * kBytes) << i * kHighBits % 8;
    }
  }
  for (int line = 0; line < Bits; ++line) words[line * kLanes] = lines[line];
}

}  // namespace

Grouping::Grouping(Codes codes, Scales scales, std::vector<int32_t> row_groups, bool rounds_activations)
    : rounds_activations(rounds_activations), row_groups_(std::move(row_groups)) {
  require(is_extent(row_groups_.size()), "a matrix has from 1 to 2**24 rows");
  const int k = static_cast<int>(row_groups_.size());
  const auto [lowest, highest] = std::minmax_element(row_groups_.begin(), row_groups_.end());
  require(*lowest >= 0 && *highest < k, "a row's group is out of range");
  layout_ = {codes, scales, k, *highest + 1, longest_run(row_groups_), nullptr, 0, 0};
  require(layout_.run > 1 || scales == Scales::floats, "only float scales can have scattered groups");
  require(!rounds_activations || (layout_.run > 1 && codes != Codes::fp8), "this layout has no integer matmul");
  row_groups_.resize(round_up(k, kQuantBlock), row_groups_.back());
  layout_.row_groups = row_groups_.data();
  for (const Plane& plane : planes_of(layout_).planes)
    layout_.scale_bytes += size_t{kLanes} * plane.count * plane.element_bytes;
  layout_.scale_bytes = round_up(layout_.scale_bytes, kCacheLine);
  layout_.step_bytes = static_cast<unsigned>(ceil_div(panel_bytes(), ceil_div(k, kStepRows)));
}

size_t Grouping::panel_bytes() const {
  return layout_.scale_bytes + row_groups_.size() / kUnitRows * unit_lines(layout_) * kCacheLine;
}

void Grouping::check(const CodesView& view) const {
  size_t index = 0;
  for (const Plane& plane : planes_of(layout_).planes) {
    if (!plane.count) continue;
    require(index < view.planes.size() && view.planes[index].count == size_t{1} * plane.count &&
                view.planes[index].element_bytes == size_t{1} * plane.element_bytes,
            "the scales do not fit the layout");
    ++index;
  }
  require(index == view.planes.size(), "the scales do not fit the layout");
}

void Grouping::pack_column(const CodesView& view, int column, char* panel, int lane) const {
  char* scales = panel;
  for (const auto& [data, count, size] : view.planes) {
    for (size_t i = 0; i < count; ++i, scales += kLanes * size)
      std::memcpy(scales + lane * size, data + (column * count + i) * size, size);
  }
  const int k = layout_.k;
  const uint8_t* const codes = view.codes + size_t{1} * column * k;
  with_codes(layout_.codes, [&](auto format) {
    uint32_t* words = reinterpret_cast<uint32_t*>(panel + layout_.scale_bytes) + lane;
    for (int row = 0; row < k; row += kUnitRows, words += format.kLines * kLanes) {
      uint32_t quads[kUnitQuads] = {};
      // A whole unit has a copy of its own, which the compiler inlines.
      row + kUnitRows <= k ? std::memcpy(quads, codes + row, kUnitRows) : std::memcpy(quads, codes + row, k - row);
      pack_unit<decltype(format)::kLines>(quads, words);
    }
  });
}

}  // namespace samewise
