// Attention over pages. Prefill, decode, the encoder and cross-attention all run these same chains.
#pragma once

#include <math.h>

#include "kernels/tile.h"
#include "simd/math.h"

namespace samewise::SAMEWISE_SET {

SAMEWISE_INLINE int smaller(int a, int b) { return a < b ? a : b; }
SAMEWISE_INLINE int larger(int a, int b) { return a > b ? a : b; }

// T is float, or uint16_t for float16.
template <class T>
SAMEWISE_INLINE const T* keys_of(const Attention& a, int page) {
  return reinterpret_cast<const T*>(a.cache.data + a.pages[page] * a.cache.page_stride);
}

// A page's values follow its keys, and the next head's keys follow those: fetch what comes next while reading.
template <class T>
SAMEWISE_INLINE Vec load_and_fetch_next(const Attention& a, const T* from) {
  prefetch(reinterpret_cast<uintptr_t>(from) + a.cache.head_dim * kPageTokens * sizeof(float));
  if constexpr (sizeof(T) == sizeof(float)) {
    return load(from);
  } else {
    return load_half(from);
  }
}

template <class T, int Height, int Width>
SAMEWISE_FLAT void score_pages(const Attention& a, const float* queries, int page, float* scores, size_t stride) {
  const T* keys[Width];
  for (int c = 0; c < Width; ++c) keys[c] = keys_of<T>(a, page + c);
  Tile<Height, Width> tile;
  tile.clear();
  for (int d = 0; d < a.cache.head_dim; ++d) {
    tile.add(queries + d, a.cache.value_stride,
             [&](int c) { return load_and_fetch_next(a, keys[c] + d * kPageTokens); });
  }
  tile.write(scores + page * kPageTokens, stride);
}

// Turns scores into exp(score - maximum) and returns their sum. A key's lane is set by its position.
inline float soften(const Attention& a, float* scores, int first, int keys, int position, int head) {
  const float* bias = a.bias ? a.bias + (2 * head + 1) * (a.reach + kLanes) : nullptr;
  const int start = first / kLanes * kLanes;
  Vec highest = splat(-INFINITY);
  for (int key = start; key < keys; key += kLanes) {
    Vec score = load(scores + key) * splat(a.scale);
    if (bias) score = score + load(bias + larger(-a.reach - kLanes, smaller(key - position, a.reach)));
    if (keys - key < kLanes) score = first_lanes(score, keys - key, -INFINITY);
    if (key < first) score = last_lanes(score, first - key, -INFINITY);
    store(scores + key, score);
    highest = max(highest, score);
  }
  highest = splat(max_lanes(highest));
  Vec total = splat(0);
  for (int key = start; key < keys; key += kLanes) {
    const Vec weight = exp(load(scores + key) - highest);
    store(scores + key, weight);
    total = total + weight;
  }
  return sum_lanes(total);
}

template <class T, int Height, int Width>
SAMEWISE_FLAT void weigh_columns(const Attention& a, const float* weights, size_t stride, int key, int end, int column,
                                 float* sums) {
  const size_t value_stride = a.cache.value_stride;
  Tile<Height, Width> tile;
  tile.read(sums + column, value_stride);
  while (key < end) {
    const int page = key / kPageTokens, stop = smaller(end, (page + 1) * kPageTokens);
    const T* value = keys_of<T>(a, page) + a.cache.head_dim * kPageTokens + key % kPageTokens * value_stride + column;
    for (; key < stop; ++key, value += value_stride) {
      tile.add(weights + key, stride, [&](int c) { return load_and_fetch_next(a, value + c * kLanes); });
    }
  }
  tile.write(sums + column, value_stride);
}

// Calls f(Int<width>, i) for runs that cover `count` Vecs, as wide as the registers allow.
template <int Height, class F>
SAMEWISE_INLINE void in_runs(int count, F f) {
  constexpr int kWidth = tile_width(Height, 4);
  int i = 0;
  for (; i + kWidth <= count; i += kWidth) f(Int<kWidth>{}, i);
  if constexpr (kWidth > 1) {
    if (i < count) with_constant<kWidth - 1>(count - i, [&](auto width) { f(width, i); });
  }
}

// Continues the chains in `sums` over the keys from `key` to `end`.
template <class T, int Height>
void weigh_values(const Attention& a, const float* weights, size_t stride, int key, int end, float* sums) {
  in_runs<Height>(a.cache.value_stride / kLanes, [&](auto width, int i) {
    weigh_columns<T, Height, decltype(width)::value>(a, weights, stride, key, end, i * kLanes, sums);
  });
}

// Queries are numbered token by token, and head by head within a token.
template <class T, int Height>
void attend_tile(const Attention& a, int first) {
  const int head_dim = a.cache.head_dim, width = a.cache.value_stride;
  const auto token = [&](int r) { return (first + r) / a.heads; };
  const auto head = [&](int r) { return (first + r) % a.heads; };
  const auto keys = [&](int r) { return a.causal ? a.first_position + token(r) + 1 : a.keys; };
  const auto oldest = [&](int r) { return a.window ? larger(0, keys(r) - a.window) : 0; };
  const int first_page = oldest(0) / kPageTokens, pages = (keys(Height - 1) + kPageTokens - 1) / kPageTokens;
  const size_t stride = pages * kPageTokens;
  float *queries = a.scratch, *sums = queries + Height * width, *scores = sums + Height * width;

  for (int r = 0; r < Height; ++r) {
    const float* query = a.queries.data + token(r) * a.queries.stride + head(r) * head_dim;
    for (int d = 0; d < width; d += kLanes)
      store(queries + r * width + d, load(query + d)), store(sums + r * width + d, splat(0));
  }
  in_runs<Height>(pages - first_page, [&](auto run, int page) {
    score_pages<T, Height, decltype(run)::value>(a, queries, first_page + page, scores, stride);
  });
  float totals[Height];
  for (int r = 0; r < Height; ++r)
    totals[r] = soften(a, scores + r * stride, oldest(r), keys(r), a.first_position + token(r), head(r));

  // Each query takes alone the keys that not all see, since a masked slot may hold anything and 0 * NaN is not 0.
  const int shared_from = oldest(Height - 1), shared_to = larger(shared_from, keys(0));
  const auto alone = [&](int r, int from, int to) {
    if (from < to) weigh_values<T, 1>(a, scores + r * stride, stride, from, to, sums + r * width);
  };
  for (int r = 0; r < Height; ++r) alone(r, oldest(r), smaller(shared_from, keys(r)));
  weigh_values<T, Height>(a, scores, stride, shared_from, shared_to, sums);
  for (int r = 0; r < Height; ++r) {
    alone(r, shared_to, keys(r));
    float* out = a.out.data + token(r) * a.out.stride + head(r) * head_dim;
    for (int d = 0; d < head_dim; d += kLanes)
      store_up_to(out + d, head_dim - d, load(sums + r * width + d) / splat(totals[r]));
  }
}

inline void attend(const Attention& a) {
  constexpr int kMost = kTileRows < kQueryTile ? kTileRows : kQueryTile;
  const int queries = a.tokens * a.heads;
  for (int first = 0; first < queries; first += kMost) {
    with_constant<kMost>(queries - first, [&](auto height) {
      constexpr int kHeight = decltype(height)::value;
      a.cache.is_half ? attend_tile<uint16_t, kHeight>(a, first) : attend_tile<float, kHeight>(a, first);
    });
  }
}

}  // namespace samewise::SAMEWISE_SET
