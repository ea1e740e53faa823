// The two stages between logits and a choice, each in transformers' order.
#pragma once

#include "sampler/scores.h"
#include "sampler/types.h"

namespace samewise {

// Biases, penalties, bans and forced tokens.
void apply_rules(const SampleRequest& request, Scores scores);

// What keys the noise of this pick.
uint64_t noise_key(const SampleRequest& request);

// The filters of sampling. Some score must be finite.
void apply_filters(const SamplerParams& params, Scores scores, Scores scratch);

}  // namespace samewise
