// The register tile: the micro-kernel behind every matmul, and behind both products of attention.
//
// A tile keeps Height x Width Vecs of sums in registers while it walks along k. Each step loads Width Vecs of one row
// of the weights, broadcasts one activation from each of Height rows, and adds their outer product:
//
//                 w[0]        w[1]         <- weights of row k, 16 columns each
//   x[0][k]  ->   sums[0][0]  sums[0][1]
//   x[1][k]  ->   sums[1][0]  sums[1][1]
//
// So each output is one chain of fused multiply-adds in order of k, in a lane of its own. Its bits depend on neither
// the tile's shape nor its neighbours, which is why a result is the same in any batch and on any instruction set.
#pragma once

#include <utility>

#include "kernels/kernels.h"
#include "simd/vec.h"

namespace samewise::SAMEWISE_SET {

constexpr int kCacheLine = 64;

// Not std::min and std::max, which lie outside the set's namespace; kernels.h says why that matters.
SAMEWISE_INLINE int smaller(int a, int b) { return a < b ? a : b; }
SAMEWISE_INLINE int larger(int a, int b) { return a > b ? a : b; }

// Sums stay in registers only if every index is known at compile time. The next three helpers see to that.

template <class F, int... I>
SAMEWISE_INLINE void unroll(F f, std::integer_sequence<int, I...>) {
  (f(I), ...);
}

// Calls f(0) to f(N - 1), in straight-line code. A pragma would not do: on a loop of one iteration, it would unroll
// the loop around it.
template <int N, class F>
SAMEWISE_INLINE void unroll(F f) {
  unroll(f, std::make_integer_sequence<int, N>{});
}

// Turns a count from 1 to Max into a compile-time constant, which f reads as decltype(argument)::value.
template <int Max, class F>
SAMEWISE_INLINE void with_constant(int count, F f) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, f);
  }
  f(std::integral_constant<int, Max>{});
}

// Cuts rows into tiles, and calls f(height, first row, index, number of tiles) for each, with the height as a constant.
// The heights are even, since a last tile of a row or two would have too few chains to hide their latency.
template <int MaxHeight, class F>
SAMEWISE_INLINE void for_each_height(int rows, F f) {
  const int num_tiles = (rows + MaxHeight - 1) / MaxHeight;
  for (int index = 0, row = 0; index < num_tiles; ++index) {
    const int height = (rows - row) / (num_tiles - index);
    with_constant<MaxHeight>(height, [&](auto constant) { f(constant, row, index, num_tiles); });
    row += height;
  }
}

// The widest tile of this height whose sums fit in registers: `max_width` Vecs, or a half or a quarter of that.
constexpr int tile_width(int height, int max_width, int accumulators = kAccumulators) {
  const bool fits = height * max_width <= accumulators;
  return fits || max_width == 1 ? max_width : tile_width(height, max_width / 2, accumulators);
}

// GCC leaves a tile in memory if it is used in a lambda within another lambda.
template <class Sum, int Height, int Width>
struct Tile {
  Sum sums[Height][Width];

  // Calls f(sum, r, c) for each sum.
  template <class F>
  SAMEWISE_INLINE void for_each(F f) {
    unroll<Height * Width>([&](int i) {
      const int r = i / Width, c = i % Width;
      f(sums[r][c], r, c);
    });
  }

  // The rest are for sums of floats.

  SAMEWISE_INLINE void clear() {
    for_each([](Vec& sum, int, int) { sum = splat(0); });
  }
  SAMEWISE_INLINE void read(const float* from, size_t stride) {
    for_each([=](Vec& sum, int r, int c) { sum = load(from + r * stride + c * kLanes); });
  }
  SAMEWISE_INLINE void write(float* to, size_t stride) {
    for_each([=](Vec& sum, int r, int c) { store(to + r * stride + c * kLanes, sum); });
  }

  // One step along k: sums[r][c] += x[r * stride] * load_weights(c).
  template <class LoadWeights>
  SAMEWISE_INLINE void add_outer_product(const float* x, size_t stride, LoadWeights load_weights) {
    Vec w[Width];
    unroll<Width>([&](int c) { w[c] = load_weights(c); });
    for_each([&](Vec& sum, int r, int c) { sum = fma_in_place(sum, splat(x[r * stride]), w[c]); });
  }
};

// One tile's part in a matmul. The tiles of a call take different rows through the same panels.
struct TileArgs {
  int first_row;
  const char* panels;
  const char* next_panels;  // What the thread will probably need after these.
  int index, num_tiles;
  float* sums;  // The result, with kSumsStride floats for each row.
};

// Room for the widest tile, which is two strips.
constexpr int kSumsStride = 2 * kStripColumns;

// How often a matmul's loop is unrolled, which also multiplies its prefetch streams. A small tile does little
// arithmetic for each weight and waits for memory, so it gets twice the streams. A large one is busy with arithmetic,
// and would only get a longer loop. The threshold was found by timing: 4 sums on AVX2, and 10 on AVX-512.
constexpr int unroll_factor(int height, int width) {
  constexpr int kMaxSmallTile = kAccumulators / 3 + 2;
  return height * width <= kMaxSmallTile ? 2 : 1;
}

// Fetches the next panels while the tiles work on these, so that reading memory overlaps with arithmetic.
//
// One sequential stream does not keep the memory busy, so each panel is fetched as several. The tiles share the work
// evenly: each takes its part of every stream.
//
//   a next panel, with 2 streams and 3 tiles:   | tile 0 | tile 1 | tile 2 | tile 0 | tile 1 | tile 2 |
//                                               |<------- stream 0 ------->|<------- stream 1 ------->|
template <int Width, int StreamsPerPanel>
class Prefetcher {
 public:
  // `pace` is how many bytes of each stream the tiles together fetch in one call of `advance`.
  SAMEWISE_INLINE Prefetcher(const TileArgs& tile, size_t panel_bytes, unsigned pace = kCacheLine)
      : stream_bytes_(panel_bytes / StreamsPerPanel),
        step_((pace + tile.num_tiles - 1) / tile.num_tiles),
        address_(reinterpret_cast<uintptr_t>(tile.next_panels) + stream_bytes_ * tile.index / tile.num_tiles) {}

  // At the usual pace, call it once for every StreamsPerPanel cache lines that the tile reads of each panel.
  SAMEWISE_INLINE void advance() {
    unroll<Width * StreamsPerPanel>([&](int stream) { prefetch_far(address_ + stream * stream_bytes_); });
    address_ += step_;
  }

 private:
  const size_t stream_bytes_, step_;
  uintptr_t address_;
};

}  // namespace samewise::SAMEWISE_SET
