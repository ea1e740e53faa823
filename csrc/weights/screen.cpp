// The terms of the bound in screen.h: `error` and `norm` once for each token, and their factors for each row.
#include "weights/screen.h"

namespace samewise {
namespace {

// With norms and biases below this, no sum overflows.
constexpr float kLargest = 1e15f;
// Added to every norm, it outweighs whatever underflow can lose: at most 2^-149 for each operation.
constexpr double kSmallest = 1e-15;
// Keeps a chain's roundings far within the proof's nu < 1/2.
constexpr int kMaxK = 1 << 16;

// Not below the norm of value(0) to value(count - 1), each of which may have been rounded to float32.
template <class Value>
float norm_above(int count, Value value) {
  constexpr int kChains = 8;  // Independent sums, so that no addition waits for the one before.
  double squares[kChains] = {}, total = 0;
  int i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int j = 0; j < kChains; ++j) squares[j] += 1.0 * value(i + j) * value(i + j);
  }
  for (; i < count; ++i) total += 1.0 * value(i) * value(i);
  for (double sum : squares) total += sum;
  const double norm = std::sqrt(total) * (1 + 1e-5) + kSmallest;
  return norm < kLargest ? static_cast<float>(norm) : INFINITY;
}

}  // namespace

Screen::Screen(std::shared_ptr<const Linear> layer)
    : exact(std::move(layer)),
      quantized_(exact->matrix->rounded(Storage::int8), {}, Activation::none),
      errors_(round_up(exact->matrix->outputs, kLanes)),
      norms_(errors_.size()) {
  const Matrix& weights = *exact->matrix;
  const float* const smoothing = quantized_.matrix->smoothing();
  const int k = weights.k;
  weights.device->run_with_scratch(ceil_div(weights.outputs, kLanes), 2 * k, [&](int panel, float* scratch) {
    float *const w = scratch, *const rounded = scratch + k;
    for (int token = panel * kLanes; token < std::min(weights.outputs, (panel + 1) * kLanes); ++token) {
      weights.read(token, w);
      quantized_.matrix->read(token, rounded);
      for (int i = 0; i < k; ++i) {
        w[i] /= smoothing[i];
        rounded[i] /= smoothing[i];
      }
      const float size = norm_above(k, [=](int i) { return w[i]; });
      // Reading W back rounds it, by less than the second term.
      errors_[token] = norm_above(k, [=](int i) { return w[i] - rounded[i]; }) + size * 0x1p-22f;
      norms_[token] = size + errors_[token];
    }
  });
  const auto is_small = [](float x) { return std::fabs(x) < kLargest; };
  is_bounded_ = k <= kMaxK && std::all_of(norms_.begin(), norms_.end(), is_small) &&
                (!exact->bias() || std::all_of(exact->bias(), exact->bias() + weights.outputs, is_small));
}

std::optional<ErrorBound> Screen::bound_for(const float* x, const float* x_errors) const {
  const int k = exact->matrix->k;
  const float* const smoothing = quantized_.matrix->smoothing();
  const float size = norm_above(k, [=](int i) { return x[i] * smoothing[i]; });
  const float error = norm_above(k, [=](int i) { return x_errors[i]; });
  if (!is_bounded_ || !std::isfinite(size + error)) return {};
  const float drift = 8 * static_cast<float>(k + 8) * 0x1p-24f;
  return ErrorBound{errors_.data(), norms_.data(), exact->bias(), size, error + drift * (size + error)};
}

std::vector<std::optional<ErrorBound>> Screen::estimate(Rows x, int rows, Rows estimates) {
  const size_t stride = round_up(exact->matrix->k, kQuantBlock);
  const Rows x_errors{x_errors_.reserve_floats(rows * stride), stride};
  quantized_.run(x, rows, {}, estimates, x_errors);
  std::vector<std::optional<ErrorBound>> bounds(rows);
  exact->matrix->device->for_each_row(
      rows, [&](int row) { bounds[row] = bound_for(x.data + row * x.stride, x_errors.data + row * stride); });
  return bounds;
}

}  // namespace samewise
