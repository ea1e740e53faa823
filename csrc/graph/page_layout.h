// Where a layer's keys, values or recurrent state lie in the pool, which is an array of equal pages.
//
// The attention layers form groups, and each 16 tokens of a sequence take one page for every group:
//
//   | layer 0: head 0, head 1, ... | layer 2: head 0, head 1, ... | ... | perhaps some padding |
//
// Most models have one group. A group whose layers have a window needs only its last pages. A page table lists the
// first 16 tokens' pages for all the groups, then the next 16's, and so on.
//
// A head is its keys and then its values, as kernels/attention.h lays them out. Their type is float32 or float16,
// whatever the format of the weights. A recurrent state is float32, and takes several pages of whole heads.
#pragma once

#include <tuple>

#include "common.h"
#include "kernels/kernels.h"

namespace samewise {

// Of all a model's gated delta nets. kernels/delta_net.h has the layout of a head.
struct DeltaShape {
  int layers = 0, key_heads = 1, value_heads = 1, key_dim = 1, value_dim = 1, taps = 1;

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  size_t input_floats() const { return 2 * round_up(key_dim, kStripColumns) + round_up(value_dim, kStripColumns); }
  size_t head_floats() const {
    return (taps - 1) * input_floats() + size_t{1} * key_dim * round_up(value_dim, kStripColumns);
  }
};

struct PageLayout {
  struct Layer {
    int group, heads, head_dim, value_stride;
    size_t offset, head_floats;
  };

  // For each layer: its group, its key-value heads and their size. For each group: its window, or 0.
  PageLayout(const std::vector<std::tuple<int, int, int>>& shapes, std::vector<int> windows, bool is_half,
             DeltaShape delta = {});
  PageLayout(int layers, int heads, int head_dim, bool is_half = false);

  int groups() const { return static_cast<int>(windows.size()); }
  const Layer& layer(int index) const;
  KVHead head(float* pages, int layer, int head) const;
  float* state_head(float* pages, const int32_t* state, int layer, int head) const;

  // Whether a page table means the same to both.
  bool matches(const PageLayout& other) const {
    return page_floats == other.page_floats && windows == other.windows && state_pages == other.state_pages;
  }

  std::vector<Layer> layers;
  std::vector<int> windows;
  bool is_half;
  DeltaShape delta;
  size_t page_floats;
  int state_pages;
};

}  // namespace samewise
