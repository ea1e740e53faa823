// The filters of sampling: top-h, top-k, top-p, min-p, typical, epsilon and eta. Each goes by the whole distribution.
#include "sampler/sampler.h"

namespace samewise {
namespace {

// The softmax of the scores as one filter finds them.
struct Distribution {
  Distribution(const Scores& scores, Scores scratch)
      : scores(scores), normalizer(scores.normalizer()), probability(scratch) {
    probability.assign_softmax(scores, normalizer);
  }

  float logprob(int token) const { return normalizer.logprob(scores.data()[token]); }

  float entropy() const {
    double sum = 0;
    for (int token = 0; token < scores.size(); ++token) {
      if (const float p = probability.data()[token]; p > 0) sum -= p * logprob(token);
    }
    return static_cast<float>(sum);
  }

  const Scores& scores;
  const Normalizer normalizer;
  Scores probability;
};

// The filters keep whatever ties with it.
float kth_best_score(const Scores& scores, int count) { return scores[scores.top_k(count).back()]; }

void keep_top_k(Scores scores, int count) {
  scores.transform(
      [lowest = kth_best_score(scores, count)](float score, int) { return score < lowest ? -INFINITY : score; });
}

// Of the likeliest hundred, those whose terms of the entropy add up to at most this share of it. The first always
// stays.
void keep_top_h(Scores scores, Scores scratch, double share) {
  std::vector<int> tokens = scores.top_k(100);
  scores.ban_all_but(tokens);
  const Distribution distribution(scores, scratch);
  const auto term = [&](int token) { return -distribution.probability[token] * distribution.logprob(token); };
  double entropy = 0;
  for (int token : tokens) entropy += term(token);
  size_t count = 1;
  for (double sum = term(tokens[0]); count < tokens.size() && (sum += term(tokens[count])) <= share * entropy;) ++count;
  tokens.resize(count);
  scores.ban_all_but(tokens);
}

void keep_top_p(Scores scores, const Distribution& distribution, double mass, size_t min_keep) {
  // All the tokens below this add up to less than what is dropped, so they need no sorting.
  std::vector<int> tokens = distribution.probability.above(static_cast<float>((1 - mass) / (2 * scores.size())));
  std::sort(tokens.begin(), tokens.end(), [&](int a, int b) { return scores.precedes(a, b); });
  size_t count = 0;
  for (double sum = 0; count < tokens.size() && sum < mass; ++count) sum += distribution.probability[tokens[count]];
  tokens.resize(count);
  scores.ban_all_but(count < min_keep ? scores.top_k(min_keep) : tokens);
}

void keep_typical(Scores scores, const Distribution& distribution, double mass, size_t min_keep) {
  const float entropy = distribution.entropy();
  const auto distance = [&](int token) { return std::fabs(-distribution.logprob(token) - entropy); };
  // Widens a band around the entropy until it holds enough, and sorts only that.
  const std::vector<int> allowed = scores.above(-INFINITY);
  std::vector<std::pair<float, int>> band;
  double sum = 0;
  for (float width = 1; band.size() < allowed.size() && (sum < mass || band.size() < min_keep); width *= 2) {
    band.clear();
    sum = 0;
    for (int token : allowed) {
      if (distance(token) > width) continue;
      band.emplace_back(distance(token), token);
      sum += distribution.probability[token];
    }
  }
  std::sort(band.begin(), band.end());
  std::vector<int> kept;
  float farthest = 0;
  sum = 0;
  for (const auto& [token_distance, token] : band) {
    if (sum < mass) farthest = token_distance;
    if (token_distance > farthest && kept.size() >= min_keep) break;
    kept.push_back(token);
    sum += distribution.probability[token];
  }
  scores.ban_all_but(kept);
}

void keep_probable(Scores scores, const Distribution& distribution, double threshold, int min_keep) {
  const float always_kept = kth_best_score(scores, min_keep), least = static_cast<float>(threshold);
  const float* probability = distribution.probability.data();
  scores.transform([=](float score, int token) {
    return ((probability[token] < least) & (score < always_kept)) ? -INFINITY : score;
  });
}

}  // namespace

void apply_filters(const SamplerParams& params, Scores scores, Scores scratch) {
  if (params.top_h > 0) keep_top_h(scores, scratch, params.top_h);
  if (params.top_k > 0 && params.top_k < scores.size())
    keep_top_k(scores, std::max(params.top_k, params.min_tokens_to_keep));
  if (params.top_p < 1) keep_top_p(scores, {scores, scratch}, params.top_p, params.min_tokens_to_keep);
  if (params.min_p > 0) {
    const Distribution distribution(scores, scratch);
    keep_probable(scores, distribution, params.min_p * scores.exp(-distribution.normalizer.log_sum),
                  params.min_tokens_to_keep);
  }
  if (params.typical_p < 1) keep_typical(scores, {scores, scratch}, params.typical_p, params.min_tokens_to_keep);
  if (params.epsilon_cutoff > 0)
    keep_probable(scores, {scores, scratch}, params.epsilon_cutoff, params.min_tokens_to_keep);
  if (const double eta = params.eta_cutoff; eta > 0) {
    const Distribution distribution(scores, scratch);
    keep_probable(scores, distribution, std::min(eta, std::sqrt(eta) * scores.exp(-distribution.entropy())),
                  params.min_tokens_to_keep);
  }
}

}  // namespace samewise
