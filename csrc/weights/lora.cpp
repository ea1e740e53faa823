// Packs an adapter's matrices, and shares the product with its down matrices out among the threads.
#include "weights/lora.h"

namespace samewise {
namespace {

// Enough to be worth reading a panel for, and few enough that one adapter's prefill is shared among the threads.
constexpr int kTaskRows = 32;

}  // namespace

LowRank::LowRank(int outputs, int k, bool gated, const std::vector<LowRankView>& layers)
    : outputs(outputs), k(k), gated(gated) {
  require(is_extent(outputs) && is_extent(k) && !layers.empty(), "an adapter needs layers, and sizes from 1 to 2**24");
  int end = 0, rank = 0;
  for (const LowRankView& layer : layers) {
    require(is_extent(layer.rank) && is_extent(rank += layer.rank) && is_extent(layer.outputs) &&
                layer.first_output >= end && layer.first_output <= (gated ? 2 * outputs : outputs) - layer.outputs,
            "the adapter's layers do not fit the matrix");
    end = layer.first_output + layer.outputs;
  }
  down_.resize(ceil_div<size_t>(rank, kLanes) * k);
  pack_down(layers);
  pack_up(layers);
}

void LowRank::pack_down(const std::vector<LowRankView>& layers) {
  size_t column = 0;
  for (const LowRankView& layer : layers) {
    for (size_t r = 0; r < static_cast<size_t>(layer.rank); ++r, ++column) {
      for (int i = 0; i < k; ++i) down_[column / kLanes * k + i].lanes[column % kLanes] = layer.down[r * k + i];
    }
  }
}

void LowRank::pack_up(const std::vector<LowRankView>& layers) {
  // Calls f(packed column, where its layer's part of the hidden row starts, that layer's rank, its weights).
  const auto for_each_output = [&](auto f) {
    int first = 0;
    for (const LowRankView& layer : layers) {
      for (int i = 0; i < layer.outputs; ++i)
        f(packed_column(layer.first_output + i, outputs, gated), first, layer.rank,
          layer.up + size_t{1} * i * layer.rank);
      first += layer.rank;
    }
  };
  panels_.resize(2 * count_strips(outputs, gated));
  for_each_output([&](int column, int first, int rank, const float*) {
    LowRankPanel& panel = panels_[column / kLanes];
    if (!panel.rank) panel.first = first;
    panel.rank = first + rank - panel.first;
  });
  std::vector<size_t> starts{0};
  for (const LowRankPanel& panel : panels_) starts.push_back(starts.back() + panel.rank);
  up_.resize(starts.back());
  for_each_output([&](int column, int first, int rank, const float* weights) {
    Line* const lines = &up_[starts[column / kLanes] + first - panels_[column / kLanes].first];
    for (int r = 0; r < rank; ++r) lines[r].lanes[column % kLanes] = weights[r];
  });
  for (size_t i = 0; i < panels_.size(); ++i) panels_[i].weights = panels_[i].rank ? up_[starts[i]].lanes : nullptr;
}

// A token is a row of x with a single 1, so its hidden row is a row of A.
void LowRank::add_to_embedding(int token, float* row) const {
  for (int column = 0; column < outputs; column += kLanes) {
    const LowRankPanel& up = panels_[column / kLanes];
    Line sums{};
    for (int r = 0; r < up.rank; ++r) {
      const float hidden = down_panel((up.first + r) / kLanes)[token * kLanes + (up.first + r) % kLanes];
      for (int i = 0; i < kLanes; ++i) sums.lanes[i] += hidden * up.weights[r * kLanes + i];
    }
    for (int i = 0; i < std::min(kLanes, outputs - column); ++i) row[column + i] += sums.lanes[i];
  }
}

LowRankRows::LowRankRows(const Matrix& matrix, int slot, Rows x, const RowLoras& loras) {
  // The rows of one adapter come together, so that they share each read of its weights.
  std::vector<std::pair<const LowRank*, size_t>> changed;
  size_t floats = 0;
  for (size_t row = 0; row < loras.size(); ++row) {
    if (const LowRank* const change = low_rank_of(loras[row], slot)) {
      require(change->k == matrix.k && change->outputs == matrix.outputs && change->gated == matrix.gated,
              "the adapter does not fit the matrix");
      changed.emplace_back(change, row);
      floats += change->down_panels() * kLanes;
    }
  }
  if (changed.empty()) return;
  std::sort(changed.begin(), changed.end(), [](auto& a, auto& b) { return std::less<>()(a.first, b.first); });

  struct Task {
    size_t first;  // In `changed`.
    int rows, panel;
  };
  std::vector<Task> tasks;
  Device& device = *matrix.device;
  rows_.resize(loras.size());
  hidden_.reset(new float[floats]);
  float* next = hidden_.get();
  for (size_t first = 0, end = 0; first < changed.size(); first = end) {
    const LowRank& change = *changed[first].first;
    for (; end < changed.size() && end < first + kTaskRows && changed[end].first == &change; ++end) {
      rows_[changed[end].second] = {next, change.up_panels()};
      next += change.down_panels() * kLanes;
    }
    for (int panel = 0; panel < change.down_panels(); ++panel)
      tasks.push_back({first, static_cast<int>(end - first), panel});
    const bool is_first_read = first == 0 || changed[first - 1].first != &change;
    device.profiler.count(1.0 * is_first_read * change.bytes(), 1.0 * (end - first) * change.bytes() / sizeof(float));
  }

  device.pool.run(static_cast<int>(tasks.size()), [&](int index, int) {
    const Task& task = tasks[index];
    const float* inputs[kTaskRows];
    float* outputs[kTaskRows];
    for (int i = 0; i < task.rows; ++i) {
      const size_t row = changed[task.first + i].second;
      inputs[i] = x.data + row * x.stride;
      outputs[i] = rows_[row].hidden + task.panel * kLanes;
    }
    device.kernels.low_rank_down(changed[task.first].first->down_panel(task.panel), matrix.k, inputs, outputs,
                                 task.rows);
  });
}

}  // namespace samewise
