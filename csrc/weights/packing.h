// Between float32 and the bytes of a panel, for each format of kernels/formats.h. It is the same on every set.
#pragma once

#include "common.h"
#include "kernels/formats.h"

namespace samewise::portable {

template <class Format>
size_t count_panel_bytes(Format, int k) {
  return round_up<size_t>(k, Format::kRowMultiple) * kLanes * sizeof(typename Format::Element);
}

inline size_t count_panel_bytes(Int4Format, int k) {
  return ceil_div<size_t>(k, kQuantBlock) * Int4Format::kBlockBytes;
}

// `weights` has 16 floats for each row, and the rows are padded. The set's own pack_int4 does this for int4.
template <class Format>
void pack_panel(Format, const float* __restrict weights, int rows, char* __restrict panel) {
  constexpr int kRun = Format::kInterleave;
  auto* to = reinterpret_cast<typename Format::Element*>(panel);
  for (int row = 0; row < rows; row += kRun, weights += kRun * kLanes, to += kRun * kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < kRun; ++i) to[lane * kRun + i] = Format::pack(weights[i * kLanes + lane]);
    }
  }
}

// A column's weights in one block of rows, of which the first `count` exist. They are strided, so they are moved in
// runs of kInterleave and then converted in one piece, which the compiler vectorises.
template <class Format>
void unpack_block(Format, const char* panel, int lane, int block, int count, float* values) {
  using Element = typename Format::Element;
  constexpr int kRun = Format::kInterleave;
  const Element* const column = reinterpret_cast<const Element*>(panel) + block * kQuantBlock * kLanes + lane * kRun;
  Element piece[kQuantBlock];
  for (int i = 0; i < count; i += kRun) std::memcpy(piece + i, column + i * kLanes, kRun * sizeof *piece);
  for (int i = 0; i < count; ++i) values[i] = Format::unpack(piece[i]);
}

inline void unpack_block(Int4Format, const char* panel, int lane, int block, int count, float* values) {
  const auto word = [&](int line) {
    return read_as<uint32_t>(panel + size_t{1} * block * Int4Format::kBlockBytes + (line * kLanes + lane) * 4);
  };
  for (int i = 0; i < round_up(count, 8); ++i) {
    const int row = i / 8 * 8 + Int4Format::row_of(i % 8), nibble = word(1 + i / 8) >> i % 8 * 4 & 0xf;
    const float scale = Bfloat16Format::unpack(static_cast<uint16_t>(word(0) >> i / kInt4Group * 16));
    if (row < count) values[row] = scale * static_cast<float>(nibble - Int4Format::kZeroPoint);
  }
}

}  // namespace samewise::portable
