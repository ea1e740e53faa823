// Whisper's rules for its timestamps, which are the last tokens of its vocabulary. They stand at both ends of each
// segment, so that two segments meet in a pair, and they never go back.
#include "sampler/sampler.h"

namespace samewise {

void apply_timestamp_rules(const SampleRequest& request, Scores scores) {
  const SamplerParams& params = request.params;
  const int first = params.first_timestamp, end = scores.size();
  require(first > 0 && first < end, "a rule names a token outside the vocabulary");
  const IdView output = request.output;
  const auto is_timestamp = [=](int token) { return token >= first; };
  scores.ban(first - 1);  // It says that there are no timestamps.

  const bool follows_timestamp = output.size() > 0 && is_timestamp(output.last[-1]);
  const bool has_closed = follows_timestamp && output.size() > 1 && !is_timestamp(output.last[-2]);
  if (has_closed)
    scores.ban_range(0, params.end_of_text);
  else if (follows_timestamp)
    scores.ban_range(first, end);

  // A segment may open where the last one closed, but it may not be empty.
  const auto before_start = std::make_reverse_iterator(output.begin());
  const auto latest = std::find_if(std::make_reverse_iterator(output.end()), before_start, is_timestamp);
  if (latest != before_start) scores.ban_range(first, std::min(*latest, end) + !has_closed);

  if (output.size() == 0) {
    scores.ban_range(0, first);
    if (params.max_initial_timestamp >= 0)
      scores.ban_range(first + std::min(params.max_initial_timestamp, end) + 1, end);
  }

  // The timestamps share their probability among many neighbours, so together they compete with the best other token.
  std::vector<float> copy(scores.data() + first, scores.data() + end);
  copy.resize(round_up(copy.size(), kLanes), -INFINITY);
  const Scores timestamps(scores.kernels(), copy.data(), end - first);
  const float best = timestamps.maximum();
  if (std::isfinite(best) && scores.first_reaching(best + timestamps.normalizer(best).log_sum) >= first)
    scores.ban_range(0, first);
}

}  // namespace samewise
