// A task is one key-value head of a block of one segment's tokens. Where the tasks are too few for the threads and have
// many keys, all the threads share each stage of them.
#include "graph/pages.h"

namespace samewise {
namespace {

// Tokens in a task. Smaller tasks spread a long prompt over more threads, and larger ones cost less to hand out. The
// first is in whole query blocks, and the second in whole pages.
constexpr int kAttentionTokens = kQueryBlock, kWriteTokens = 4 * kPageTokens;

struct HeadTask {
  const Segment* segment;
  int head, first, count;  // The tokens are counted within the segment.
};

// By segment, then head, then block, so that a thread's next task reads the same pages or the ones right after.
std::vector<HeadTask> split_into_tasks(const PagedLayer& paged, int block) {
  std::vector<HeadTask> tasks;
  const int heads = paged.layout.layers[paged.layer].heads;
  tasks.reserve(paged.segments.size() * heads);
  for (const Segment& segment : paged.segments) {
    for (int head = 0; head < heads; ++head) {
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
  const int32_t* const page_table = segment->page_table + to.layout.layers[to.layer].group;
  for (int i = first; i < first + count; ++i) {
    const int position = segment->first_position + i, slot = position % kPageTokens;
    const size_t number = page_table[position / kPageTokens * to.layout.windows.size()];
    T* const page = reinterpret_cast<T*>(cache.data + number * cache.page_stride);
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

// In whole 4 KiB, so that no two threads write to one page of memory.
size_t scratch_floats_for(const PageLayout::Layer& layer, int keys) {
  return round_up(size_t{kQueryBlock} * (round_up(keys, kPageTokens) + kLanes + 2 * layer.value_stride), 1024);
}

// With few tasks, some threads would idle during the last ones. Sharing them costs three more barriers.
bool should_share(const std::vector<HeadTask>& tasks, int group, int threads) {
  constexpr int kLeastKeys = 512, kEnoughTasksEach = 8;
  const int count = static_cast<int>(tasks.size());
  const auto suits = [&](const HeadTask& task) {
    return task.count * group <= kQueryBlock && task.segment->num_keys >= kLeastKeys;
  };
  return count % threads != 0 && count < kEnoughTasksEach * threads && std::all_of(tasks.begin(), tasks.end(), suits);
}

// Each task is cut into a part for each thread, and a thread takes consecutive parts.
void share_stages(Device& device, const std::vector<AttentionArgs>& tasks) {
  using Stage = AttentionStage;
  const int parts = device.pool.threads(), count = static_cast<int>(tasks.size());
  for (const AttentionArgs& args : tasks) device.kernels.attention_stage(args, Stage::prepare, 0, 1, 1);
  for (Stage stage : {Stage::score, Stage::softmax, Stage::sum_values}) {
    device.pool.run(parts, [&](int index, int) {
      const int begin = index * count, end = begin + count;
      for (int task = begin / parts; task * parts < end; ++task) {
        const int start = task * parts;
        device.kernels.attention_stage(tasks[task], stage, std::max(begin - start, 0), std::min(end - start, parts),
                                       parts);
      }
    });
  }
}

}  // namespace

void write_kv(Device& device, const PagedLayer& to, Rows keys, Rows values) {
  const std::vector<HeadTask> tasks = split_into_tasks(to, kWriteTokens);
  device.pool.run(static_cast<int>(tasks.size()),
                  [&](int index, int) { write(device.kernels, to, tasks[index], keys, values); });
}

bool are_independent(const std::vector<Segment>& segments, int groups) {
  const auto first_written = [=](const Segment& s) {
    return s.page_table + size_t{1} * s.first_position / kPageTokens * groups;
  };
  std::vector<int32_t> written;
  for (const Segment& s : segments) {
    if (s.num_tokens > kAttentionTokens) return false;
    written.insert(written.end(), first_written(s), s.page_table + ceil_div<size_t>(s.num_keys, kPageTokens) * groups);
  }
  std::sort(written.begin(), written.end());
  const auto is_written = [&](int32_t page) { return std::binary_search(written.begin(), written.end(), page); };
  return std::adjacent_find(written.begin(), written.end()) == written.end() &&
         std::none_of(segments.begin(), segments.end(),
                      [&](const Segment& s) { return std::any_of(s.page_table, first_written(s), is_written); });
}

void attention_over_pages(Device& device, const PagedLayer& from, const AttentionSpec& spec, Rows queries, Rows out,
                          Rows keys, Rows values, Rows log_totals) {
  const PageLayout& layout = from.layout;
  const PageLayout::Layer& layer = layout.layers[from.layer];
  int max_keys = 0;
  for (const Segment& segment : from.segments) {
    max_keys = std::max(max_keys, segment.num_keys);
    const double reach = spec.window ? spec.window * (spec.causal ? 1.0 : 2.0) : segment.num_keys;
    const double mean_keys = segment.num_keys - (spec.causal ? (segment.num_tokens - 1) / 2.0 : 0);
    const double read_keys = std::min<double>(segment.num_keys, reach + segment.num_tokens);
    device.profiler.count(2 * read_keys * layer.heads * layer.head_dim * (layout.is_half ? 2 : 4),
                          2 * std::min(mean_keys, reach) * segment.num_tokens * spec.heads * layer.head_dim);
  }
  const size_t scratch_floats = scratch_floats_for(layer, max_keys);

  const int group = spec.heads / layer.heads;  // Query heads for each key-value head.
  const std::vector<HeadTask> tasks = split_into_tasks(from, kAttentionTokens);
  const auto begin_task = [&](const HeadTask& task, float* scratch) -> AttentionArgs {
    const auto& [segment, head, first, count] = task;
    if (keys.data) write(device.kernels, from, task, keys, values);
    const size_t row = segment->first_token + first, first_head = head * group, column = first_head * layer.head_dim;
    const float* bias = spec.bias.empty() ? nullptr : spec.bias.data() + first_head * 2 * (spec.max_distance + kLanes);
    // clang-format off
    return {offset(queries, row, column), offset(out, row, column), count, group,
            layout.head(from.pages, from.layer, head), segment->page_table + layer.group, layout.groups(),
            segment->first_position + first, segment->num_keys, spec.causal, spec.window, spec.block, spec.scale,
            spec.cap, bias, spec.max_distance, scratch, log_totals.data ? offset(log_totals, row, first_head) : Rows{}};
    // clang-format on
  };
  if (should_share(tasks, group, device.pool.threads())) {
    float* const scratch = device.scratch.reserve_floats(tasks.size() * scratch_floats);
    std::vector<AttentionArgs> shared;
    for (const HeadTask& task : tasks) shared.push_back(begin_task(task, scratch + shared.size() * scratch_floats));
    return share_stages(device, shared);
  }
  device.run_with_scratch(static_cast<int>(tasks.size()), scratch_floats, [&](int index, float* scratch) {
    device.kernels.attention(begin_task(tasks[index], scratch));
  });
}

void read_attention(Device& device, const PagedLayer& from, const AttentionSpec& spec, Rows queries,
                    const std::vector<AttentionRead>& reads) {
  const PageLayout& layout = from.layout;
  const PageLayout::Layer& layer = layout.layers[from.layer];
  std::vector<AttentionArgs> tasks;
  int max_keys = 0;
  for (const AttentionRead& read : reads) {
    const int keys = read.source->num_keys;
    for (size_t i = 0; i < read.heads->size(); ++i) {
      const auto [its_layer, head] = (*read.heads)[i];
      if (its_layer != from.layer) continue;
      require(head >= 0 && head < spec.heads, "the layer has no such head");
      max_keys = std::max(max_keys, keys);
      // clang-format off
      tasks.push_back({offset(queries, read.token, size_t{1} * head * layer.head_dim), {read.weights + i * keys, 0}, 1, 1,
                       layout.head(from.pages, from.layer, head / (spec.heads / layer.heads)),
                       read.source->page_table + layer.group, layout.groups(), 0, keys, false, 0, 0, spec.scale,
                       spec.cap, nullptr, 0, nullptr, {}});
      // clang-format on
    }
  }
  if (tasks.empty()) return;
  device.run_with_scratch(static_cast<int>(tasks.size()), scratch_floats_for(layer, max_keys),
                          [&](int index, float* scratch) {
                            tasks[index].scratch = scratch;
                            device.kernels.attention_weights(tasks[index]);
                          });
}

}  // namespace samewise
