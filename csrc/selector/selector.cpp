#include "selector/selector.h"

#include <algorithm>
#include <cmath>

#include "common.h"
#include "selector/scores.h"

namespace samewise {
namespace {

Choice choose(const Pick& pick, const float* logits, Scores scores, Scores raw) {
  const Rules& rules = *pick.rules;
  Choice choice;
  scores.assign(logits);
  if (!scores.all_finite()) return {Failure::not_finite, {}, {}};
  if (pick.generated < rules.min_tokens) {
    for (int token : rules.ending_tokens) scores.ban(token);
  }
  for (int token : scores.best(1)) choice.chosen.push_back({token, 0, 0});
  if (choice.chosen.empty()) return {Failure::all_masked, {}, {}};
  if (rules.logprobs < 0) return choice;

  raw.assign(logits);
  const Normalizer normalizer = raw.normalizer();
  for (Candidate& candidate : choice.chosen) {
    candidate.logprob = normalizer.logprob(raw[candidate.token]);
    candidate.rank = raw.rank(candidate.token);
  }
  for (int token : raw.best(rules.logprobs)) {
    choice.likeliest.push_back({token, normalizer.logprob(raw[token]), static_cast<int>(choice.likeliest.size()) + 1});
  }
  return choice;
}

}  // namespace

Selector::Selector(std::shared_ptr<Device> device) : device(std::move(device)) {
  require(this->device != nullptr, "a selector needs a device");
}

void Selector::select(const Pick* picks, const std::vector<const float*>& logits, int vocabulary, Choice* choices) {
  require(is_extent(vocabulary), "the vocabulary must have from 1 to 2**24 tokens");
  const size_t stride = round_up(vocabulary, kLanes);
  float* const scratch = scratch_.hold_floats(2 * stride * device->pool.threads());
  device->pool.run(static_cast<int>(logits.size()), [&](int i, int thread) {
    const auto row = [&](int which) {
      return Scores(device->kernels, scratch + (2 * thread + which) * stride, vocabulary);
    };
    choices[i] = choose(picks[i], logits[i], row(0), row(1));
  });
}

}  // namespace samewise
