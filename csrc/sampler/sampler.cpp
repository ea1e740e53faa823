// One request on exact logits. A draw is the arg-max of the scores plus Gumbel noise, so sampling needs no running sum.
#include "sampler/sampler.h"

namespace samewise {
namespace {

uint64_t splitmix64(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Gives the candidates their logprobs and ranks under these scores, and fills top_logprobs.
void add_logprobs(const SamplerParams& params, const Scores& scores, Normalizer normalizer, SampleResult& result) {
  for (Candidate& candidate : result.candidates) {
    candidate.logprob = normalizer.logprob(scores[candidate.token]);
    if (params.logprobs >= 0) candidate.rank = scores.rank(candidate.token);
  }
  const size_t count = std::clamp(params.logprobs, 0, scores.size());
  std::vector<int> tokens = scores.top_k(count);
  for (int token = 0; tokens.size() < count && token < scores.size(); ++token) {
    if (scores[token] == -INFINITY) tokens.push_back(token);
  }
  for (int token : tokens) {
    result.top_logprobs.push_back(
        {token, normalizer.logprob(scores[token]), static_cast<int>(result.top_logprobs.size()) + 1});
  }
}

// No rule applies to a token that is given.
SampleResult score_target(const SampleRequest& request, Scores scores) {
  SampleResult result{SampleFailure::none, {{request.target}}, {}};
  if (request.params.logprobs_mode == LogprobsMode::temperature_logprobs) scores.divide(request.params.temperature);
  add_logprobs(request.params, scores, scores.normalizer(), result);
  return result;
}

// As with transformers' prefix_allowed_tokens_fn: if the bans leave none of the mask's tokens, those all score 0.
bool lift_bans_if_stuck(const SampleRequest& request, Scores scores) {
  if (request.mask.empty() || scores.maximum() != -INFINITY) return false;
  scores.transform([](float, int) { return 0.0f; });
  apply_constraints(request, scores);
  return true;
}

SampleFailure temper_and_filter(const SamplerParams& params, Scores scores, Scores scratch) {
  if (!params.do_sample && !params.renormalize_logits) return SampleFailure::none;
  scores.divide(params.temperature);
  const float highest = scores.maximum();
  if (!std::isfinite(highest)) return highest < 0 ? SampleFailure::all_masked : SampleFailure::not_finite;
  if (params.do_sample) apply_filters(params, scores, scratch);
  if (params.renormalize_logits) scores.normalize(scores.normalizer());
  return SampleFailure::none;
}

}  // namespace

// The seed, the stream and the position, so that no request uses up another's randomness.
uint64_t noise_key(const SampleRequest& request) {
  return splitmix64(splitmix64(splitmix64(request.params.seed) ^ request.noise_stream) ^ request.output.size());
}

void score_tokens(const SampleRequest& request, const float* logits, Scores scores) {
  const float highest = scores.assign(logits);
  if (std::isnan(highest)) return;
  if (request.params.is_beam_search) scores.normalize(scores.normalizer(highest));
  apply_rules(request, scores);
  lift_bans_if_stuck(request, scores);
}

SampleResult sample(const SampleRequest& request, const float* logits, Scores scores, Scores scratch,
                    const float* processed) {
  const SamplerParams& params = request.params;
  if (params.returns_logits) return {SampleFailure::none, {}, {}, false, {logits, logits + scores.size()}};
  const float highest = scores.assign(logits);
  if (std::isnan(highest)) return {SampleFailure::not_finite, {}, {}};
  if (request.target >= 0) return score_target(request, scores);

  const bool needs_raw_logprobs = params.computes_logprobs && params.logprobs_mode == LogprobsMode::raw_logprobs;
  const Normalizer raw = params.is_beam_search || needs_raw_logprobs ? scores.normalizer(highest) : Normalizer{};
  if (params.is_beam_search) scores.normalize(raw);
  apply_rules(request, scores);
  SampleResult result;
  result.lifts_bans = lift_bans_if_stuck(request, scores);
  if (processed) scores.assign(processed);
  if (const SampleFailure failure = temper_and_filter(params, scores, scratch); failure != SampleFailure::none)
    return {failure, {}, {}};

  if (params.do_sample) scratch.assign_with_noise(scores, noise_key(request));
  const Scores& keys = params.do_sample ? scratch : scores;
  for (int token : keys.top_k(params.num_candidates)) {
    if (!std::isfinite(scores[token])) return {SampleFailure::not_finite, {}, {}};
    const float logprob = needs_raw_logprobs ? raw.logprob(logits[token]) : 0;
    result.candidates.push_back(
        {token, logprob, 0, request.beam_score + scores[token], request.beam_score + keys[token]});
  }
  if (result.candidates.empty()) return {SampleFailure::all_masked, {}, {}};

  if (!params.computes_logprobs || (needs_raw_logprobs && params.logprobs < 0)) return result;
  if (params.logprobs_mode == LogprobsMode::untempered_logprobs)
    scores.transform([&](float score, int) { return score * params.temperature; });
  else if (params.logprobs_mode != LogprobsMode::processed_logprobs)
    scores.assign(logits);
  if (params.logprobs_mode == LogprobsMode::temperature_logprobs) scores.divide(params.temperature);
  add_logprobs(params, scores, needs_raw_logprobs ? raw : scores.normalizer(), result);
  return result;
}

}  // namespace samewise
