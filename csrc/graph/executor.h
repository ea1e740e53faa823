// The Executor owns a model's graphs and its pool of pages, and runs a whole step in one call.
#pragma once

#include "graph/head.h"

namespace samewise {

class Executor {
 public:
  // `encoder` is null for a decoder-only model. `head` takes the decoder's result as its input.
  Executor(std::shared_ptr<Graph> encoder, std::shared_ptr<Graph> decoder, std::shared_ptr<Graph> head, int num_pages,
           bool screens);

  // One that runs other graphs over the same pages, such as those of a self-draft.
  std::shared_ptr<Executor> with_graphs(std::shared_ptr<Graph> decoder, std::shared_ptr<Graph> head) const;

  std::vector<SampleResult> execute(const StepPlan& plan);

  bool has_encoder() const { return encoder_ != nullptr; }

  const PageLayout& layout() const { return decoder_->layout; }

  Graph& encoder() const { return *encoder_; }

  // Checks the spans' numbers. The batch points into them.
  ForwardBatch make_batch(const Spans& spans, bool with_sources) const;

  long long num_screened() const { return head_->num_screened(); }

 private:
  void check_page(int page) const;
  void check_pages(IdView pages, int start, long long tokens) const;
  void add_states(IdView pages, Segment& segment) const;
  void copy_pages(const Ids& from, const Ids& to);

  std::shared_ptr<Graph> encoder_, decoder_;
  std::optional<Head> head_;
  int num_pages_;
  std::shared_ptr<const Mapping> pages_;
};

}  // namespace samewise
