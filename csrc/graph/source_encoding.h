// Encodes one long source over several steps, so that other requests go on in between.
//
// An encoder looks both ways, so its tokens cannot go through all the layers in chunks, as a prompt's do. Instead the
// operations run in their usual order, each over a few rows at a time. No row's bits depend on the rows beside it.
#pragma once

#include "graph/executor.h"

namespace samewise {

class SourceEncoding {
 public:
  SourceEncoding(std::shared_ptr<Executor> executor, Ids tokens, Ids pages, std::shared_ptr<const Lora> lora,
                 std::vector<float> features);
  SourceEncoding(const SourceEncoding&) = delete;

  // Goes on until `end` of the source's tokens' worth of work is done. At its length, the pages are complete.
  void advance(int end);

 private:
  ForwardBatch rows(int first, int count) const;

  std::shared_ptr<Executor> executor_;
  Spans source_;
  ForwardBatch whole_;  // It points into source_.
  Workspace workspace_;
  size_t node_ = 0;  // The next rows to run.
  int row_ = 0;
  double work_done_ = 0;
};

}  // namespace samewise
