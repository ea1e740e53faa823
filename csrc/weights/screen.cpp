#include "weights/screen.h"

#include <algorithm>
#include <cmath>

#include "common.h"

namespace samewise {
namespace {

// With norms and biases below this, no sum overflows.
constexpr float kLargest = 1e15f;
// Added to every norm, it outweighs whatever underflow can lose: at most 2^-149 for each operation.
constexpr double kSmallest = 1e-15;
constexpr int kMaxDepth = 1 << 16;

// Not below the norm of value(0) to value(count - 1), each of which may have been rounded to float32.
template <class Value>
float norm_above(int count, Value value) {
  constexpr int kChains = 8;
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
      rounded_(std::make_shared<Matrix>(exact->matrix->device, exact->matrix->outputs, exact->matrix->depth,
                                        Storage::int8, false),
               {}, Activation::none),
      errors_(round_up(exact->matrix->outputs, kLanes)),
      norms_(errors_.size()) {
  const Matrix& weights = *exact->matrix;
  Device& device = *weights.device;
  rounded_.matrix->fill([&](int token, float* values) { return weights.read(token, values), values; });
  const float* const balance = rounded_.matrix->balance();
  const size_t depth = weights.depth;
  float* const scratch = device.scratch.hold_floats(2 * depth * device.pool.threads());
  device.pool.run(ceil_div(weights.outputs, kLanes), [&](int panel, int thread) {
    float *const w = scratch + 2 * depth * thread, *const near = w + depth;
    for (int token = panel * kLanes; token < std::min(weights.outputs, (panel + 1) * kLanes); ++token) {
      weights.read(token, w), rounded_.matrix->read(token, near);
      for (size_t k = 0; k < depth; ++k) w[k] /= balance[k], near[k] /= balance[k];
      const float size = norm_above(weights.depth, [=](int k) { return w[k]; });
      // Reading W back rounds it, by less than the second term.
      errors_[token] = norm_above(weights.depth, [=](int k) { return w[k] - near[k]; }) + size * 0x1p-22f;
      norms_[token] = size + errors_[token];
    }
  });
  const auto is_small = [](float x) { return std::fabs(x) < kLargest; };
  is_bounded_ = weights.depth <= kMaxDepth && std::all_of(norms_.begin(), norms_.end(), is_small) &&
                (!exact->bias() || std::all_of(exact->bias(), exact->bias() + weights.outputs, is_small));
}

std::optional<Slack> Screen::slack_of(const float* x, const float* lost) const {
  const int depth = exact->matrix->depth;
  const float* const balance = rounded_.matrix->balance();
  const float size = norm_above(depth, [=](int k) { return x[k] * balance[k]; });
  const float error = norm_above(depth, [=](int k) { return lost[k]; });
  if (!is_bounded_ || !std::isfinite(size + error)) return {};
  const float drift = 8 * static_cast<float>(depth + 8) * 0x1p-24f;
  return Slack{errors_.data(), norms_.data(), exact->bias(), size, error + drift * (size + error)};
}

std::vector<std::optional<Slack>> Screen::estimate(Rows x, int rows, Rows estimates) {
  const size_t stride = round_up(exact->matrix->depth, kBlockDepth);
  const Rows lost{lost_.hold_floats(rows * stride), stride};
  rounded_.run(x, rows, {}, estimates, lost);
  std::vector<std::optional<Slack>> slacks(rows);
  exact->matrix->device->for_each_row(
      rows, [&](int row) { slacks[row] = slack_of(x.data + row * x.stride, lost.data + row * stride); });
  return slacks;
}

}  // namespace samewise
