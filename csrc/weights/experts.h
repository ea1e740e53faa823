// A mixture of experts: each row goes through the few gated feed-forward blocks that its router scores highest.
#pragma once

#include "weights/linear.h"

namespace samewise {

class Experts {
 public:
  // For each expert, its gated matrix and its down projection.
  using Matrices = std::vector<std::pair<std::shared_ptr<Matrix>, std::shared_ptr<Matrix>>>;

  // If it `normalizes`, the chosen experts' shares add up to 1.
  Experts(const Matrices& matrices, Activation activation, int top_k, bool normalizes);

  // It reads each chosen expert once, for all its rows. A row adds its experts up in the order of their numbers.
  void run(Rows x, Rows router_logits, int rows, Rows y, Mapping& memory) const;

  int count() const { return static_cast<int>(widening_.size()); }
  const Matrix& first() const { return *widening_[0].matrix; }
  double multiply_adds_per_row() const { return 3.0 * top_k_ * first().k * first().outputs; }

 private:
  struct Choice {
    int expert, row;
    float share;
  };

  std::vector<Choice> route(Rows logits, int rows) const;

  std::vector<Linear> widening_, narrowing_;
  int top_k_;
  bool normalizes_;
};

}  // namespace samewise
