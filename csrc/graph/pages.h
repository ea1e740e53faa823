// The paged KV cache: writing keys and values into it, and sharing attention over it out among the threads.
//
// The pool is an array of pages. A page holds 16 tokens of one sequence, for every layer and key-value head:
//
//   | layer 0: head 0, head 1, ... | layer 1: head 0, head 1, ... | ... | perhaps one head of padding |
//
// A head is its keys and then its values, as kernels/attention.h lays them out. Their type is float32 or float16,
// whatever the format of the weights.
#pragma once

#include "runtime/device.h"

namespace samewise {

struct PageLayout {
  PageLayout(int layers, int heads, int head_dim, bool is_half = false);

  KVHead head(float* pages, int layer, int head) const;

  int layers, heads, head_dim, value_stride;
  bool is_half;
  size_t head_floats, page_floats;
};

// Consecutive tokens of a batch that use one page table.
struct Segment {
  int first_token, num_tokens;  // In the batch.
  int first_position;           // In the sequence.
  const int32_t* page_table;
  int num_keys;
};

// One layer of a set of pages, and which tokens of a batch use which of them.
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
  std::vector<float> bias;  // As in AttentionArgs, or empty.
  int max_distance;
  int window = 0;
};

void write_kv(Device& device, const PagedLayer& to, Rows keys, Rows values);

// Whether each segment is one task for each head, and uses no page that another one writes to.
bool are_independent(const std::vector<Segment>& segments);

// Independent segments may bring their new keys and values. That saves a barrier, and a second trip to each last page.
void attention_over_pages(Device& device, const PagedLayer& from, const AttentionSpec& spec, Rows queries, Rows out,
                          Rows keys = {}, Rows values = {});

}  // namespace samewise
