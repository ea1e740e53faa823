// Every rule maps each token's score on its own, and keeps the order of any two values. So do the temperature and the
// noise. A bound on a logit therefore becomes, through the same code, a bound on the key that the token competes with.
#include "sampler/screening.h"

#include <cmath>

#include "sampler/stages.h"

namespace samewise {
namespace {

class Contest {
 public:
  // `scores` is scratch from here on. The rules may change any of it, but only the entrants' part is read.
  Contest(const SampleRequest& request, const BoundedLogits& logits, Scores scores)
      : request_(request), logits_(logits), scores_(scores) {}

  void enter(const std::vector<int>& panels) {
    if (panels.empty()) return;
    for (int panel : panels) logits_.compute(panel, scores_.panel(panel));
    apply_rules(request_, scores_);
    for (int panel : panels) judge(panel);
  }

  const Candidate& leader() const { return leader_; }

 private:
  void judge(int panel) {
    const SamplerParams& params = request_.params;
    const int first = panel * kLanes, count = std::min(kLanes, scores_.size() - first);
    float* const scores = scores_.panel(panel);
    float noisy[kLanes] = {};
    if (params.do_sample) {
      for (int i = 0; i < count; ++i) scores[i] /= params.temperature;
      scores_.kernels().add_gumbel_noise(scores, first, count, noise_key(request_), noisy);
    }
    for (int i = 0; i < count; ++i) {
      const float key = params.do_sample ? noisy[i] : scores[i];
      if (key > leader_.sort_key || (key == leader_.sort_key && first + i < leader_.token))
        leader_ = {first + i, 0, 0, scores[i], key};
    }
  }

  const SampleRequest& request_;
  const BoundedLogits& logits_;
  Scores scores_;
  Candidate leader_{0, 0, 0, -INFINITY, -INFINITY};
};

}  // namespace

bool needs_only_the_winner(const SampleRequest& request) {
  const SamplerParams& params = request.params;
  const bool filters = params.top_k > 0 || params.top_p < 1 || params.min_p > 0 || params.typical_p < 1 ||
                       params.epsilon_cutoff > 0 || params.eta_cutoff > 0;
  const bool keeps_order = params.repetition_penalty > 0 && params.encoder_repetition_penalty > 0;
  return request.target < 0 && params.num_candidates == 1 && !params.is_beam_search && !params.computes_logprobs &&
         !params.renormalize_logits && !(params.do_sample && filters) && keeps_order;
}

std::optional<SampleResult> choose_within_bounds(const SampleRequest& request, const BoundedLogits& logits, Scores keys,
                                                 Scores scratch) {
  const SamplerParams& params = request.params;
  keys.assign_bounds(logits.estimates, logits.slack);
  apply_rules(request, keys);
  if (params.do_sample) keys.divide(params.temperature), keys.assign_with_noise(keys, noise_key(request));
  const std::vector<int> favourite = keys.best(1);
  if (favourite.empty() || !std::isfinite(keys[favourite[0]])) return {};

  // The favourite's exact key is a mark that the winner reaches, and so does the winner's bound.
  Contest contest(request, logits, scratch);
  const int first = favourite[0] / kLanes;
  contest.enter({first});
  if (!std::isfinite(contest.leader().sort_key)) return {};
  std::vector<int> panels = keys.panels_reaching(contest.leader().sort_key, logits.most_panels + 1);
  if (static_cast<int>(panels.size()) > logits.most_panels) return {};
  panels.erase(std::remove(panels.begin(), panels.end(), first), panels.end());
  contest.enter(panels);

  Candidate winner = contest.leader();
  winner.beam_score += request.beam_score, winner.sort_key += request.beam_score;
  return SampleResult{SampleFailure::none, {winner}, {}};
}

}  // namespace samewise
