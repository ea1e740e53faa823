// Keys and values in pages of 16 tokens, and attention over them.
#pragma once

#include <vector>

#include "runtime/device.h"

namespace samewise {

// A page holds its tokens' keys and values for every layer and head.
struct PageLayout {
  PageLayout(int layers, int heads, int head_dim, bool is_half = false);

  HeadPages head(float* pages, int layer, int head) const;

  int layers, heads, head_dim, value_stride;
  bool is_half;
  size_t head_floats, page_floats;
};

// Consecutive rows of a pass that belong with one list of pages.
struct Segment {
  int first_row, rows, first_position;
  const int32_t* pages;
  int keys;
};

// One layer of a set of pages, and which rows of a pass use which of them.
struct PagedLayer {
  const PageLayout& layout;
  float* pages;
  int layer;
  const std::vector<Segment>& segments;
};

struct AttentionSpec {
  int heads;
  float scale;
  bool causal;
  std::vector<float> bias;  // As in Attention, or empty.
  int reach;
  int window = 0;
};

void write_pages(Device& device, const PagedLayer& to, Rows keys, Rows values);

// Whether each segment is short, and uses no page that another one writes to.
bool are_independent(const std::vector<Segment>& segments);

// Independent segments may bring their new keys and values. That saves a barrier, and a second trip to each last page.
void attend_pages(Device& device, const PagedLayer& from, const AttentionSpec& spec, Rows queries, Rows out,
                  Rows keys = {}, Rows values = {});

}  // namespace samewise
