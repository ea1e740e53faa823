// The sampler: from a row of logits to a few candidate tokens. Every backend ends its step here.
//
//   logits -> rules (rules.cpp) -> temperature -> filters (filters.cpp) -> Gumbel noise -> the top candidates
//
// The rules and the filters are in transformers' order. Without do_sample, there are no filters and no noise.
#pragma once

#include "runtime/device.h"
#include "sampler/scores.h"
#include "sampler/types.h"

namespace samewise {

// `processed`, if it is given, is what a caller's logits processor has made of `score_tokens`' result, and replaces
// that.
SampleResult sample(const SampleRequest& request, const float* logits, Scores scores, Scores scratch,
                    const float* processed = nullptr);

// The scores as a logits processor gets them: after the rules, and before the temperature.
void score_tokens(const SampleRequest& request, const float* logits, Scores scores);

// Whether the request is an arg-max, with or without noise, and asks for nothing that depends on all the logits.
bool allows_screening(const SampleRequest& request);

struct BoundedLogits {
  const float* estimates;
  ErrorBound bound;
  std::function<void(int panel, float* logits)> compute_panel;  // The exact logits of sixteen tokens.
  int max_panels;
};

// What `sample` would give on the exact logits. No candidates if that takes too many panels, or if `sample` might fail.
SampleResult sample_screened(const SampleRequest& request, const BoundedLogits& logits, Scores keys, Scores scratch);

// The stages of both. The rules are biases, penalties, bans and forced tokens. The filters need some finite score.
void apply_rules(const SampleRequest& request, Scores scores);
// The last of the rules, which never give way: forced, suppressed and allowed tokens, and the mask.
void apply_constraints(const SampleRequest& request, Scores scores);
void apply_timestamp_rules(const SampleRequest& request, Scores scores);
void apply_filters(const SamplerParams& params, Scores scores, Scores scratch);
uint64_t noise_key(const SampleRequest& request);

// Calls f(index, scores, scratch) on the device's threads, each with two rows of its own. The caller holds the lock.
template <class F>
void for_each_request(Device& device, size_t requests, int vocab_size, F f) {
  require(is_extent(vocab_size), "the vocabulary must have from 1 to 2**24 tokens");
  const size_t stride = round_up(vocab_size, kLanes);
  device.run_with_scratch(static_cast<int>(requests), 2 * stride, [&](int index, float* memory) {
    f(index, Scores(device.kernels, memory, vocab_size), Scores(device.kernels, memory + stride, vocab_size));
  });
}

}  // namespace samewise
