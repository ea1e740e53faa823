// What the selector is asked, and what it answers. docs/settings.md says what each rule means.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace samewise {

using Ids = std::vector<int32_t>;

enum class LogprobsMode { raw_logprobs, temperature_logprobs, processed_logprobs };

// How one request chooses its tokens.
struct Rules {
  Ids prompt;  // What the history starts with.
  Ids source;  // What the encoder rules look at.

  std::vector<std::pair<int, float>> logit_bias;
  double encoder_repetition_penalty = 1;
  float repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  int no_repeat_ngram_size = 0, encoder_no_repeat_ngram_size = 0;
  std::vector<Ids> bad_words_ids;
  int min_tokens = 0, max_tokens = 0;
  Ids ending_tokens;  // Masked until there are min_tokens.
  Ids forced_bos, forced_eos, suppress_tokens, begin_suppress_tokens, allowed_token_ids;

  bool do_sample = false, renormalize_logits = false;
  uint64_t seed = 0;
  float temperature = 1;
  int top_k = 0;
  double top_p = 1, min_p = 0, typical_p = 1, epsilon_cutoff = 0, eta_cutoff = 0;
  int keep = 1;  // No filter leaves fewer tokens.

  bool beams = false;  // The rules then work on logprobs instead of logits.
  int candidates = 1;

  bool measures = false;  // Whether candidates get their logprob.
  int logprobs = -1;      // How many of the likeliest tokens to list; -1 skips ranks too.
  LogprobsMode logprobs_mode = LogprobsMode::raw_logprobs;
};

// One choice to make; plan.py describes the fields.
struct Pick {
  int position;
  std::shared_ptr<const Rules> rules;
  Ids output;
  int stream;
  float sum;
  std::string mask;
  int target;
};

struct Candidate {
  int token;
  float logprob = 0;
  int rank = 0;
  float sum = 0;  // The pick's sum plus this token's score.
  float key = 0;  // The same with its noise, when sampling.
};

enum class Failure { none, not_finite, all_masked };

struct Choice {
  Failure failure = Failure::none;
  std::vector<Candidate> chosen, likeliest;
};

}  // namespace samewise
