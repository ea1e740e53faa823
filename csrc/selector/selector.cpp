#include "selector/selector.h"

#include <algorithm>
#include <cmath>

#include "common.h"
#include "selector/stages.h"

namespace samewise {
namespace {

// SplitMix64's step.
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Gives the chosen tokens their logprobs and ranks under these scores, and lists the likeliest.
void measure(const Rules& rules, const Scores& scores, Normalizer normalizer, Choice& choice) {
  for (Candidate& candidate : choice.chosen) {
    candidate.logprob = normalizer.logprob(scores[candidate.token]);
    if (rules.logprobs >= 0) candidate.rank = scores.rank(candidate.token);
  }
  const size_t count = std::clamp(rules.logprobs, 0, scores.size());
  std::vector<int> tokens = scores.best(count);
  for (int token = 0; tokens.size() < count && token < scores.size(); ++token) {
    if (scores[token] == -INFINITY) tokens.push_back(token);
  }
  for (int token : tokens) {
    choice.likeliest.push_back(
        {token, normalizer.logprob(scores[token]), static_cast<int>(choice.likeliest.size()) + 1});
  }
}

// No rule applies to a token that is given.
Choice score_target(const Pick& pick, Scores scores) {
  Choice choice{Failure::none, {{pick.target}}, {}};
  if (pick.rules->logprobs_mode == LogprobsMode::temperature_logprobs) scores.divide(pick.rules->temperature);
  measure(*pick.rules, scores, scores.normalizer(), choice);
  return choice;
}

Failure process(const Pick& pick, Scores scores, Scores scratch) {
  const Rules& rules = *pick.rules;
  apply_rules(pick, scores);
  if (!rules.do_sample && !rules.renormalize_logits) return Failure::none;
  scores.divide(rules.temperature);
  const float highest = scores.maximum();
  if (!std::isfinite(highest)) return highest < 0 ? Failure::all_masked : Failure::not_finite;
  if (rules.do_sample) apply_filters(rules, scores, scratch);
  if (rules.renormalize_logits) scores.normalize(scores.normalizer());
  return Failure::none;
}

}  // namespace

uint64_t noise_key(const Pick& pick) { return mix(mix(mix(pick.rules->seed) ^ pick.stream) ^ pick.output.size()); }

Choice choose(const Pick& pick, const float* logits, Scores scores, Scores scratch) {
  const Rules& rules = *pick.rules;
  const float highest = scores.assign(logits);
  if (std::isnan(highest)) return {Failure::not_finite, {}, {}};
  if (pick.target >= 0) return score_target(pick, scores);

  const bool measures_raw = rules.measures && rules.logprobs_mode == LogprobsMode::raw_logprobs;
  const Normalizer raw = rules.beams || measures_raw ? scores.normalizer(highest) : Normalizer{};
  if (rules.beams) scores.normalize(raw);
  if (const Failure failure = process(pick, scores, scratch); failure != Failure::none) return {failure, {}, {}};

  if (rules.do_sample) scratch.assign_with_noise(scores, noise_key(pick));
  const Scores& keys = rules.do_sample ? scratch : scores;
  Choice choice;
  for (int token : keys.best(rules.candidates)) {
    if (!std::isfinite(scores[token])) return {Failure::not_finite, {}, {}};
    choice.chosen.push_back(
        {token, measures_raw ? raw.logprob(logits[token]) : 0, 0, pick.sum + scores[token], pick.sum + keys[token]});
  }
  if (choice.chosen.empty()) return {Failure::all_masked, {}, {}};

  if (!rules.measures || (measures_raw && rules.logprobs < 0)) return choice;
  if (rules.logprobs_mode != LogprobsMode::processed_logprobs) scores.assign(logits);
  if (rules.logprobs_mode == LogprobsMode::temperature_logprobs) scores.divide(rules.temperature);
  measure(rules, scores, measures_raw ? raw : scores.normalizer(), choice);
  return choice;
}

}  // namespace samewise
