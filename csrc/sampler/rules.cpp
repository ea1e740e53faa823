// What transformers calls logits processors. Each in this file changes a token's score without looking at any other's.
#include "sampler/sampler.h"

namespace samewise {
namespace {

// Calls f(score, count) for each distinct token, in two passes over the tokens and with no sort.
template <class F>
void for_each_distinct(const Ids& tokens, Scores scores, F f) {
  for (int token : tokens) require(token >= 0 && token < scores.size(), "a rule names a token outside the vocabulary");
  thread_local std::vector<int> counts;  // All zero between calls.
  counts.resize(std::max<size_t>(counts.size(), scores.size()));
  int* const count_of = counts.data();
  for (int token : tokens) ++count_of[token];
  for (int token : tokens) {
    if (const int count = std::exchange(count_of[token], 0)) f(scores[token], static_cast<float>(count));
  }
}

void penalize(Scores scores, const Ids& tokens, float penalty) {
  if (penalty == 1) return;
  for_each_distinct(tokens, scores,
                    [=](float& score, float) { score = score < 0 ? score * penalty : score / penalty; });
}

// Whether the history ends with all of the sequence but its last token.
bool could_complete(const Ids& history, const int32_t* sequence, size_t length) {
  return length > 0 && length - 1 <= history.size() &&
         std::equal(history.end() - (length - 1), history.end(), sequence);
}

void ban_completion(Scores scores, const Ids& history, const int32_t* sequence, size_t length) {
  if (could_complete(history, sequence, length)) scores.ban(sequence[length - 1]);
}

void ban_ngrams(Scores scores, const Ids& history, const Ids& text, int size) {
  for (size_t start = 0; size > 0 && start + size <= text.size(); ++start) {
    ban_completion(scores, history, &text[start], size);
  }
}

void ban_each(Scores scores, const Ids& tokens) {
  for (int token : tokens) scores.ban(token);
}

void apply_mask(Scores scores, std::string_view mask) {
  require(mask.size() * 8 >= static_cast<size_t>(scores.size()), "a mask is shorter than the vocabulary");
  scores.transform(
      [bits = mask.data()](float score, int token) { return bits[token / 8] >> token % 8 & 1 ? score : -INFINITY; });
}

void apply_history_rules(const SamplerParams& params, IdView output, Scores scores) {
  Ids history = params.prompt;
  history.insert(history.end(), output.begin(), output.end());
  for (const auto& [sequence, bias] : params.sequence_bias) {
    if (could_complete(history, sequence.data(), sequence.size())) scores[sequence.back()] += bias;
  }
  penalize(scores, params.source, static_cast<float>(1 / params.encoder_repetition_penalty));
  penalize(scores, history, params.repetition_penalty);
  if (params.presence_penalty != 0 || params.frequency_penalty != 0) {
    for_each_distinct(Ids(output.begin(), output.end()), scores, [&](float& score, float count) {
      score -= params.frequency_penalty * count + params.presence_penalty;
    });
  }
  ban_ngrams(scores, history, history, params.no_repeat_ngram_size);
  ban_ngrams(scores, history, params.source, params.encoder_no_repeat_ngram_size);
  for (const Ids& word : params.bad_words_ids) ban_completion(scores, history, word.data(), word.size());
}

// Past its start, an ending gains a share of its score's size that grows exponentially.
void apply_length_decay(const SamplerParams& params, int generated, Scores scores) {
  if (params.decay_factor == 1) return;
  // By multiplying, since libm's pow varies between machines. The bound keeps the scores finite.
  double growth = 1;
  for (int step = params.decay_start; step < generated && growth < 1e20; ++step) growth *= params.decay_factor;
  for (int token : params.all_stop_token_ids) {
    if (float& score = scores[token]; std::isfinite(score)) score += std::fabs(score) * static_cast<float>(growth - 1);
  }
}

}  // namespace

void apply_rules(const SampleRequest& request, Scores scores) {
  const SamplerParams& params = request.params;
  for (const auto& [token, bias] : params.logit_bias) scores[token] += bias;
  apply_history_rules(params, request.output, scores);
  const int generated = static_cast<int>(request.output.size());
  if (generated < params.min_tokens) ban_each(scores, params.all_stop_token_ids);
  apply_length_decay(params, generated, scores);
  apply_constraints(request, scores);
  if (params.first_timestamp) apply_timestamp_rules(request, scores);
}

void apply_constraints(const SampleRequest& request, Scores scores) {
  const SamplerParams& params = request.params;
  const int generated = static_cast<int>(request.output.size());
  const bool forces_first = !params.forced_bos.empty() && params.prompt.size() == 1;
  const Ids* forced = forces_first && generated == 0 ? &params.forced_bos : nullptr;
  if (!params.forced_eos.empty() && generated + 1 == params.max_tokens) forced = &params.forced_eos;
  if (forced) {
    scores.ban_all_but({});
    for (int token : *forced) scores[token] = 0;
  }
  ban_each(scores, params.suppress_tokens);
  if (generated == (forces_first ? 1 : 0)) ban_each(scores, params.begin_suppress_tokens);

  // A forced token frames the text and is no part of it, so a constraint on the text lets it pass.
  if (forced) return;
  if (!params.allowed_token_ids.empty()) scores.ban_all_but(params.allowed_token_ids);
  if (!request.mask.empty()) apply_mask(scores, request.mask);
}

}  // namespace samewise
