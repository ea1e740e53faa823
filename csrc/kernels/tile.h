// The register tile behind every product. Each output is one chain of fused multiply-adds in k order, so its bits
// depend on neither the tile's shape nor its neighbours.
#pragma once

#include <utility>

#include "kernels/kernels.h"
#include "simd/vec.h"

namespace samewise::SAMEWISE_SET {

template <int N>
struct Int {
  static constexpr int value = N;
};

template <class F, int... I>
SAMEWISE_INLINE void repeat(F f, std::integer_sequence<int, I...>) {
  (f(I), ...);
}

// Calls f(0) to f(N - 1), in straight-line code. An unrolling pragma on a loop of one turn would go to the loop around
// it.
template <int N, class F>
SAMEWISE_INLINE void repeat(F f) {
  repeat(f, std::make_integer_sequence<int, N>{});
}

// Calls f(Int<count>) for a count from 1 to Most.
template <int Most, class F>
SAMEWISE_INLINE void with_constant(int count, F f) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, f);
  }
  f(Int<Most>{});
}

// How many Vecs of columns, up to `most`, fit in registers beside each other for this many rows.
constexpr int tile_width(int rows, int most, int accumulators = kAccumulators) {
  return most == 1 || rows * most <= accumulators ? most : tile_width(rows, most / 2, accumulators);
}

// Fetches the panels that come next while a tile works, in several streams, since one does not keep the memory busy.
// The tiles that share those panels each take a part of every stream.
template <int Width, int StreamsPerPanel>
class Lookahead {
 public:
  SAMEWISE_INLINE Lookahead(const char* next, size_t panel_bytes, int tile, int tiles)
      : spacing_(panel_bytes / StreamsPerPanel),
        step_((64 + tiles - 1) / tiles),
        at_(reinterpret_cast<uintptr_t>(next) + spacing_ * tile / tiles) {}

  // Once for every StreamsPerPanel cache lines that the tile reads of each panel.
  SAMEWISE_INLINE void advance() {
    repeat<Width * StreamsPerPanel>([&](int stream) { prefetch(at_ + stream * spacing_); });
    at_ += step_;
  }

 private:
  const size_t spacing_, step_;
  uintptr_t at_;
};

// One tile's part in a product.
struct TileJob {
  int row;
  const char *panels, *next;
  int tile, tiles;
  float* sums;  // With kSumsStride floats for each row.
};

constexpr int kSumsStride = 2 * kStripColumns;

// How many cache lines of each panel a tile reads in one turn of its loop. A low one waits for memory, and wants
// streams.
constexpr int steps_per_turn(int height, int width) { return 3 * height * width <= kAccumulators + 6 ? 2 : 1; }

template <class Sum, int Height, int Width>
struct Grid {
  Sum sums[Height][Width];

  template <class F>
  SAMEWISE_INLINE void for_each(F f) {
    repeat<Height * Width>([&](int i) { f(sums[i / Width][i % Width], i / Width, i % Width); });
  }
};

template <int Height, int Width>
struct Tile : Grid<Vec, Height, Width> {
  using Grid<Vec, Height, Width>::for_each;

  SAMEWISE_INLINE void clear() {
    for_each([](Vec& sum, int, int) { sum = splat(0); });
  }
  SAMEWISE_INLINE void read(const float* from, size_t stride) {
    for_each([=](Vec& sum, int r, int c) { sum = load(from + r * stride + c * kLanes); });
  }
  SAMEWISE_INLINE void write(float* to, size_t stride) {
    for_each([=](Vec& sum, int r, int c) { store(to + r * stride + c * kLanes, sum); });
  }

  // One link of every chain: sums[r][c] += x[r * stride] * weights(c).
  template <class Weights>
  SAMEWISE_INLINE void add(const float* x, size_t stride, Weights weights) {
    Vec w[Width];
    repeat<Width>([&](int c) { w[c] = weights(c); });
    for_each([&](Vec& sum, int r, int c) { sum = accumulate(sum, splat(x[r * stride]), w[c]); });
  }
};

}  // namespace samewise::SAMEWISE_SET
