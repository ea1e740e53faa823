#include "graph/page_layout.h"

namespace samewise {

PageLayout::PageLayout(const std::vector<std::tuple<int, int, int>>& shapes, std::vector<int> group_windows,
                       bool is_half, DeltaShape delta)
    : windows(std::move(group_windows)), is_half(is_half), delta(delta) {
  require(!shapes.empty() && std::all_of(windows.begin(), windows.end(), [](int w) { return !w || is_extent(w); }),
          "the cache needs layers, and windows from 0 to 2**24");
  std::vector<size_t> filled(windows.size());
  long long width = 0;
  for (const auto& [group, heads, head_dim] : shapes) {
    require(group >= 0 && group < groups() && is_extent(heads) && is_extent(head_dim) &&
                is_extent(width += 1LL * heads * head_dim),
            "the cache's layers, heads and head size are out of range");
    const int value_stride = round_up(head_dim, kLanes);
    const size_t head_floats = size_t{kPageTokens} * (head_dim + value_stride) / (is_half ? 2 : 1);
    layers.push_back({group, heads, head_dim, value_stride, filled[group], head_floats});
    filled[group] += heads * head_floats;
  }
  page_floats = *std::max_element(filled.begin(), filled.end());
  // An odd number of head-sized blocks, or the same head of every page would compete for the same cache sets.
  if (page_floats % (2 * layers[0].head_floats) == 0) page_floats += layers[0].head_floats;

  constexpr int kMost = 4096;
  for (int size : {delta.layers ? delta.layers : 1, delta.key_heads, delta.value_heads, delta.key_dim, delta.value_dim,
                   delta.taps})
    require(size > 0 && size <= kMost, "the recurrent state's sizes are out of range");
  require(delta.value_heads % delta.key_heads == 0, "the recurrent state's heads do not divide");
  if (delta.layers) page_floats = std::max(page_floats, delta.head_floats());
  const auto heads_per_page = static_cast<int>(std::clamp<size_t>(page_floats / delta.head_floats(), 1, kMaxExtent));
  state_pages = ceil_div(delta.layers * delta.value_heads, heads_per_page);
}

PageLayout::PageLayout(int layers, int heads, int head_dim, bool is_half)
    : PageLayout(std::vector(is_extent(layers) ? layers : 0, std::tuple(0, heads, head_dim)), {0}, is_half) {}

const PageLayout::Layer& PageLayout::layer(int index) const {
  require(index >= 0 && static_cast<size_t>(index) < layers.size(), "the cache has no such layer");
  return layers[index];
}

KVHead PageLayout::head(float* pages, int layer, int head) const {
  const Layer& own = layers[layer];
  return {pages + own.offset + head * own.head_floats, page_floats, own.head_dim, own.value_stride, is_half};
}

float* PageLayout::state_head(float* pages, const int32_t* state, int layer, int head) const {
  const size_t index = layer * delta.value_heads + head, heads_per_page = page_floats / delta.head_floats();
  return pages + state[index / heads_per_page] * page_floats + index % heads_per_page * delta.head_floats();
}

}  // namespace samewise
