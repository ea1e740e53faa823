#include <algorithm>

#include "selector/stages.h"

namespace samewise {
namespace {

// Calls f(token, count) for each distinct token.
template <class F>
void for_each_distinct(Ids tokens, F f) {
  std::sort(tokens.begin(), tokens.end());
  for (auto first = tokens.begin(), end = first; first != tokens.end(); first = end) {
    end = std::upper_bound(first, tokens.end(), *first);
    f(*first, static_cast<float>(end - first));
  }
}

void penalize(Scores scores, const Ids& tokens, float penalty) {
  if (penalty == 1) return;
  for_each_distinct(tokens, [&](int token, float) {
    float& score = scores[token];
    score = score < 0 ? score * penalty : score / penalty;
  });
}

// Bans the sequence's last token if the history ends with the others.
void ban_completion(Scores scores, const Ids& history, const int32_t* sequence, size_t length) {
  if (length == 0 || length - 1 > history.size()) return;
  if (std::equal(history.end() - (length - 1), history.end(), sequence)) scores.ban(sequence[length - 1]);
}

void ban_ngrams(Scores scores, const Ids& history, const Ids& text, int size) {
  for (size_t start = 0; size > 0 && start + size <= text.size(); ++start) {
    ban_completion(scores, history, &text[start], size);
  }
}

void ban_each(Scores scores, const Ids& tokens) {
  for (int token : tokens) scores.ban(token);
}

void apply_mask(Scores scores, const std::string& mask) {
  require(mask.size() * 8 >= static_cast<size_t>(scores.size()), "a mask is shorter than the vocabulary");
  scores.transform(
      [bits = mask.data()](float score, int token) { return bits[token / 8] >> token % 8 & 1 ? score : -INFINITY; });
}

void apply_history_rules(const Rules& rules, const Ids& output, Scores scores) {
  Ids history = rules.prompt;
  history.insert(history.end(), output.begin(), output.end());
  penalize(scores, rules.source, static_cast<float>(1 / rules.encoder_repetition_penalty));
  penalize(scores, history, rules.repetition_penalty);
  if (rules.presence_penalty != 0 || rules.frequency_penalty != 0) {
    for_each_distinct(output, [&](int token, float count) {
      scores[token] -= rules.frequency_penalty * count + rules.presence_penalty;
    });
  }
  ban_ngrams(scores, history, history, rules.no_repeat_ngram_size);
  ban_ngrams(scores, history, rules.source, rules.encoder_no_repeat_ngram_size);
  for (const Ids& word : rules.bad_words_ids) ban_completion(scores, history, word.data(), word.size());
}

}  // namespace

void apply_rules(const Pick& pick, Scores scores) {
  const Rules& rules = *pick.rules;
  const int generated = static_cast<int>(pick.output.size());
  for (const auto& [token, bias] : rules.logit_bias) scores[token] += bias;
  apply_history_rules(rules, pick.output, scores);
  if (generated < rules.min_tokens) ban_each(scores, rules.ending_tokens);

  const bool forces_first = !rules.forced_bos.empty() && rules.prompt.size() == 1;
  const Ids* forced = forces_first && generated == 0 ? &rules.forced_bos : nullptr;
  if (!rules.forced_eos.empty() && generated + 1 == rules.max_tokens) forced = &rules.forced_eos;
  if (forced) {
    scores.ban_all_but({});
    for (int token : *forced) scores[token] = 0;
  }
  ban_each(scores, rules.suppress_tokens);
  if (generated == (forces_first ? 1 : 0)) ban_each(scores, rules.begin_suppress_tokens);

  // A forced token frames the text and is no part of it, so a constraint on the text lets it pass.
  if (forced) return;
  if (!rules.allowed_token_ids.empty()) scores.ban_all_but(rules.allowed_token_ids);
  if (!pick.mask.empty()) apply_mask(scores, pick.mask);
}

}  // namespace samewise
