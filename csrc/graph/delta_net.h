// A gated delta net over the recurrent states in the pool's pages. A task is one head of one segment's tokens.
#pragma once

#include "graph/pages.h"

namespace samewise {

struct DeltaWeights {
  std::vector<float> convolution;  // [taps][channels], and a strip more.
  std::vector<float> step_bias, log_rate;
  Activation activation;
};

struct DeltaRows {
  Rows mixed;  // All the queries, then the keys and the values.
  Rows strengths, steps, out;
};

void run_delta_net(Device& device, const PagedLayer& paged, const DeltaWeights& weights, const DeltaRows& rows);

}  // namespace samewise
