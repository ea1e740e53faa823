// The two thin products of an adapter, y += (x A) B. weights/lora.h packs A, the down matrix, and B, the up matrix.
//
// The first is a job of its own. The second is part of the matmul's epilogue, since it comes before the activation.
// As in the matmul, each sum is one chain in order, so a row's bits do not depend on the rows beside it.
#pragma once

#include "kernels/tile.h"

namespace samewise::SAMEWISE_SET {

template <int Height>
SAMEWISE_FLAT void low_rank_down_tile(const float* panel, int k, const float* const* x, float* const* hidden) {
  constexpr int kLeadBytes = 32 * kCacheLine;
  Tile<Vec, Height, 1> tile;
  tile.clear();
  for (int i = 0; i < k; ++i, panel += kLanes) {
    prefetch(panel, kLeadBytes);
    const Vec weights = load(panel);
    tile.for_each([&](Vec& sum, int r, int) { sum = fma_in_place(sum, splat(x[r][i]), weights); });
  }
  tile.for_each([&](Vec& sum, int r, int) { store(hidden[r], sum); });
}

// 16 columns of x A, from a panel of k Vecs. The rows are given one by one, since one adapter's lie among others'.
inline void low_rank_down(const float* panel, int k, const float* const* x, float* const* hidden, int rows) {
  constexpr int kMaxHeight = kAccumulators < 8 ? kAccumulators : 8;  // Each row's address takes a register too.
  for_each_height<kMaxHeight>(rows, [&](auto height, int first, int, int) {
    low_rank_down_tile<decltype(height)::value>(panel, k, x + first, hidden + first);
  });
}

// What a row's adapter adds to one panel of the layer's outputs.
SAMEWISE_INLINE Vec low_rank_up(const LowRankRow& row, int panel) {
  const LowRankPanel& up = row.panels[panel];
  Vec sum = splat(0);
  for (int i = 0; i < up.rank; ++i) sum = fma(splat(row.hidden[up.first + i]), load(up.weights + i * kLanes), sum);
  return sum;
}

// Each adapter's weights are read once in a step, so they come from memory. This fetches them while the sums are made.
inline void prefetch_low_rank(const LowRankRow* rows, int count, int first_panel, int panels) {
  constexpr int kRemembered = 8;
  const LowRankPanel* fetched[kRemembered];
  int num_fetched = 0;
  for (const LowRankRow* row = rows; row != rows + count && num_fetched < kRemembered; ++row) {
    bool is_new = row->panels != nullptr;
    for (int i = 0; i < num_fetched; ++i) is_new &= fetched[i] != row->panels;
    if (!is_new) continue;
    fetched[num_fetched++] = row->panels;
    for (const LowRankPanel* up = row->panels + first_panel; up != row->panels + first_panel + panels; ++up) {
      for (int i = 0; i < up->rank; ++i) prefetch_far(reinterpret_cast<uintptr_t>(up->weights + i * kLanes));
    }
  }
}

}  // namespace samewise::SAMEWISE_SET
