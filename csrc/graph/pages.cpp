#include "graph/pages.h"

#include <algorithm>

#include "common.h"

namespace samewise {
namespace {

constexpr int kQueryBlock = 4 * kQueryTile;

struct Task {
  const Segment* segment;
  int head, first, rows;
};

// By segment, then head, then block, so that a thread's next task reads the same pages or the ones right after.
std::vector<Task> split_into_tasks(const PagedLayer& paged, int block) {
  std::vector<Task> tasks;
  tasks.reserve(paged.segments.size() * paged.layout.heads);
  for (const Segment& segment : paged.segments) {
    for (int head = 0; head < paged.layout.heads; ++head) {
      for (int first = 0; first < segment.rows; first += block) {
        tasks.push_back({&segment, head, first, std::min(block, segment.rows - first)});
      }
    }
  }
  return tasks;
}

Rows offset(Rows rows, size_t row, size_t column) { return {rows.data + row * rows.stride + column, rows.stride}; }

template <class T, class Convert>
void write_as(const PagedLayer& to, const Task& task, Rows keys, Rows values, Convert convert) {
  const auto& [segment, head, first, rows] = task;
  const HeadPages cache = to.layout.head(to.pages, to.layer, head);
  const int head_dim = cache.head_dim;
  for (int i = first; i < first + rows; ++i) {
    const int position = segment->first_position + i, slot = position % kPageTokens;
    T* const page = reinterpret_cast<T*>(cache.data + segment->pages[position / kPageTokens] * cache.page_stride);
    T* const row = page + head_dim * kPageTokens + slot * cache.value_stride;
    // The key is converted in the value's place, where it lies in one piece, and moves to its column from there.
    convert(offset(keys, segment->first_row + i, head * head_dim).data, head_dim, row);
    for (int d = 0; d < head_dim; ++d) page[d * kPageTokens + slot] = row[d];
    convert(offset(values, segment->first_row + i, head * head_dim).data, head_dim, row);
  }
}

void write(const KernelSet& kernels, const PagedLayer& to, const Task& task, Rows keys, Rows values) {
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

HeadPages PageLayout::head(float* pages, int layer, int head) const {
  return {pages + (layer * heads + head) * head_floats, page_floats, head_dim, value_stride, is_half};
}

void write_pages(Device& device, const PagedLayer& to, Rows keys, Rows values) {
  const std::vector<Task> tasks = split_into_tasks(to, 4 * kPageTokens);
  device.pool.run(static_cast<int>(tasks.size()),
                  [&](int index, int) { write(device.kernels, to, tasks[index], keys, values); });
}

bool are_independent(const std::vector<Segment>& segments) {
  std::vector<int32_t> written;
  for (const Segment& s : segments) {
    if (s.rows > kQueryBlock) return false;
    written.insert(written.end(), s.pages + s.first_position / kPageTokens, s.pages + ceil_div(s.keys, kPageTokens));
  }
  std::sort(written.begin(), written.end());
  const auto is_written = [&](int32_t page) { return std::binary_search(written.begin(), written.end(), page); };
  return std::adjacent_find(written.begin(), written.end()) == written.end() &&
         std::none_of(segments.begin(), segments.end(), [&](const Segment& s) {
           return std::any_of(s.pages, s.pages + s.first_position / kPageTokens, is_written);
         });
}

void attend_pages(Device& device, const PagedLayer& from, const AttentionSpec& spec, Rows queries, Rows out, Rows keys,
                  Rows values) {
  int most_keys = 0;
  for (const Segment& segment : from.segments) {
    most_keys = std::max(most_keys, segment.keys);
    const double seen = spec.causal ? segment.keys - (segment.rows - 1) / 2.0 : segment.keys;
    device.profiler.count(2.0 * segment.keys * from.layout.heads * from.layout.head_dim * (from.layout.is_half ? 2 : 4),
                          2 * seen * segment.rows * spec.heads * from.layout.head_dim);
  }
  const size_t thread_floats =
      round_up(size_t{kQueryTile} * (round_up(most_keys, kPageTokens) + 2 * from.layout.value_stride), 1024);
  float* const thread_scratch = device.scratch.hold_floats(thread_floats * device.pool.threads());

  const int group = spec.heads / from.layout.heads;
  const std::vector<Task> tasks = split_into_tasks(from, kQueryBlock);
  device.pool.run(static_cast<int>(tasks.size()), [&](int index, int thread) {
    const auto& [segment, head, first, rows] = tasks[index];
    if (keys.data) write(device.kernels, from, tasks[index], keys, values);
    const size_t row = segment->first_row + first, first_head = head * group,
                 column = first_head * from.layout.head_dim;
    const float* bias = spec.bias.empty() ? nullptr : spec.bias.data() + first_head * 2 * (spec.reach + kLanes);
    device.kernels.attend({offset(queries, row, column), offset(out, row, column), rows, group,
                           from.layout.head(from.pages, from.layer, head), segment->pages,
                           segment->first_position + first, segment->keys, spec.causal, spec.window, spec.scale, bias,
                           spec.reach, thread_scratch + thread * thread_floats});
  });
}

}  // namespace samewise
