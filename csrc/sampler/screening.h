// A choice from upper bounds on the logits, with only its possible winners computed exactly.
#pragma once

#include <functional>
#include <optional>

#include "sampler/scores.h"
#include "sampler/types.h"

namespace samewise {

// Whether the pick is an arg-max, with or without noise, and asks for nothing that depends on all the logits.
bool needs_only_the_winner(const SampleRequest& request);

struct BoundedLogits {
  const float* estimates;
  Slack slack;
  std::function<void(int panel, float* logits)> compute;  // The exact logits of sixteen tokens.
  int most_panels;
};

// The choice that all the exact logits would give. Nothing if that takes too many panels, or if the pick might fail.
std::optional<SampleResult> choose_within_bounds(const SampleRequest& request, const BoundedLogits& logits,
                                                 Scores scores, Scores scratch);

}  // namespace samewise
