#include "weights/experts.h"

namespace samewise {

Experts::Experts(const Matrices& matrices, Activation activation, int top_k, bool normalizes)
    : top_k_(top_k), normalizes_(normalizes) {
  require(top_k > 0 && static_cast<size_t>(top_k) <= matrices.size(), "a row needs from one to all of the experts");
  for (const auto& [wide, down] : matrices) {
    require(wide && down, "an expert lacks a matrix");
    widening_.emplace_back(wide, std::vector<float>(), activation);
    narrowing_.emplace_back(down, std::vector<float>(), Activation::none);
    require(wide->gated && !down->gated && wide->device == first().device && down->device == wide->device &&
                wide->k == first().k && wide->outputs == first().outputs && down->k == wide->outputs &&
                down->outputs == wide->k,
            "the experts' matrices do not fit each other");
  }
}

// Sorted by expert. Logits that are not finite give shares of NaN.
std::vector<Experts::Choice> Experts::route(Rows logits, int rows) const {
  Device& device = *first().device;
  const KernelSet& kernels = device.kernels;
  std::vector<Choice> choices(size_t{1} * rows * top_k_);
  device.for_each_row(rows, [&](int row) {
    std::vector<float> scores(round_up(count(), kLanes)), shares(scores.size(), NAN);
    std::vector<int> order(count());
    std::iota(order.begin(), order.end(), 0);
    const float highest = kernels.copy_finite(logits.data + row * logits.stride, count(), scores.data());
    if (!std::isnan(highest)) {
      const float log_sum = kernels.log_sum_exp(scores.data(), count(), highest);
      kernels.softmax(scores.data(), count(), highest, log_sum, shares.data());
      std::partial_sort(order.begin(), order.begin() + top_k_, order.end(),
                        [&](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); });
    }
    float total = 0;
    for (int i = 0; i < top_k_; ++i) total += shares[order[i]];
    for (int i = 0; i < top_k_; ++i)
      choices[size_t{1} * row * top_k_ + i] = {order[i], row, shares[order[i]] / (normalizes_ ? total : 1)};
  });
  std::stable_sort(choices.begin(), choices.end(), [](auto& a, auto& b) { return a.expert < b.expert; });
  return choices;
}

void Experts::run(Rows x, Rows router_logits, int rows, Rows y, Mapping& memory) const {
  // Experts go together while they have fewer rows than this, whose inputs and outputs then stay in the cache.
  constexpr int kTogetherRows = 64;
  Device& device = *first().device;
  const int width = first().k;
  const size_t stride = round_up(width, kStripColumns) + kLanes, capacity = rows + kTogetherRows;
  const size_t inner_stride = round_up(first().outputs, kStripColumns) + kLanes;
  float* const start = memory.reserve_floats(capacity * (stride + inner_stride) + kStripColumns);
  const Rows own{start, stride}, hidden{start + capacity * stride, inner_stride};
  const auto from = [](Rows all, size_t row) { return Rows{all.data + row * all.stride, all.stride}; };

  const std::vector<Choice> choices = route(router_logits, rows);
  device.for_each_row(rows, [&](int row) { std::fill_n(from(y, row).data, width, 0.0f); });
  for (const Choice *chosen = choices.data(), *const end = chosen + choices.size(); chosen != end;) {
    std::vector<Linear::Product> widening, narrowing;
    int taken = 0;
    while (taken < kTogetherRows && chosen + taken != end) {
      const int expert = chosen[taken].expert;
      const Choice* const next = std::find_if(chosen + taken, end, [&](auto& each) { return each.expert != expert; });
      const int count = static_cast<int>(next - chosen) - taken;
      widening.push_back({widening_[expert], from(own, taken), count, from(hidden, taken)});
      narrowing.push_back({narrowing_[expert], from(hidden, taken), count, from(own, taken)});
      taken += count;
    }
    device.for_each_row(taken, [&](int i) { std::copy_n(from(x, chosen[i].row).data, width, from(own, i).data); });
    Linear::run_together(widening);
    Linear::run_together(narrowing);
    for (const Linear::Product& product : narrowing) {
      device.for_each_row(product.rows, [&](int i) {
        float* const sums = from(y, chosen[i].row).data;
        std::transform(sums, sums + width, from(product.y, i).data, sums,
                       [share = chosen[i].share](float sum, float output) { return sum + output * share; });
      });
      chosen += product.rows;
    }
  }
}

}  // namespace samewise
