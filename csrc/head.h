// From the decoder's result to the choices: the output layer, the selector, and screening where it pays.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "program.h"
#include "screen.h"
#include "selector/pick.h"

namespace samewise {

class Head {
 public:
  // The program takes the decoder's result as its input. The 8-bit copy is made when a pick first needs it.
  Head(std::shared_ptr<Program> program, bool screens);

  // The caller holds the device's turn.
  std::vector<Choice> choose(const std::vector<Pick>& picks, Rows hidden, int width);

  // How many choices screening has made.
  long long screened() const { return screened_; }

 private:
  // Some picks, and the rows that they are made from.
  struct Block {
    Pass pass;
    std::vector<size_t> picks, rows;
  };

  static std::vector<Block> split(const std::vector<Pick>& picks, const std::vector<size_t>& which, Rows hidden,
                                  int width);
  bool should_screen(size_t eligible, size_t all);
  void choose_exactly(const Block& block, const std::vector<Pick>& picks, std::vector<std::optional<Choice>>& choices);
  void choose_by_screen(const Block& block, const std::vector<Pick>& picks,
                        std::vector<std::optional<Choice>>& choices);

  std::shared_ptr<Program> program_;
  bool screens_;
  std::optional<Screen> screen_;
  double savings_;  // What screening has gained of late, in exact passes over the layer.
  long long screened_ = 0;
};

}  // namespace samewise
