// The two products of attention, as register tiles (tile.h) over pages. attention.h has the layout of a page.
#pragma once

#include "kernels/tile.h"

namespace samewise::SAMEWISE_SET {

struct Range {
  int begin, end;
};

// Consecutive parts of something that is cut into `parts` equal ones.
struct Share {
  int begin, end, parts;

  int begin_of(int count) const { return static_cast<int>(1LL * count * begin / parts); }
  int end_of(int count) const { return static_cast<int>(1LL * count * end / parts); }
};

// The keys of four pages fill AVX-512's tile, and for a head of 64 take half of a first-level cache. Narrower tiles go
// through a chunk's values in several turns, and were quicker with two.
constexpr int kLeadPages = 4, kChunkPages = tile_width(kQueryTile, 4) == 4 ? 4 : 2;

// The pages that some queries read: all their keys, and then all their values.
template <class T>
struct PageRange {
  const AttentionArgs& args;
  int first, end;

  SAMEWISE_INLINE const T* keys(int page) const {
    const size_t number = args.page_table[size_t{1} * page * args.table_stride];
    return reinterpret_cast<const T*>(args.cache.data + number * args.cache.page_stride);
  }
  SAMEWISE_INLINE const T* values(int page) const { return keys(page) + key_elements(); }

  // Pages lie anywhere, so no processor sees them coming. This is how many bytes further on than a page's keys, or its
  // values, those lie that are read a few pages later. After the last keys come the first values, and after the last
  // values the next head's keys, which the thread's next call will probably read.
  SAMEWISE_INLINE size_t lead(int page) const {
    const int next = page + smaller(kLeadPages, end - first);
    return ((next < end ? keys(next) : values(next - end + first)) - keys(page)) * sizeof(T);
  }

  SAMEWISE_INLINE int key_elements() const { return args.cache.head_dim * kPageTokens; }
};

template <class T>
SAMEWISE_INLINE Vec load_and_prefetch(const T* from, size_t lead) {
  prefetch_far(reinterpret_cast<uintptr_t>(from) + lead);
  if constexpr (sizeof(T) == sizeof(float)) {
    return load(from);
  } else {
    return load_half(from);
  }
}

// q K^T, for Height queries and Width pages.
template <class T, int Height, int Width>
SAMEWISE_FLAT void qk_tile(const PageRange<T>& pages, const float* queries, int page, float* scores, size_t stride) {
  const int head_dim = pages.args.cache.head_dim, query_stride = pages.args.cache.value_stride;
  const T* keys[Width];
  size_t leads[Width];
  for (int c = 0; c < Width; ++c) keys[c] = pages.keys(page + c), leads[c] = pages.lead(page + c);
  Tile<Vec, Height, Width> tile;
  tile.clear();
  for (int d = 0; d < head_dim; ++d) {
    tile.add_outer_product(queries + d, query_stride,
                           [&](int c) { return load_and_prefetch(keys[c] + d * kPageTokens, leads[c]); });
  }
  tile.write(scores + page * kPageTokens, stride);
}

// sums += P V over these keys, for Height queries and Width Vecs of the values from `column` on.
template <class T, int Height, int Width>
SAMEWISE_FLAT void pv_tile(const PageRange<T>& pages, const float* probs, size_t stride, Range keys, int column,
                           float* sums) {
  const size_t value_stride = pages.args.cache.value_stride;
  Tile<Vec, Height, Width> tile;
  tile.read(sums + column, value_stride);
  for (int key = keys.begin; key < keys.end;) {
    const int page = key / kPageTokens, page_end = smaller(keys.end, (page + 1) * kPageTokens);
    const T* value = pages.values(page) + key % kPageTokens * value_stride + column;
    for (const size_t lead = pages.lead(page); key < page_end; ++key, value += value_stride) {
      tile.add_outer_product(probs + key, stride, [&](int c) { return load_and_prefetch(value + c * kLanes, lead); });
    }
  }
  tile.write(sums + column, value_stride);
}

// Covers a range of Vecs with tiles as wide as the registers allow. Calls f(width, first Vec) for each, with the width
// as a constant. Four Vecs are the values of a head of 64, and six queries of them fill AVX-512's registers.
template <int Height, class F>
SAMEWISE_INLINE void for_each_tile(Range vecs, F f) {
  constexpr int kWidth = tile_width(Height, 4);
  int i = vecs.begin;
  for (; i + kWidth <= vecs.end; i += kWidth) f(std::integral_constant<int, kWidth>{}, i);
  if constexpr (kWidth > 1) {
    if (i < vecs.end) with_constant<kWidth - 1>(vecs.end - i, [&](auto width) { f(width, i); });
  }
}

template <class T, int Height>
void score_pages(const PageRange<T>& pages, const float* queries, int first, int end, float* scores, size_t stride) {
  for_each_tile<Height>({first, end}, [&](auto width, int page) {
    qk_tile<T, Height, decltype(width)::value>(pages, queries, page, scores, stride);
  });
}

// Continues the chains in these Vecs of `sums` over these keys.
template <class T, int Height>
void add_values(const PageRange<T>& pages, const float* probs, size_t stride, Range keys, Range vecs, float* sums) {
  for_each_tile<Height>(vecs, [&](auto width, int i) {
    pv_tile<T, Height, decltype(width)::value>(pages, probs, stride, keys, i * kLanes, sums);
  });
}

}  // namespace samewise::SAMEWISE_SET
