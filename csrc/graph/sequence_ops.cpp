// The operations of a Graph that mix the tokens of a sequence: attention, its cache, convolutions and the delta net.
#include "graph/delta_net.h"
#include "graph/graph.h"

namespace samewise {
namespace {

// Extends each head's bias by a Vec on both sides, so that the kernel clamps once per load.
AttentionSpec make_spec(int heads, const Scoring& scoring, bool causal, int window) {
  const Graph::Floats& bias = scoring.bias;
  AttentionSpec spec{heads, scoring.scale, causal, {}, 0, window, scoring.cap};
  if (bias.empty()) return spec;
  const size_t per_head = bias.size() / heads;
  require(is_extent(bias.size()) && per_head * heads == bias.size() && per_head % 2 == 1,
          "the bias needs an odd number of values per head");
  const int limit = spec.max_distance = static_cast<int>(per_head / 2);
  for (int head = 0; head < heads; ++head) {
    const float* const centre = &bias[head * per_head + limit];
    for (int i = -limit - kLanes; i < limit + kLanes; ++i) spec.bias.push_back(centre[std::clamp(i, -limit, limit)]);
  }
  return spec;
}

// Two multiply-adds for each column and key, which with the softmax take about as long as three of a matmul's.
Work attention_work(int width) { return {0, 3.0 * width}; }

// The sources that have a whole block, with a key for each.
std::vector<Segment> by_blocks(const std::vector<Segment>& sources, int block) {
  std::vector<Segment> segments;
  for (Segment segment : sources) {
    if ((segment.num_keys /= block)) segments.push_back(segment);
  }
  return segments;
}

bool is_whole(const Segment& source) { return source.num_tokens == source.num_keys; }

}  // namespace

void Graph::write_cache(int layer, int keys, int values) {
  const PageLayout::Layer& shape = layout.layer(layer);
  require(width(keys) == shape.heads * shape.head_dim && width(values) == width(keys),
          "keys and values do not fit the cache");
  require(!finished_, "the graph is finished");
  record_write();
  write_ = {layer, keys, values};
}

void Graph::record_write() {
  if (const auto write = std::exchange(write_, {})) {
    record("cache write", {write->keys, write->values}, [=](const ForwardBatch& batch) {
      write_kv(*device, {layout, batch.pages, write->layer, batch.own}, rows_of(write->keys), rows_of(write->values));
    });
    effects_end_ = nodes_.size();
  }
}

int Graph::paged_attention(int queries, int layer, Keys keys, const Scoring& scoring) {
  const PageLayout::Layer& shape = layout.layer(layer);
  require(width(queries) % (shape.heads * shape.head_dim) == 0, "the queries do not fit the cache's heads");
  const bool is_own = keys == Keys::own;
  const int window = is_own ? layout.windows[shape.group] : 0;
  const AttentionSpec spec = make_spec(width(queries) / shape.head_dim, scoring, is_own, window);
  // A pending write of these very keys becomes part of the attention, which can often do it on the way.
  if (!is_own || (write_ && write_->layer != layer)) record_write();
  const CacheWrite write = std::exchange(write_, {}).value_or(CacheWrite{});
  const int y = add_value(width(queries));
  const auto attend = [=](const ForwardBatch& batch) {
    const PagedLayer paged{layout, batch.pages, layer, is_own ? batch.own : batch.source};
    Rows new_keys = rows_of(write.keys), new_values = rows_of(write.values);
    if (write.keys && !batch.is_independent) write_kv(*device, paged, std::exchange(new_keys, {}), new_values);
    attention_over_pages(*device, paged, spec, rows_of(queries), rows_of(y), new_keys, new_values);
    if (!is_own) read_attention(*device, paged, spec, rows_of(queries), batch.attention_reads);
  };
  record(is_own ? "attention" : "cross-attention", {queries, write.keys, write.values}, attend,
         is_own ? attention_work(width(queries)) : Work{});
  if (write.keys) effects_end_ = nodes_.size();
  return y;
}

// Calls f(layer) with pages for each source's keys and values, which last until the next ones are written.
template <class F>
void Graph::with_local_pages(std::vector<Segment> segments, const PageLayout& local, F f) {
  size_t num_pages = 0;
  for (const Segment& own : segments) num_pages += ceil_div(own.num_keys, kPageTokens);
  std::vector<int32_t> page_table(num_pages);
  std::iota(page_table.begin(), page_table.end(), 0);
  const int32_t* next = page_table.data();
  for (Segment& segment : segments) {
    segment.page_table = next;
    next += ceil_div(segment.num_keys, kPageTokens);
  }
  if (num_pages)
    f(PagedLayer{local, workspace_->local_pages.reserve_floats(num_pages * local.page_floats), 0, segments});
}

void Graph::attend_within(int queries, int keys, int values, int y, std::optional<int> log_totals, AttentionSpec spec) {
  const int head_dim = width(queries) / spec.heads, block = std::max(spec.block, 1);
  require(width(keys) % head_dim == 0 && width(queries) % width(keys) == 0 && width(values) == width(keys),
          "queries, keys and values do not fit the heads");
  const PageLayout local(1, width(keys) / head_dim, head_dim);
  record("attention", {keys, values}, [=](const ForwardBatch& batch) {
    require(std::all_of(batch.own.begin(), batch.own.end(), is_whole), "an encoder needs whole sources");
    std::vector<Segment> written = by_blocks(batch.own, block);
    for (Segment& segment : written) segment.num_tokens = segment.num_keys;
    with_local_pages(std::move(written), local,
                     [&](const PagedLayer& paged) { write_kv(*device, paged, rows_of(keys), rows_of(values)); });
  });
  const auto attend = [=](const ForwardBatch& batch) {
    with_local_pages(by_blocks(batch.own, block), local, [&](const PagedLayer& paged) {
      attention_over_pages(*device, paged, spec, rows_of(queries), rows_of(y), {}, {}, rows_of(log_totals));
    });
  };
  const double per_key = attention_work(width(queries)).per_key;
  record("attention", {queries, y, log_totals}, attend,
         spec.window ? Work{2 * per_key * spec.window, 0} : Work{0, per_key / block});
}

int Graph::encoder_attention(int queries, int keys, int values, int heads, const Scoring& scoring, int window,
                             const std::optional<GlobalKeys>& globals) {
  require(heads > 0 && width(queries) % heads == 0 && (!window || is_extent(window)) &&
              (!globals || is_extent(globals->block)),
          "the heads, the window or the block is out of range");
  const int y = add_value(width(queries));
  const std::optional<int> log_totals = globals ? std::optional(add_value(heads)) : std::nullopt;
  attend_within(queries, keys, values, y, log_totals, make_spec(heads, scoring, false, window));
  if (globals) {
    AttentionSpec spec = make_spec(heads, {scoring.scale, scoring.cap, globals->bias}, false, 0);
    spec.block = globals->block;
    attend_within(queries, globals->keys, globals->values, y, log_totals, std::move(spec));
  }
  return y;
}

int Graph::block_sums(int x, int block) {
  require(is_extent(block), "the block is out of range");
  const int count = width(x), y = add_value(count);
  record("block sums", {x}, [=](const ForwardBatch& batch) {
    for (const Segment& source : batch.own) {
      const int blocks = source.num_tokens / block;
      device->for_each_row(source.num_tokens, [&](int index) {
        float* const sums = row_of(y, source.first_token + index);
        std::fill_n(sums, count, 0.0f);
        if (index >= blocks) return;
        for (int i = index * block; i < (index + 1 < blocks ? (index + 1) * block : source.num_tokens); ++i)
          std::transform(sums, sums + count, row_of(x, source.first_token + i), sums, std::plus<>());
      });
    }
  });
  return y;
}

int Graph::stack_taps(const std::vector<std::pair<int, int>>& taps) {
  require(!taps.empty() && is_extent(1LL * taps.size() * width(taps[0].first)), "the taps are too few or too many");
  const int channels = width(taps[0].first), count = static_cast<int>(taps.size());
  std::vector<std::optional<int>> used;
  for (const auto& [x, distance] : taps) {
    require(width(x) == channels && distance >= -kMaxExtent && distance <= kMaxExtent, "the taps do not fit together");
    used.push_back(x);
  }
  const int y = add_value(count * channels);
  record("taps", used, [=](const ForwardBatch& batch) {
    for (const Segment& source : batch.own) {
      device->for_each_row(source.num_tokens, [&](int index) {
        float* const out = row_of(y, source.first_token + index);
        for (int tap = 0; tap < count; ++tap) {
          const int other = index + taps[tap].second;
          const bool is_inside = other >= 0 && other < source.num_tokens;
          const float* const from = is_inside ? row_of(taps[tap].first, source.first_token + other) : nullptr;
          for (int c = 0; c < channels; ++c) out[c * count + tap] = from ? from[c] : 0;
        }
      });
    }
  });
  return y;
}

int Graph::delta_net(int mixed, int strengths, int steps, int layer, Floats convolution, Floats step_bias,
                     Floats log_rate, Activation activation) {
  const DeltaShape& shape = layout.delta;
  const size_t heads = shape.value_heads;
  require(layer >= 0 && layer < shape.layers && width(mixed) == shape.channels() &&
              width(strengths) == shape.value_heads && width(steps) == shape.value_heads &&
              convolution.size() == size_t{1} * shape.taps * shape.channels() && step_bias.size() == heads &&
              log_rate.size() == heads,
          "the delta net does not fit the recurrent state");
  convolution.resize(convolution.size() + kStripColumns);
  const DeltaWeights weights{std::move(convolution), std::move(step_bias), std::move(log_rate), activation};
  const int y = add_value(shape.value_heads * shape.value_dim);
  const auto run = [=](const ForwardBatch& batch) {
    run_delta_net(*device, {layout, batch.pages, layer, batch.own}, weights,
                  {rows_of(mixed), rows_of(strengths), rows_of(steps), rows_of(y)});
  };
  record("delta net", {mixed, strengths, steps}, run, {8.0 * width(y) * shape.key_dim, 0});
  effects_end_ = nodes_.size();
  return y;
}

}  // namespace samewise
