// From a row of logits to a few tokens. Every backend ends its step here.
#pragma once

#include <memory>
#include <vector>

#include "device.h"

namespace samewise {

// How one request chooses its tokens.
struct Rules {
  int min_tokens = 0;
  std::vector<int32_t> ending_tokens;  // Masked until there are min_tokens.
  int logprobs = -1;                   // How many of the likeliest tokens to list; -1 skips logprobs altogether.
};

// One choice to make.
struct Pick {
  int position;  // Which of the step's tokens the choice follows.
  std::shared_ptr<const Rules> rules;
  int generated;
};

struct Candidate {
  int token;
  float logprob;
  int rank;
};

enum class Failure { none, not_finite, all_masked };

struct Choice {
  Failure failure = Failure::none;
  std::vector<Candidate> chosen, likeliest;
};

class Selector {
 public:
  explicit Selector(std::shared_ptr<Device> device);

  // Pick i is made on logits[i]. The caller holds the device's turn.
  void select(const Pick* picks, const std::vector<const float*>& logits, int vocabulary, Choice* choices);

  const std::shared_ptr<Device> device;

 private:
  Mapping scratch_;
};

}  // namespace samewise
