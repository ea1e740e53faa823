// What the sampler is asked, and what it answers. docs/settings.md says what each parameter means.
#pragma once

#include "common.h"

namespace samewise {

using Ids = std::vector<int32_t>;

// Part of an Ids that outlives it.
struct IdView {
  const int32_t *first, *last;

  const int32_t* begin() const { return first; }
  const int32_t* end() const { return last; }
  size_t size() const { return last - first; }
  bool operator==(IdView other) const { return std::equal(first, last, other.first, other.last); }
};

// The last is Whisper's measure of a window: the processed scores, times the temperature again.
enum class LogprobsMode { raw_logprobs, temperature_logprobs, processed_logprobs, untempered_logprobs };

// Each is a layer of the decoder, and a head of its cross-attention.
using AttentionHeads = std::vector<std::pair<int, int>>;

// How one request chooses its tokens. A new member also goes into bindings/plans.h, and into `allows_screening`.
struct SamplerParams {
  Ids prompt;  // What the history starts with.
  Ids source;  // What the encoder rules look at.

  std::vector<std::pair<int, float>> logit_bias;
  std::vector<std::pair<Ids, float>> sequence_bias;
  double encoder_repetition_penalty = 1;
  float repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  int no_repeat_ngram_size = 0, encoder_no_repeat_ngram_size = 0;
  std::vector<Ids> bad_words_ids;
  int min_tokens = 0, max_tokens = 0;
  Ids all_stop_token_ids;  // Masked until there are min_tokens.
  Ids forced_bos, forced_eos, suppress_tokens, begin_suppress_tokens, allowed_token_ids;
  int decay_start = 0;  // With the factor, exponential_decay_length_penalty.
  double decay_factor = 1;
  // Whisper's timestamps, if the first is not 0. The text's tokens are those below end_of_text. A maximum of -1 is
  // none.
  int first_timestamp = 0, end_of_text = 0, max_initial_timestamp = -1;

  bool do_sample = false;
  uint64_t seed = 0;
  float temperature = 1;

  double top_h = 0;  // 0 is off.
  int top_k = 0;
  double top_p = 1, min_p = 0, typical_p = 1, epsilon_cutoff = 0, eta_cutoff = 0;
  int min_tokens_to_keep = 1;  // No filter leaves fewer tokens.

  bool renormalize_logits = false;
  bool is_beam_search = false;  // The rules then work on logprobs instead of logits.
  int num_candidates = 1;

  bool computes_logprobs = false;  // Whether candidates get their logprob.
  int logprobs = -1;               // How many of the likeliest tokens to list; -1 skips ranks too.
  LogprobsMode logprobs_mode = LogprobsMode::raw_logprobs;

  bool returns_logits = false;  // In place of all the above.

  AttentionHeads alignment_heads;  // The runner adds their weights to the result.
};

// One token to choose or score. It points into a step's SampleRequests, where the fields are described.
struct SampleRequest {
  int row;
  const SamplerParams& params;
  IdView output;
  int noise_stream;
  float beam_score;
  std::string_view mask;
  int target;
};

struct Candidate {
  int token;
  float logprob = 0;
  int rank = 0;
  float beam_score = 0;  // The request's beam score plus this token's score.
  float sort_key = 0;    // The same with the token's noise, when sampling.
};

enum class SampleFailure { none, not_finite, all_masked };

struct SampleResult {
  SampleFailure failure = SampleFailure::none;
  std::vector<Candidate> candidates{}, top_logprobs{};
  bool lifts_bans = false;         // The mask allowed only banned tokens, and won.
  std::vector<float> logits{};     // Only with returns_logits.
  std::vector<float> attention{};  // For each of the alignment heads, a weight for each position of the source.
};

}  // namespace samewise
