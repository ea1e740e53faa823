// The paged KV cache: writing keys and values into it, and sharing attention over it out among the threads.
#pragma once

#include "graph/page_layout.h"
#include "runtime/device.h"

namespace samewise {

// Consecutive tokens of a batch that use one page table.
struct Segment {
  int first_token, num_tokens;  // In the batch.
  int first_position;           // In the sequence.
  const int32_t* page_table;
  int num_keys;
  // The pages of its recurrent states: the one that it starts from, unless it starts its sequence, and then one for
  // each of its last few tokens to leave behind.
  const int32_t* states = nullptr;
  int num_written_states = 0;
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
  float cap = 0;
  int block = 0;
};

// Asks how one token's heads weigh the positions of its source.
struct AttentionRead {
  int token;
  const Segment* source;
  const std::vector<std::pair<int, int>>* heads;  // Each is a layer and a head.
  float* weights;                                 // A row for each of them.
};

void write_kv(Device& device, const PagedLayer& to, Rows keys, Rows values);

// Whether each segment is one task for each head, and uses no page that another one writes to.
bool are_independent(const std::vector<Segment>& segments, int groups);

// Independent segments may bring their new keys and values. That saves a barrier, and a second trip to each last page.
void attention_over_pages(Device& device, const PagedLayer& from, const AttentionSpec& spec, Rows queries, Rows out,
                          Rows keys = {}, Rows values = {}, Rows log_totals = {});

// For those of the reads' heads that are in this layer.
void read_attention(Device& device, const PagedLayer& from, const AttentionSpec& spec, Rows queries,
                    const std::vector<AttentionRead>& reads);

}  // namespace samewise
