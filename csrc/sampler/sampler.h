// From a row of logits to a few tokens. Every backend ends its step here.
#pragma once

#include "runtime/device.h"
#include "sampler/scores.h"
#include "sampler/types.h"

namespace samewise {

SampleResult sample(const SampleRequest& request, const float* logits, Scores scores, Scores scratch);

// Calls f(index, scores, scratch) on the device's threads, each with two rows of its own. The caller holds the turn.
template <class F>
void for_each_request(Device& device, size_t requests, int vocabulary, F f) {
  require(is_extent(vocabulary), "the vocabulary must have from 1 to 2**24 tokens");
  const size_t stride = round_up(vocabulary, kLanes);
  float* const memory = device.scratch.hold_floats(2 * stride * device.pool.threads());
  device.pool.run(static_cast<int>(requests), [&](int index, int thread) {
    const auto row = [&](int which) {
      return Scores(device.kernels, memory + (2 * thread + which) * stride, vocabulary);
    };
    f(index, row(0), row(1));
  });
}

}  // namespace samewise
