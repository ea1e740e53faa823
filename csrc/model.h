#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "head.h"

namespace samewise {

// The native form of plan.py's StepPlan.
struct Plan {
  struct Span {
    std::vector<int32_t> tokens;
    int start = 0;
    std::vector<int32_t> pages;
    int source_length = 0;
    std::vector<int32_t> source_pages;
  };

  std::vector<std::pair<int, int>> copies;
  std::vector<Span> sources, spans;
  std::vector<Pick> picks;
};

// A model's programs and its pool of pages. A whole step is one call.
class Model {
 public:
  // `encoder` is null for a decoder-only model. `head` takes the decoder's result as its input.
  Model(std::shared_ptr<Program> encoder, std::shared_ptr<Program> decoder, std::shared_ptr<Program> head, int pages,
        bool screens);

  std::vector<Choice> step(const Plan& plan);

  long long screened() const { return head_->screened(); }

 private:
  void check_pages(const std::vector<int32_t>& pages, long long tokens) const;
  Pass make_pass(const std::vector<Plan::Span>& spans, bool with_sources) const;
  void copy_pages(const std::vector<std::pair<int, int>>& copies);

  std::shared_ptr<Program> encoder_, decoder_;
  std::optional<Head> head_;
  int page_count_;
  Mapping pages_;
};

}  // namespace samewise
