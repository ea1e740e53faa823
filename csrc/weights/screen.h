// Screening, first half: upper bounds on every logit, from an int8 copy of the output layer. sampler/screening.cpp then
// computes exactly only the tokens that can still win.
//
// Let x be a row and w a token's weights, both after the copy's smoothing, which changes no product. Let X and W be
// their rounded forms, and |.| the Euclidean norm. Then
//   x.w - X.W = x.(w - W) + (x - X).W  <=  |x| |w - W| + |x - X| |W|         (Cauchy-Schwarz).
// A chain of n roundings moves a sum by at most 2nu times the sum of its terms' sizes, where u = 2^-24 and nu < 1/2.
// That covers the exact kernel, whose terms add up to at most |x| |w|, and the integer one, at most |X| |W|. With
//   error >= |w - W|,   norm >= |w| + error,   drift = 8 (k + 8) u,
// the exact kernel's result is therefore at most
//   estimate + |x| error + (|x - X| + drift (|x| + |x - X|)) norm,
// and drift has room for the roundings in this formula itself. Adding the bias keeps the order, as every rounding does.
#pragma once

#include "weights/linear.h"

namespace samewise {

class Screen {
 public:
  // The layer is plain. The caller holds the device's lock, here and for `estimate`.
  explicit Screen(std::shared_ptr<const Linear> layer);

  // Writes the rows' estimates. A row gets no bound if a logit might overflow, or anything is not finite.
  std::vector<std::optional<ErrorBound>> estimate(Rows x, int rows, Rows estimates);

  const std::shared_ptr<const Linear> exact;

 private:
  std::optional<ErrorBound> bound_for(const float* x, const float* x_errors) const;

  Linear quantized_;
  std::vector<float> errors_, norms_;
  bool is_bounded_;
  Mapping x_errors_;
};

}  // namespace samewise
