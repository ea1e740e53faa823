// A task is one key-value head of a block of one segment's tokens. A query's keys are never split between tasks.
#include "graph/pages.h"

namespace samewise {
namespace {

// Tokens in a task. Smaller tasks spread a long prompt over more threads, and larger ones cost less to hand out. The
// first is in whole query tiles, and the second in whole pages.
constexpr int kAttentionTokens = 4 * kQueryTile, kWriteTokens = 4 * kPageTokens;

struct HeadTask {
  const Segment* segment;
  int head, first, count;  // The tokens are counted within the segment.
};

// By segment, then head, then block, so that a thread's next task reads the same pages or the ones right after.
std::vector<HeadTask> split_into_tasks(const PagedLayer& paged, int block) {
  std::vector<HeadTask> tasks;
  tasks.reserve(paged.segments.size() * paged.layout.heads);
  for (const Segment& segment : paged.segments) {
    for (int head = 0; head < paged.layout.heads; ++head) {
      for (int first = 0; first < segment.num_tokens; first += block) {
        tasks.push_back({&segment, head, first, std::min(block, segment.num_tokens - first)});
      }
    }
  }
  return tasks;
}

Rows offset(Rows rows, size_t row, size_t column) { return {rows.data + row * rows.stride + column, rows.stride}; }

template <class T, class Convert>
void write_as(const PagedLayer& to, const HeadTask& task, Rows keys, Rows values, Convert convert) {
  const auto& [segment, head, first, count] = task;
  const KVHead cache = to.layout.head(to.pages, to.layer, head);
  const int head_dim = cache.head_dim;
  for (int i = first; i < first + count; ++i) {
    const int position = segment->first_position + i, slot = position % kPageTokens;
    T* const page = reinterpret_cast<T*>(cache.data + segment->page_table[position / kPageTokens] * cache.page_stride);
    T* const value = page + head_dim * kPageTokens + slot * cache.value_stride;
    // The key is converted in the value's place, where it lies in one piece, and moves to its column from there.
    convert(offset(keys, segment->first_token + i, head * head_dim).data, head_dim, value);
    for (int d = 0; d < head_dim; ++d) page[d * kPageTokens + slot] = value[d];
    convert(offset(values, segment->first_token + i, head * head_dim).data, head_dim, value);
  }
}

void write(const KernelSet& kernels, const PagedLayer& to, const HeadTask& task, Rows keys, Rows values) {
  if (to.layout.is_half) return write_as<uint16_t>(to, task, keys, values, kernels.round_to_half);
  write_as<float>(to, task, keys, values,
                  [](const float* from, int count, float* out) { std::copy_n(from, count, out); });
}

}  // namespace

PageLayout::PageLayout(int layers, int heads, int head_dim, bool is_half)
    : layers(layers), heads(heads), head_dim(head_dim), is_half(is_half) {
  require(is_extent(layers) && is_extent(heads) && is_extent(head_dim) && is_extent(1LL * heads * head_dim) &&
              is_extent(1LL * layers * heads * head_dim),
          "the cache's layers, heads and head size are out of range");
  value_stride = round_up(head_dim, kLanes);
  head_floats = size_t{kPageTokens} * (head_dim + value_stride) / (is_half ? 2 : 1);
  // An odd number of head-sized blocks, or the same head of every page would compete for the same cache sets.
  page_floats = (layers * heads | 1) * head_floats;
}

KVHead PageLayout::head(float* pages, int layer, int head) const {
  return {pages + (layer * heads + head) * head_floats, page_floats, head_dim, value_stride, is_half};
}

void write_kv(Device& device, const PagedLayer& to, Rows keys, Rows values) {
  const std::vector<HeadTask> tasks = split_into_tasks(to, kWriteTokens);
  device.pool.run(static_cast<int>(tasks.size()),
                  [&](int index, int) { write(device.kernels, to, tasks[index], keys, values); });
}

bool are_independent(const std::vector<Segment>& segments) {
  std::vector<int32_t> written;
  for (const Segment& s : segments) {
    if (s.num_tokens > kAttentionTokens) return false;
    written.insert(written.end(), s.page_table + s.first_position / kPageTokens,
                   s.page_table + ceil_div(s.num_keys, kPageTokens));
  }
  std::sort(written.begin(), written.end());
  const auto is_written = [&](int32_t page) { return std::binary_search(written.begin(), written.end(), page); };
  return std::adjacent_find(written.begin(), written.end()) == written.end() &&
         std::none_of(segments.begin(), segments.end(), [&](const Segment& s) {
           return std::any_of(s.page_table, s.page_table + s.first_position / kPageTokens, is_written);
         });
}

void attention_over_pages(Device& device, const PagedLayer& from, const AttentionSpec& spec, Rows queries, Rows out,
                          Rows keys, Rows values) {
  const PageLayout& layout = from.layout;
  int max_keys = 0;
  for (const Segment& segment : from.segments) {
    max_keys = std::max(max_keys, segment.num_keys);
    const double mean_keys = spec.causal ? segment.num_keys - (segment.num_tokens - 1) / 2.0 : segment.num_keys;
    device.profiler.count(2.0 * segment.num_keys * layout.heads * layout.head_dim * (layout.is_half ? 2 : 4),
                          2 * mean_keys * segment.num_tokens * spec.heads * layout.head_dim);
  }
  // In whole 4 KiB, so that no two threads write to one page of memory.
  const size_t thread_floats =
      round_up(size_t{kQueryTile} * (round_up(max_keys, kPageTokens) + 2 * layout.value_stride), 1024);

  const int group = spec.heads / layout.heads;  // Query heads for each key-value head.
  const std::vector<HeadTask> tasks = split_into_tasks(from, kAttentionTokens);
  device.run_with_scratch(static_cast<int>(tasks.size()), thread_floats, [&](int index, float* scratch) {
    const auto& [segment, head, first, count] = tasks[index];
    if (keys.data) write(device.kernels, from, tasks[index], keys, values);
    const size_t row = segment->first_token + first, first_head = head * group, column = first_head * layout.head_dim;
    const float* bias = spec.bias.empty() ? nullptr : spec.bias.data() + first_head * 2 * (spec.max_distance + kLanes);
    device.kernels.attention({offset(queries, row, column), offset(out, row, column), count, group,
                              layout.head(from.pages, from.layer, head), segment->page_table,
                              segment->first_position + first, segment->num_keys, spec.causal, spec.window, spec.scale,
                              bias, spec.max_distance, scratch});
  });
}

}  // namespace samewise
