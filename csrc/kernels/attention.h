// Paged attention: out = softmax(scale * q K^T + bias) V. Prefill, decode, the encoder and cross-attention all run it.
//
// A page holds 16 tokens. For each layer and key-value head it has the keys, transposed, and then the values:
//
//   keys    [head_dim][16]        a Vec is one dimension of 16 tokens, so q K^T gives a page's scores in one Vec
//   values  [16][value_stride]    a Vec is 16 dimensions of one token; value_stride is head_dim in whole Vecs
//
// Both products are then register tiles (tile.h), with a query for each row. The softmax is not the online kind: it
// sees all of a query's scores, each in the lane of its position, so no sum depends on how the tokens were chunked.
//
// T is the cache's element: float, or uint16_t for float16. It does not depend on the weights' format.
#pragma once

#include <math.h>

#include "kernels/tile.h"
#include "simd/math.h"

namespace samewise::SAMEWISE_SET {

// Not std::min and std::max, which lie outside the set's namespace; kernels.h says why that matters.
SAMEWISE_INLINE int smaller(int a, int b) { return a < b ? a : b; }
SAMEWISE_INLINE int larger(int a, int b) { return a > b ? a : b; }

// Fills a float16 cache. It converts whole Vecs.
inline void round_to_half(const float* x, int count, uint16_t* y) {
  for (int i = 0; i < count; i += kLanes) store_half(y + i, load(x + i));
}

template <class T>
SAMEWISE_INLINE const T* page_keys(const AttentionArgs& args, int page) {
  return reinterpret_cast<const T*>(args.cache.data + args.page_table[page] * args.cache.page_stride);
}

// A page's values follow its keys, and the next head's keys follow those. So what lies one block of float32 keys
// further on is needed soon, by this call or the thread's next.
template <class T>
SAMEWISE_INLINE Vec load_and_prefetch(const AttentionArgs& args, const T* from) {
  prefetch(from, args.cache.head_dim * kPageTokens * sizeof(float));
  if constexpr (sizeof(T) == sizeof(float)) {
    return load(from);
  } else {
    return load_half(from);
  }
}

// q K^T, for Height queries and Width pages.
template <class T, int Height, int Width>
SAMEWISE_FLAT void qk_tile(const AttentionArgs& args, const float* queries, int page, float* scores, size_t stride) {
  const T* keys[Width];
  for (int c = 0; c < Width; ++c) keys[c] = page_keys<T>(args, page + c);
  Tile<Vec, Height, Width> tile;
  tile.clear();
  for (int d = 0; d < args.cache.head_dim; ++d) {
    tile.add_outer_product(queries + d, args.cache.value_stride,
                           [&](int c) { return load_and_prefetch(args, keys[c] + d * kPageTokens); });
  }
  tile.write(scores + page * kPageTokens, stride);
}

// Turns one query's scores for the keys from `begin` to `end` into exp(score - maximum), and returns their sum.
// Dividing by it is left to the output, which has only head_dim values.
inline float softmax_numerators(const AttentionArgs& args, float* scores, int begin, int end, int position, int head) {
  // At the head's entry for a distance of 0.
  const float* bias = args.bias ? args.bias + (2 * head + 1) * (args.max_distance + kLanes) : nullptr;
  const int aligned_begin = begin / kLanes * kLanes;
  Vec highest = splat(-INFINITY);
  for (int key = aligned_begin; key < end; key += kLanes) {
    Vec score = load(scores + key) * splat(args.scale);
    if (bias) {
      const int distance = larger(-args.max_distance - kLanes, smaller(key - position, args.max_distance));
      score = score + load(bias + distance);
    }
    if (end - key < kLanes) score = first_lanes(score, end - key, -INFINITY);
    if (key < begin) score = last_lanes(score, begin - key, -INFINITY);
    store(scores + key, score);
    highest = max(highest, score);
  }
  highest = splat(max_lanes(highest));
  Vec total = splat(0);
  for (int key = aligned_begin; key < end; key += kLanes) {
    const Vec numerator = exp(load(scores + key) - highest);
    store(scores + key, numerator);
    total = total + numerator;
  }
  return sum_lanes(total);
}

// sums += P V over the keys from `key` to `end`, for Height queries and Width Vecs of the values from `column` on.
template <class T, int Height, int Width>
SAMEWISE_FLAT void pv_tile(const AttentionArgs& args, const float* probs, size_t stride, int key, int end, int column,
                           float* sums) {
  const size_t value_stride = args.cache.value_stride;
  Tile<Vec, Height, Width> tile;
  tile.read(sums + column, value_stride);
  while (key < end) {
    const int page = key / kPageTokens, page_end = smaller(end, (page + 1) * kPageTokens);
    const T* const keys = page_keys<T>(args, page);
    const T* value = keys + args.cache.head_dim * kPageTokens + key % kPageTokens * value_stride + column;
    for (; key < page_end; ++key, value += value_stride) {
      tile.add_outer_product(probs + key, stride, [&](int c) { return load_and_prefetch(args, value + c * kLanes); });
    }
  }
  tile.write(sums + column, value_stride);
}

// Covers `count` Vecs of columns with tiles as wide as the registers allow. Calls f(width, first Vec) for each, with
// the width as a constant. Four Vecs are the values of a head of 64, and six queries of them fill AVX-512's registers.
template <int Height, class F>
SAMEWISE_INLINE void for_each_tile(int count, F f) {
  constexpr int kWidth = tile_width(Height, 4);
  int i = 0;
  for (; i + kWidth <= count; i += kWidth) f(std::integral_constant<int, kWidth>{}, i);
  if constexpr (kWidth > 1) {
    if (i < count) with_constant<kWidth - 1>(count - i, [&](auto width) { f(width, i); });
  }
}

// Continues the chains in `sums` over the keys from `begin` to `end`.
template <class T, int Height>
void add_values(const AttentionArgs& args, const float* probs, size_t stride, int begin, int end, float* sums) {
  for_each_tile<Height>(args.cache.value_stride / kLanes, [&](auto width, int i) {
    pv_tile<T, Height, decltype(width)::value>(args, probs, stride, begin, end, i * kLanes, sums);
  });
}

// All of attention for Height queries. They are numbered token by token, and head by head within a token.
template <class T, int Height>
void attention_queries(const AttentionArgs& args, int first_query) {
  const int head_dim = args.cache.head_dim, width = args.cache.value_stride;
  const auto token = [&](int r) { return (first_query + r) / args.heads; };
  const auto head = [&](int r) { return (first_query + r) % args.heads; };
  // Query r sees the keys from begin(r) to end(r). Neither decreases with r.
  const auto end = [&](int r) { return args.causal ? args.first_position + token(r) + 1 : args.num_keys; };
  const auto begin = [&](int r) { return args.window ? larger(0, end(r) - args.window) : 0; };
  const int first_page = begin(0) / kPageTokens, end_page = (end(Height - 1) + kPageTokens - 1) / kPageTokens;
  const size_t stride = end_page * kPageTokens;
  float *queries = args.scratch, *sums = queries + Height * width, *scores = sums + Height * width;

  // A tile needs its rows at one stride, which the heads of several tokens are not.
  for (int r = 0; r < Height; ++r) {
    const float* query = args.queries.data + token(r) * args.queries.stride + head(r) * head_dim;
    for (int d = 0; d < width; d += kLanes) {
      store(queries + r * width + d, load(query + d));
      store(sums + r * width + d, splat(0));
    }
  }
  for_each_tile<Height>(end_page - first_page, [&](auto pages, int page) {
    qk_tile<T, Height, decltype(pages)::value>(args, queries, first_page + page, scores, stride);
  });
  float totals[Height];
  for (int r = 0; r < Height; ++r)
    totals[r] =
        softmax_numerators(args, scores + r * stride, begin(r), end(r), args.first_position + token(r), head(r));

  // Masked keys are skipped, since their slots may hold anything and 0 * NaN is not 0. So only the keys that all the
  // queries see go through one tile. Each query adds its others alone, before and after, still in order of position.
  const int shared_begin = begin(Height - 1), shared_end = larger(shared_begin, end(0));
  const auto add_alone = [&](int r, int from, int to) {
    if (from < to) add_values<T, 1>(args, scores + r * stride, stride, from, to, sums + r * width);
  };
  for (int r = 0; r < Height; ++r) add_alone(r, begin(r), smaller(shared_begin, end(r)));
  add_values<T, Height>(args, scores, stride, shared_begin, shared_end, sums);
  for (int r = 0; r < Height; ++r) {
    add_alone(r, shared_end, end(r));
    float* out = args.out.data + token(r) * args.out.stride + head(r) * head_dim;
    for (int d = 0; d < head_dim; d += kLanes)
      store_up_to(out + d, head_dim - d, load(sums + r * width + d) / splat(totals[r]));
  }
}

inline void attention(const AttentionArgs& args) {
  constexpr int kMaxHeight = kTileRows < kQueryTile ? kTileRows : kQueryTile;
  const int queries = args.num_tokens * args.heads;
  for (int first = 0; first < queries; first += kMaxHeight) {
    with_constant<kMaxHeight>(queries - first, [&](auto height) {
      constexpr int kHeight = decltype(height)::value;
      args.cache.is_half ? attention_queries<uint16_t, kHeight>(args, first)
                         : attention_queries<float, kHeight>(args, first);
    });
  }
}

}  // namespace samewise::SAMEWISE_SET
