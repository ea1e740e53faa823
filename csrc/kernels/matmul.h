// Matrix products over packed panels; matrix.h describes the layout.
#pragma once

#include "kernels/matmul_int8.h"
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

template <Storage S, int Height, int Width>
SAMEWISE_FLAT void multiply_float_tile(const Product& p, const TileJob& job) {
  constexpr int kPairBytes = S == Storage::float32 ? 128 : 64;
  constexpr int kPairs = steps_per_turn(Height, Width);
  const size_t stride = p.x.stride, panel_bytes = p.panel_bytes;
  const float *x = p.x.data + job.row * stride, *const end = x + p.depth;
  const char* panel = job.panels;
  Lookahead<Width, kPairs * kPairBytes / 64> ahead(job.next, panel_bytes, job.tile, job.tiles);
  Tile<Height, Width> tile;
  tile.clear();
  const auto add_pair = [&]() {
    tile.add(x, stride, [&](int c) { return weights_of<S, 0>(panel + c * panel_bytes); });
    tile.add(x + 1, stride, [&](int c) { return weights_of<S, 1>(panel + c * panel_bytes); });
    x += 2, panel += kPairBytes;
  };
  for (const float* const stop = end - p.depth % (2 * kPairs); x != stop;) {
    ahead.advance();
    repeat<kPairs>([&](int) { add_pair(); });
  }
  if constexpr (kPairs > 1) {
    while (end - x > 1) add_pair();
  }
  if (x != end) tile.add(x, stride, [&](int c) { return weights_of<S, 0>(panel + c * panel_bytes); });
  tile.write(job.sums, kSumsStride);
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

// The members are copied first, since a store might otherwise have changed them.
inline void finish_rows(const Product& p, const float* sums, int first_row, int rows, int strip) {
  const int panels = p.gated ? 1 : 2;
  const float *const scales = p.scales, *const bias = p.bias;
  const Rows y = p.y, residual = p.residual;
  const Activation activation = p.activation;
  const bool gated = p.gated;
  for (int r = 0; r < rows; ++r) {
    const auto biased = [&](int panel) {
      const int column = strip * kStripColumns + panel * kLanes;
      Vec sum = load(sums + r * kSumsStride + panel * kLanes);
      if (scales) sum = sum * load(scales + column);
      return bias ? sum + load(bias + column) : sum;
    };
    for (int panel = 0; panel < panels; ++panel) {
      const size_t row = first_row + r, column = (strip * panels + panel) * kLanes;
      Vec value = activate(activation, biased(panel));
      if (gated) value = value * biased(1);
      if (residual.data) value = value + load(residual.data + row * residual.stride + column);
      store(y.data + row * y.stride + column, value);
    }
  }
}

// Outputs lie a row apart, where no processor looks ahead, so they are fetched while their sums are made.
SAMEWISE_INLINE void fetch_outputs(const Product& p, int first_row, int rows, int strip, int strips) {
  const int width = p.gated ? kLanes : kStripColumns;
  for (size_t row = first_row; row < size_t{1} * first_row + rows; ++row) {
    for (int column = strip * width; column < (strip + strips) * width; column += kLanes) {
      prefetch(reinterpret_cast<uintptr_t>(p.y.data + row * p.y.stride + column));
      if (p.residual.data) prefetch(reinterpret_cast<uintptr_t>(p.residual.data + row * p.residual.stride + column));
    }
  }
}

// With registers for four panels, a tile needs fewer loads for each multiply-add.
constexpr bool kPairsStrips = kAccumulators >= 24;

template <Storage S, int Strips>
void multiply_strips(const Product& p, int first_row, int rows, int strip, const char* next) {
  constexpr bool kInteger = S == Storage::int8;
  constexpr int kSums = kInteger ? kIntegerAccumulators : kAccumulators, kPanels = 2 * Strips;
  constexpr int kMostRows = (kInteger ? kIntegerTileRows : kTileRows) / Strips;
  const int tiles = (rows + kMostRows - 1) / kMostRows;
  for (int t = 0, row = first_row; t < tiles; ++t) {
    const int height = (first_row + rows - row) / (tiles - t);
    alignas(64) float sums[kMostRows * kSumsStride];
    fetch_outputs(p, row, height, strip, Strips);
    with_constant<kMostRows>(height, [&](auto fixed) {
      constexpr int kHeight = decltype(fixed)::value, kWidth = tile_width(kHeight, kPanels, kSums);
      for (int c = 0; c < kPanels; c += kWidth) {
        const TileJob job{
            row, p.panels + (2 * strip + c) * p.panel_bytes, next + c * p.panel_bytes, t, tiles, sums + c * kLanes};
        if constexpr (kInteger) {
          multiply_integer_tile<kHeight, kWidth>(p, job);
        } else {
          multiply_float_tile<S, kHeight, kWidth>(p, job);
        }
      }
    });
    for (int i = 0; i < Strips; ++i) finish_rows(p, sums + i * kStripColumns, row, height, strip + i);
    row += height;
  }
}

template <int Strips>
void multiply_as_stored(const Product& p, int first_row, int rows, int strip, const char* next) {
  switch (p.storage) {
    case Storage::float32:
      return multiply_strips<Storage::float32, Strips>(p, first_row, rows, strip, next);
    case Storage::bfloat16:
      return multiply_strips<Storage::bfloat16, Strips>(p, first_row, rows, strip, next);
    case Storage::float16:
      return multiply_strips<Storage::float16, Strips>(p, first_row, rows, strip, next);
    case Storage::int8:
      return multiply_strips<Storage::int8, Strips>(p, first_row, rows, strip, next);
  }
}

inline void multiply(const Product& p, int first_row, int rows, int strip, int strips, const char* next) {
  with_constant<kPairsStrips ? 2 : 1>(
      strips, [&](auto count) { multiply_as_stored<decltype(count)::value>(p, first_row, rows, strip, next); });
}

inline void multiply_panel(const Product& p, int row, int panel, float* y) {
  constexpr int kLead = 1024;
  const auto tile = p.storage == Storage::float32    ? multiply_float_tile<Storage::float32, 1, 1>
                    : p.storage == Storage::bfloat16 ? multiply_float_tile<Storage::bfloat16, 1, 1>
                                                     : multiply_float_tile<Storage::float16, 1, 1>;
  const char* weights = p.panels + panel * p.panel_bytes;
  tile(p, {row, weights, weights + (p.panel_bytes > kLead ? kLead : 0), 0, 1, y});
  if (p.bias) store(y, load(y) + load(p.bias + panel * kLanes));
}

}  // namespace samewise::SAMEWISE_SET
