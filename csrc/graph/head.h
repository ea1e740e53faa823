// From the decoder's result to the choices: the output layer, the selector, and screening where it pays.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "graph/graph.h"
#include "graph/step_plan.h"
#include "weights/screen.h"

namespace samewise {

class Head {
 public:
  // The program takes the decoder's result as its input. The 8-bit copy is made when a pick first needs it.
  Head(std::shared_ptr<Graph> graph, bool screens);

  // The caller holds the device's turn.
  std::vector<SampleResult> sample(const SampleRequests& requests, Rows hidden, int width);

  // How many choices screening has made.
  long long num_screened() const { return num_screened_; }

 private:
  // Some picks, and the rows that they are made from.
  struct Block {
    Pass pass;
    std::vector<size_t> requests, rows;
  };

  static std::vector<Block> split(const SampleRequests& requests, const std::vector<size_t>& which, Rows hidden,
                                  int width);
  bool should_screen(size_t eligible, size_t all);
  void choose_exactly(const Block& block, const SampleRequests& requests,
                      std::vector<std::optional<SampleResult>>& results);
  void choose_by_screen(const Block& block, const SampleRequests& requests,
                        std::vector<std::optional<SampleResult>>& results);

  std::shared_ptr<Graph> graph_;
  bool screens_;
  std::optional<Screen> screen_;
  double savings_;  // What screening has gained of late, in exact passes over the layer.
  long long num_screened_ = 0;
};

}  // namespace samewise
