// Paged attention: out = softmax(scale * q K^T + bias) V. Prefill, decode, the encoder and cross-attention all run it.
//
// A page holds 16 tokens. For each layer and key-value head it has the keys, transposed, and then the values:
//
//   keys    [head_dim][16]        a Vec is one dimension of 16 tokens, so q K^T gives a page's scores in one Vec
//   values  [16][value_stride]    a Vec is 16 dimensions of one token; value_stride is head_dim in whole Vecs
//
// Both products are then register tiles (attention_tiles.h), with a query for each row. The softmax is not the online
// kind: it sees all of a query's scores, each in the lane of its position, so no sum depends on how the tokens were
// chunked.
//
// T is the cache's element: float, or uint16_t for float16. It does not depend on the weights' format.
#pragma once

#include <math.h>

#include "kernels/attention_tiles.h"
#include "kernels/elementwise.h"

namespace samewise::SAMEWISE_SET {

// Fills a float16 cache. It converts whole Vecs.
inline void round_to_half(const float* x, int count, uint16_t* y) {
  for (int i = 0; i < count; i += kLanes) store_half(y + i, load(x + i));
}

struct Denominator {
  float maximum, total;
};

// Turns one query's scores for these keys into exp(score - maximum), with a maximum of at least `floor`. Dividing by
// their total is left to the output, which has only head_dim values.
inline Denominator softmax_numerators(const AttentionArgs& args, float* scores, Range keys, int position, int head,
                                      float floor) {
  const auto [begin, end] = keys;
  // At the head's entry for a distance of 0.
  const float* bias = args.bias ? args.bias + (2 * head + 1) * (args.max_distance + kLanes) : nullptr;
  const int aligned_begin = begin / kLanes * kLanes, max_distance = args.max_distance;
  const Vec scale = splat(args.scale);
  Vec highest = splat(floor);
  for (int key = aligned_begin; key < end; key += kLanes) {
    Vec score = load(scores + key) * scale;
    if (args.cap) score = capped(score, args.cap);
    if (bias) score = score + load(bias + larger(-max_distance - kLanes, smaller(key - position, max_distance)));
    if (end - key < kLanes) score = first_lanes(score, end - key, -INFINITY);
    if (key < begin) score = last_lanes(score, begin - key, -INFINITY);
    store(scores + key, score);
    highest = max(highest, score);
  }
  const float maximum = max_lanes(highest);
  Vec total = splat(0);
  for (int key = aligned_begin; key < end; key += kLanes) {
    const Vec numerator = exp(load(scores + key) - splat(maximum));
    store(scores + key, numerator);
    total = total + numerator;
  }
  return {maximum, sum_lanes(total)};
}

// Up to kQueryBlock queries, numbered token by token, and head by head within a token. Their tiles take turns at a few
// pages, which stay in the first-level cache meanwhile. All that one stage leaves for the next is in the scratch.
template <class T>
class QueryBlock {
 public:
  QueryBlock(const AttentionArgs& args, int first, int count)
      : args_(args),
        first_(first),
        count_(count),
        width_(args.cache.value_stride),
        pages_{args, begin(0) / kPageTokens, pages_for(end(count - 1))},
        stride_((pages_.end + 1) * kPageTokens),
        queries_(args.scratch),
        sums_(queries_ + count * width_),
        scores_(sums_ + count * width_) {}

  // A tile needs its rows at one stride, which the heads of several tokens are not.
  void prepare() const {
    for (int r = 0; r < count_; ++r) {
      const float* query = args_.queries.data + token(r) * args_.queries.stride + head(r) * args_.cache.head_dim;
      for (int d = 0; d < width_; d += kLanes) {
        store(queries_ + r * width_ + d, load(query + d));
        store(sums_ + r * width_ + d, splat(0));
      }
    }
  }

  // It is shared by pages.
  void score(Share share) const {
    const int count = pages_.end - pages_.first;
    for_each_chunk(pages_.first + share.begin_of(count), pages_.first + share.end_of(count), [&](int from, int to) {
      for_each_query_tile([&](auto height, int r) {
        const int first = larger(from, begin(r) / kPageTokens), last = smaller(to, pages_for(end(r + height - 1)));
        score_pages<T, decltype(height)::value>(pages_, queries_ + r * width_, first, last, scores(r), stride_);
      });
    });
  }

  // It is shared by queries.
  void softmax(Share share) const {
    const Rows logs = args_.log_totals;
    for (int r = share.begin_of(count_); r < share.end_of(count_); ++r) {
      float* const log_total = logs.data ? logs.data + token(r) * logs.stride + head(r) : nullptr;
      const float floor = args_.block ? *log_total : -INFINITY;
      const Denominator found = softmax_numerators(args_, scores(r), {begin(r), end(r)}, position(r), head(r), floor);
      total(r) = found.total;
      if (args_.block) {
        join_earlier_result(r, exp(splat(floor - found.maximum)));
      } else if (log_total) {
        *log_total = found.maximum + max_lanes(log(splat(found.total)));
      }
    }
  }

