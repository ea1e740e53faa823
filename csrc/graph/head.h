// From the decoder's hidden states to sample results: the output layer, the sampler, and screening where it pays.
#pragma once

#include "graph/graph.h"
#include "graph/step_plan.h"
#include "weights/screen.h"

namespace samewise {

// The decoder's result, and the tokens that it ran over.
struct HiddenStates {
  Rows rows;
  int width;
  const ForwardBatch& batch;
};

class Head {
 public:
  // The graph takes the decoder's result as its input. The int8 copy is made when a request first needs it.
  Head(std::shared_ptr<Graph> graph, bool screens);

  // The caller holds the device's lock.
  std::vector<SampleResult> sample(const SampleRequests& requests, const HiddenStates& hidden);

  // How many requests screening has answered.
  long long num_screened() const { return num_screened_; }

 private:
  // The requests that one run of the graph answers.
  struct Chunk {
    ForwardBatch batch;
    std::vector<size_t> requests, rows;  // Each request's index in the step, and its row in `batch`.
  };

  template <class IsWanted>
  static std::vector<Chunk> split(const SampleRequests& requests, const HiddenStates& hidden, IsWanted is_wanted);
  bool should_screen(size_t eligible, size_t all);
  void run_exact(const Chunk& chunk, const SampleRequests& requests, std::vector<SampleResult>& results);
  void run_screened(const Chunk& chunk, const SampleRequests& requests, std::vector<SampleResult>& results);

  std::shared_ptr<Graph> graph_;
  bool screens_;
  std::optional<Screen> screen_;
  double credit_;  // What screening has saved of late, in exact passes over the layer.
  long long num_screened_ = 0;
};

}  // namespace samewise
