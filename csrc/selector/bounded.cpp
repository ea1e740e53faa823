// Every rule maps each token's score on its own, and keeps the order of any two values. So do the temperature and the
// noise. A bound on a logit therefore becomes, through the same code, a bound on the key that the token competes with.
#include "selector/bounded.h"

#include <cmath>

#include "selector/stages.h"

namespace samewise {
namespace {

class Contest {
 public:
  // `scores` is scratch from here on. The rules may change any of it, but only the entrants' part is read.
  Contest(const Pick& pick, const BoundedLogits& logits, Scores scores)
      : pick_(pick), logits_(logits), scores_(scores) {}

  void enter(const std::vector<int>& panels) {
    if (panels.empty()) return;
    for (int panel : panels) logits_.compute(panel, scores_.panel(panel));
    apply_rules(pick_, scores_);
    for (int panel : panels) judge(panel);
  }

  const Candidate& leader() const { return leader_; }

 private:
  void judge(int panel) {
    const Rules& rules = *pick_.rules;
    const int first = panel * kLanes, count = std::min(kLanes, scores_.size() - first);
    float* const scores = scores_.panel(panel);
    float noisy[kLanes] = {};
    if (rules.do_sample) {
      for (int i = 0; i < count; ++i) scores[i] /= rules.temperature;
      scores_.kernels().add_gumbel_noise(scores, first, count, noise_key(pick_), noisy);
    }
    for (int i = 0; i < count; ++i) {
      const float key = rules.do_sample ? noisy[i] : scores[i];
      if (key > leader_.key || (key == leader_.key && first + i < leader_.token))
        leader_ = {first + i, 0, 0, scores[i], key};
    }
  }

  const Pick& pick_;
  const BoundedLogits& logits_;
  Scores scores_;
  Candidate leader_{0, 0, 0, -INFINITY, -INFINITY};
};

}  // namespace

bool needs_only_the_winner(const Pick& pick) {
  const Rules& rules = *pick.rules;
  const bool filters = rules.top_k > 0 || rules.top_p < 1 || rules.min_p > 0 || rules.typical_p < 1 ||
                       rules.epsilon_cutoff > 0 || rules.eta_cutoff > 0;
  const bool keeps_order = rules.repetition_penalty > 0 && rules.encoder_repetition_penalty > 0;
  return pick.target < 0 && rules.candidates == 1 && !rules.beams && !rules.measures && !rules.renormalize_logits &&
         !(rules.do_sample && filters) && keeps_order;
}

std::optional<Choice> choose_within_bounds(const Pick& pick, const BoundedLogits& logits, Scores keys, Scores scratch) {
  const Rules& rules = *pick.rules;
  keys.assign_bounds(logits.estimates, logits.slack);
  apply_rules(pick, keys);
  if (rules.do_sample) keys.divide(rules.temperature), keys.assign_with_noise(keys, noise_key(pick));
  const std::vector<int> favourite = keys.best(1);
  if (favourite.empty() || !std::isfinite(keys[favourite[0]])) return {};

  // The favourite's exact key is a mark that the winner reaches, and so does the winner's bound.
  Contest contest(pick, logits, scratch);
  const int first = favourite[0] / kLanes;
  contest.enter({first});
  if (!std::isfinite(contest.leader().key)) return {};
  std::vector<int> panels = keys.panels_reaching(contest.leader().key, logits.most_panels + 1);
  if (static_cast<int>(panels.size()) > logits.most_panels) return {};
  panels.erase(std::remove(panels.begin(), panels.end(), first), panels.end());
  contest.enter(panels);

  Candidate winner = contest.leader();
  winner.sum += pick.sum, winner.key += pick.sum;
  return Choice{Failure::none, {winner}, {}};
}

}  // namespace samewise
