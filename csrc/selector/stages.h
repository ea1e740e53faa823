// The two stages between logits and a choice, each in transformers' order.
#pragma once

#include "selector/pick.h"
#include "selector/scores.h"

namespace samewise {

// Biases, penalties, bans and forced tokens.
void apply_rules(const Pick& pick, Scores scores);

// What keys the noise of this pick.
uint64_t noise_key(const Pick& pick);

// The filters of sampling. Some score must be finite.
void apply_filters(const Rules& rules, Scores scores, Scores scratch);

}  // namespace samewise
