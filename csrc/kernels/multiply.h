// Matrix products over packed panels; matrix.h describes the layout.
#pragma once

#include "kernels/integer.h"
#include "kernels/tile.h"
#include "simd/math.h"

namespace samewise::SAMEWISE_SET {

// Row k (0 or 1) of a pair of rows.
template <Storage S, int K>
SAMEWISE_INLINE Vec weights_of(const char* pair) {
  if constexpr (S == Storage::float16) return load_half(reinterpret_cast<const uint16_t*>(pair) + K * kLanes);
  const auto* words = reinterpret_cast<const float*>(pair);
  if constexpr (S == Storage::float32) return load(words + K * kLanes);
  return K == 0 ? shift_left<16>(load(words)) : bit_and(load(words), splat_bits(0xffff0000));
}

// `ahead` runs through the weights that are needed next, `ahead_step` bytes for each pair of rows of a panel.
template <Storage S, int Height, int Width>
void multiply_tile(const Product& p, const float* x, const char* panel, uintptr_t ahead, size_t ahead_step,
                   float* out) {
  constexpr size_t kPairBytes = S == Storage::float32 ? 128 : 64;
  const size_t stride = p.x.stride, panel_bytes = p.panel_bytes;
  Tile<Height, Width> tile;
  tile.clear();
  for (const float* end = x + (p.depth & ~1); x != end; x += 2, panel += kPairBytes, ahead += ahead_step) {
    SAMEWISE_UNROLL
    for (int c = 0; c < Width; ++c) {
      prefetch(ahead + c * panel_bytes);
      if constexpr (kPairBytes > 64) prefetch(ahead + c * panel_bytes + 64);
    }
    tile.add(x, stride, [&](int c) { return weights_of<S, 0>(panel + c * panel_bytes); });
    tile.add(x + 1, stride, [&](int c) { return weights_of<S, 1>(panel + c * panel_bytes); });
  }
  if (p.depth & 1) tile.add(x, stride, [&](int c) { return weights_of<S, 0>(panel + c * panel_bytes); });
  tile.write(out, kStripColumns);
}

SAMEWISE_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::relu:
      return max(splat(0), x);
    case Activation::gelu:
      return gelu_erf(x);
    case Activation::gelu_tanh:
      return gelu_tanh(x);
    case Activation::silu:
      return times_sigmoid(x, x);
    default:
      return x;
  }
}

inline void finish_rows(const Product& p, const float* sums, int first_row, int rows, int strip) {
  const int panels = p.gated ? 1 : 2;
  for (int r = 0; r < rows; ++r) {
    const auto biased = [&](int panel) {
      const int column = strip * kStripColumns + panel * kLanes;
      Vec sum = load(sums + r * kStripColumns + panel * kLanes);
      if (p.scales) sum = sum * load(p.scales + column);
      return p.bias ? sum + load(p.bias + column) : sum;
    };
    for (int panel = 0; panel < panels; ++panel) {
      const size_t row = first_row + r, column = (strip * panels + panel) * kLanes;
      Vec y = activate(p.activation, biased(panel));
      if (p.gated) y = y * biased(1);
      if (p.residual.data) y = y + load(p.residual.data + row * p.residual.stride + column);
      store(p.y.data + row * p.y.stride + column, y);
    }
  }
}

template <Storage S>
void multiply_strip(const Product& p, int first_row, int rows, int strip, const char* next) {
  constexpr bool kInteger = S == Storage::int8;
  constexpr size_t kStepBytes = S == Storage::float32 ? 128 : 64;
  constexpr int kMostRows = kInteger ? kIntegerTileRows : kTileRows;
  const char* panels = p.panels + 2 * strip * p.panel_bytes;
  const int tiles = (rows + kMostRows - 1) / kMostRows;
  // The tiles share out the fetching of the next strip, so that memory works while they compute.
  const size_t ahead_step = (kStepBytes + tiles - 1) / tiles, ahead_share = ahead_step * (p.panel_bytes / kStepBytes);
  uintptr_t ahead = reinterpret_cast<uintptr_t>(next);
  for (int t = 0, row = first_row; t < tiles; ++t, ahead += ahead_share) {
    const int height = (first_row + rows - row) / (tiles - t);
    alignas(64) float sums[kMostRows * kStripColumns];
    with_constant<kMostRows>(height, [&](auto fixed) {
      constexpr int kHeight = decltype(fixed)::value;
      constexpr int kWidth = tile_width(kHeight, 2, kInteger ? kIntegerAccumulators : kAccumulators);
      for (int c = 0; c < 2; c += kWidth) {
        const size_t offset = c * p.panel_bytes;
        if constexpr (kInteger) {
          multiply_integer_tile<kHeight, kWidth>(p, row, panels + offset, ahead + offset, ahead_step, sums + c * kLanes);
        } else {
          multiply_tile<S, kHeight, kWidth>(p, p.x.data + row * p.x.stride, panels + offset, ahead + offset, ahead_step,
                                            sums + c * kLanes);
        }
      }
    });
    finish_rows(p, sums, row, height, strip);
    row += height;
  }
}

inline void multiply(const Product& p, int first_row, int rows, int strip, const char* next) {
  switch (p.storage) {
    case Storage::float32:
      return multiply_strip<Storage::float32>(p, first_row, rows, strip, next);
    case Storage::bfloat16:
      return multiply_strip<Storage::bfloat16>(p, first_row, rows, strip, next);
    case Storage::float16:
      return multiply_strip<Storage::float16>(p, first_row, rows, strip, next);
    case Storage::int8:
      return multiply_strip<Storage::int8>(p, first_row, rows, strip, next);
  }
}

inline void multiply_panel(const Product& p, int row, int panel, float* y) {
  constexpr int kLead = 2048;
  const auto tile = p.storage == Storage::float32    ? multiply_tile<Storage::float32, 1, 1>
                    : p.storage == Storage::bfloat16 ? multiply_tile<Storage::bfloat16, 1, 1>
                                                     : multiply_tile<Storage::float16, 1, 1>;
  const char* weights = p.panels + panel * p.panel_bytes;
  tile(p, p.x.data + row * p.x.stride, weights, reinterpret_cast<uintptr_t>(weights) + kLead,
       p.storage == Storage::float32 ? 128 : 64, y);
  if (p.bias) store(y, load(y) + load(p.bias + panel * kLanes));
}

}  // namespace samewise::SAMEWISE_SET
