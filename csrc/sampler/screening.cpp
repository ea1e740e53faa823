// Screening, second half: one token from upper bounds on the logits (weights/screen.h), with only the possible winners
// computed exactly.
//
// Every rule maps each token's score on its own, and keeps the order of any two values. So do the temperature and the
// noise. A bound on a logit therefore becomes, through the same code, a bound on the token's sort key.
#include "sampler/sampler.h"

namespace samewise {
namespace {

// Computes these panels exactly, and returns the best of their tokens and `best`.
// `scratch` is a whole row, since the rules may change any token's score, but only the panels' part is read.
Candidate best_of_panels(const SampleRequest& request, const BoundedLogits& logits, const std::vector<int>& panels,
                         Candidate best, Scores scratch) {
  if (panels.empty()) return best;
  const SamplerParams& params = request.params;
  for (int panel : panels) logits.compute_panel(panel, scratch.panel(panel));
  apply_rules(request, scratch);
  for (int panel : panels) {
    const int first = panel * kLanes, count = std::min(kLanes, scratch.size() - first);
    float* const scores = scratch.panel(panel);
    float noisy[kLanes] = {};
    if (params.do_sample) {
      for (int i = 0; i < count; ++i) scores[i] /= params.temperature;
      scratch.kernels().add_gumbel_noise(scores, first, count, noise_key(request), noisy);
    }
    for (int i = 0; i < count; ++i) {
      const float key = params.do_sample ? noisy[i] : scores[i];
      const bool wins = key > best.sort_key || (key == best.sort_key && first + i < best.token);
      if (wins) best = {first + i, 0, 0, scores[i], key};
    }
  }
  return best;
}

}  // namespace

bool allows_screening(const SampleRequest& request) {
  const SamplerParams& params = request.params;
  // This names every member of SamplerParams, so a new one does not compile until it has a place here. Allow it only
  // if it acts on each token alone and keeps the order of two scores. Otherwise, require below that it is off.
  // clang-format off
  [[maybe_unused]] const auto& [
      // Allowed. The two repetition penalties must be positive.
      prompt, source, logit_bias, sequence_bias, encoder_repetition_penalty, repetition_penalty, presence_penalty,
      frequency_penalty, no_repeat_ngram_size, encoder_no_repeat_ngram_size, bad_words_ids, min_tokens, max_tokens,
      all_stop_token_ids, forced_bos, forced_eos, suppress_tokens, begin_suppress_tokens, allowed_token_ids,
      // It can turn the order of two negative scores round: allowed only when off.
      decay_start, decay_factor,
      // They weigh all the timestamps together: allowed only when off.
      first_timestamp, end_of_text, max_initial_timestamp,
      // Allowed.
      do_sample, seed, temperature,
      // The filters: allowed only where they do nothing.
      top_h, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, min_tokens_to_keep,
      // These need all the logits: allowed only when off.
      renormalize_logits, is_beam_search, num_candidates, computes_logprobs, logprobs, logprobs_mode,
      returns_logits,
      // No concern of the sampler's.
      alignment_heads] = params;
  // clang-format on
  const bool keeps_order =
      params.repetition_penalty > 0 && params.encoder_repetition_penalty > 0 && params.decay_factor == 1;
  const bool filters = params.top_h > 0 || params.top_k > 0 || params.top_p < 1 || params.min_p > 0 ||
                       params.typical_p < 1 || params.epsilon_cutoff > 0 || params.eta_cutoff > 0;
  const bool needs_normalizer =
      params.renormalize_logits || params.is_beam_search || params.computes_logprobs || params.first_timestamp;
  const bool wants_one_token = params.num_candidates == 1 && request.target < 0 && !params.returns_logits;
  return keeps_order && !(params.do_sample && filters) && !needs_normalizer && wants_one_token;
}

SampleResult sample_screened(const SampleRequest& request, const BoundedLogits& logits, Scores keys, Scores scratch) {
  keys.assign_bounds(logits.estimates, logits.bound);
  apply_rules(request, keys);
  if (request.params.do_sample) {
    keys.divide(request.params.temperature);
    keys.assign_with_noise(keys, noise_key(request));
  }
  const std::vector<int> highest = keys.top_k(1);
  if (highest.empty() || !std::isfinite(keys[highest[0]])) return {};

  // The panel with the highest bound gives an exact key. The winner's key is at least that, and so is its bound.
  const int first = highest[0] / kLanes;
  Candidate best = best_of_panels(request, logits, {first}, {0, 0, 0, -INFINITY, -INFINITY}, scratch);
  if (!std::isfinite(best.sort_key)) return {};
  std::vector<int> panels = keys.panels_reaching(best.sort_key, logits.max_panels + 1);
  if (static_cast<int>(panels.size()) > logits.max_panels) return {};
  panels.erase(std::remove(panels.begin(), panels.end(), first), panels.end());
  best = best_of_panels(request, logits, panels, best, scratch);

  best.beam_score += request.beam_score;
  best.sort_key += request.beam_score;
  return {SampleFailure::none, {best}, {}};
}

}  // namespace samewise