  // It is shared by columns, since each output is one chain over the keys.
  //
  // Masked keys are skipped, since their slots may hold anything and 0 * NaN is not 0. So only the keys that all of a
  // tile's queries see go through it. Each query adds its others alone, before and after, still in order of position.
  void sum_values(Share share) const {
    const Range columns{share.begin_of(width_ / kLanes), share.end_of(width_ / kLanes)};
    const auto add = [&](auto height, int r, int from, int to) {
      if (from < to)
        add_values<T, decltype(height)::value>(pages_, scores(r), stride_, {from, to}, columns, sums_ + r * width_);
    };
    const auto common = [&](int r, int height) {
      return Range{begin(r + height - 1), larger(begin(r + height - 1), end(r))};
    };
    constexpr std::integral_constant<int, 1> alone;
    if (args_.window) {
      for_each_query_tile([&](int height, int first) {
        for (int r = first; r < first + height; ++r)
          add(alone, r, begin(r), smaller(common(first, height).begin, end(r)));
      });
    }
    for_each_chunk(pages_.first, pages_.end, [&](int from, int to) {
      for_each_query_tile([&](auto height, int r) {
        const Range keys = common(r, height);
        add(height, r, larger(keys.begin, from * kPageTokens), smaller(keys.end, to * kPageTokens));
      });
    });
    for_each_query_tile([&](int height, int first) {
      const int rest = common(first, height).end;
      for (int r = first; r < first + height; ++r) {
        add(alone, r, rest, end(r));
        write_output(r, columns);
      }
    });
  }

  // After the softmax, in place of the sum of the values.
  void write_weights(int r, float* out) const {
    for (int key = begin(r); key < end(r); ++key) out[key] = scores(r)[key] / total(r);
  }

 private:
  static constexpr int kMaxHeight = kTileRows < kQueryTile ? kTileRows : kQueryTile;

  static int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }
  int token(int r) const { return (first_ + r) / args_.heads; }
  int head(int r) const { return (first_ + r) % args_.heads; }
  int position(int r) const {
    const int own = args_.first_position + token(r);
    return args_.block ? smaller(own / args_.block, args_.num_keys - 1) : own;
  }
  // Query r sees the keys from begin(r) to end(r). Neither decreases with r.
  int end(int r) const {
    if (args_.causal) return position(r) + 1;
    return args_.window ? smaller(args_.num_keys, position(r) + args_.window) : args_.num_keys;
  }
  int begin(int r) const { return args_.window ? larger(0, position(r) + 1 - args_.window) : 0; }
  float* output(int r) const { return args_.out.data + token(r) * args_.out.stride + head(r) * args_.cache.head_dim; }
  float* scores(int r) const { return scores_ + r * stride_; }
  float& total(int r) const { return scores(r)[stride_ - 1]; }

  // Calls f(first page, end page). A lone tile has no one to take turns with.
  template <class F>
  SAMEWISE_INLINE void for_each_chunk(int first, int end, F f) const {
    const int step = count_ <= kMaxHeight ? end - first : kChunkPages;
    for (int page = first; page < end; page += step) f(page, smaller(end, page + step));
  }

  // Calls f(height, first query), with the height as a constant.
  template <class F>
  SAMEWISE_INLINE void for_each_query_tile(F f) const {
    for (int r = 0; r < count_; r += kMaxHeight) with_constant<kMaxHeight>(count_ - r, [&](auto n) { f(n, r); });
  }

  // It counts as one more key, whose numerator is `weight` and whose value is the output so far.
  void join_earlier_result(int r, Vec weight) const {
    const float share = max_lanes(weight), *const out = output(r);
    total(r) += share;
    for (int d = 0; d < args_.cache.head_dim; ++d) sums_[r * width_ + d] = out[d] * share;
  }

  void write_output(int r, Range columns) const {
    const int head_dim = args_.cache.head_dim;
    float* const out = output(r);
    for (int d = columns.begin * kLanes; d < columns.end * kLanes; d += kLanes)
      store_up_to(out + d, head_dim - d, load(sums_ + r * width_ + d) / splat(total(r)));
  }

  const AttentionArgs& args_;
  const int first_, count_, width_;
  const PageRange<T> pages_;
  const size_t stride_;  // Of the scores. One more Vec keeps the rows off each other's cache sets, and holds a total.
  float *const queries_, *const sums_, *const scores_;
};

template <class F>
SAMEWISE_INLINE void with_block(const AttentionArgs& args, int first, int count, F f) {
  args.cache.is_half ? f(QueryBlock<uint16_t>(args, first, count)) : f(QueryBlock<float>(args, first, count));
}

// Parts `begin` to `end` of one stage, for at most kQueryBlock queries. The threads that share it use one scratch.
inline void attention_stage(const AttentionArgs& args, AttentionStage stage, int begin, int end, int parts) {
  with_block(args, 0, args.num_tokens * args.heads, [&](const auto& block) {
    const Share share{begin, end, parts};
    if (stage == AttentionStage::prepare) block.prepare();
    if (stage == AttentionStage::score) block.score(share);
    if (stage == AttentionStage::softmax) block.softmax(share);
    if (stage == AttentionStage::sum_values) block.sum_values(share);
  });
}

constexpr Share kAll{0, 1, 1};

// Of one query: its weight for each key goes to `out`.
inline void attention_weights(const AttentionArgs& args) {
  with_block(args, 0, 1, [&](const auto& block) {
    block.prepare();
    block.score(kAll);
    block.softmax(kAll);
    block.write_weights(0, args.out.data);
  });
}

inline void attention(const AttentionArgs& args) {
  const int queries = args.num_tokens * args.heads;
  for (int first = 0; first < queries; first += kQueryBlock) {
    with_block(args, first, smaller(kQueryBlock, queries - first), [&](const auto& block) {
      block.prepare();
      block.score(kAll);
      block.softmax(kAll);
      block.sum_values(kAll);
    });
  }
}

}  // namespace samewise::SAMEWISE_SET
