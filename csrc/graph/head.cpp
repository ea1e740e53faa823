#include "graph/head.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "common.h"
#include "sampler/sampler.h"
#include "sampler/screening.h"

namespace samewise {
namespace {

// Bounds the memory of the logits.
constexpr size_t kBlockRows = 48;
// From about this many rows on, a product is bound by arithmetic and no longer by reading its weights.
constexpr size_t kBusyRows = 16;
// Bounds are loose on some models. Screening stops when it has lost its savings, and each step without it earns a
// little towards another try, so the worst case costs under one percent of the layer.
constexpr double kMostSavings = 8, kEarnedByWaiting = 1.0 / 256;

const std::string kEstimating = "head: screen", kSelecting = "head: sampler";

}  // namespace

Head::Head(std::shared_ptr<Graph> graph, bool screens)
    : graph_(std::move(graph)), screens_(screens && graph_->last_layer()), savings_(kMostSavings / 4) {}

// Neighbouring picks at one position share their row.
std::vector<Head::Block> Head::split(const SampleRequests& requests, const std::vector<size_t>& which, Rows hidden,
                                     int width) {
  std::vector<Block> blocks;
  for (size_t index : which) {
    const float* const row = hidden.data + requests[index].row * hidden.stride;
    if (blocks.empty() || row != blocks.back().pass.input.back()) {
      if (blocks.empty() || blocks.back().pass.input.size() == kBlockRows) blocks.emplace_back();
      Pass& pass = blocks.back().pass;
      pass.input.push_back(row), ++pass.rows, pass.input_width = width;
    }
    blocks.back().requests.push_back(index), blocks.back().rows.push_back(blocks.back().pass.rows - 1);
  }
  return blocks;
}

// Beside a pick that needs all the exact weights anyway, a few more rows cost less than reading the copy too.
bool Head::should_screen(size_t eligible, size_t all) {
  if (!screens_ || eligible == 0 || (eligible < all && eligible < 2 * kBusyRows)) return false;
  if (savings_ <= 0) savings_ += kEarnedByWaiting;
  return savings_ > 0;
}

std::vector<SampleResult> Head::sample(const SampleRequests& requests, Rows hidden, int width) {
  std::vector<std::optional<SampleResult>> results(requests.size());
  const auto those = [&](auto is_wanted) {
    std::vector<size_t> which;
    for (size_t i = 0; i < requests.size(); ++i) {
      if (is_wanted(i)) which.push_back(i);
    }
    return which;
  };
  const auto eligible = those([&](size_t i) { return needs_only_the_winner(requests[i]); });
  if (should_screen(eligible.size(), requests.size())) {
    for (const Block& block : split(requests, eligible, hidden, width)) choose_by_screen(block, requests, results);
  }
  for (const Block& block : split(requests, those([&](size_t i) { return !results[i]; }), hidden, width)) {
    choose_exactly(block, requests, results);
  }
  std::vector<SampleResult> unwrapped;
  for (auto& result : results) unwrapped.push_back(std::move(*result));
  return unwrapped;
}

void Head::choose_exactly(const Block& block, const SampleRequests& requests,
                          std::vector<std::optional<SampleResult>>& results) {
  Device& device = *graph_->device;
  const Rows logits = graph_->run(block.pass);
  const Profiler::Section section(device.profiler, kSelecting);
  for_each_request(device, block.requests.size(), graph_->result_width(), [&](int i, Scores scores, Scores scratch) {
    const size_t request = block.requests[i];
    results[request] =
        samewise::sample(requests[request], logits.data + block.rows[i] * logits.stride, scores, scratch);
  });
}

void Head::choose_by_screen(const Block& block, const SampleRequests& requests,
                            std::vector<std::optional<SampleResult>>& results) {
  Device& device = *graph_->device;
  if (!screen_) screen_.emplace(graph_->last_layer());
  Rows x, estimates;
  std::tie(x, estimates) = graph_->run_up_to_last_layer(block.pass);
  std::vector<std::optional<Slack>> slacks;
  {
    const Profiler::Section section(device.profiler, kEstimating);
    slacks = screen_->estimate(x, block.pass.rows, estimates);
  }

  const Profiler::Section section(device.profiler, kSelecting);
  const int vocabulary = graph_->result_width(), panels = ceil_div(vocabulary, kLanes);
  std::vector<int> computed(block.requests.size());
  for_each_request(device, block.requests.size(), vocabulary, [&](int i, Scores scores, Scores scratch) {
    const size_t request = block.requests[i], row = block.rows[i];
    if (!slacks[row]) return;
    int count = 0;
    const auto compute = [&](int panel, float* logits) {
      screen_->exact->run_panel(x.data + row * x.stride, panel, logits), ++count;
    };
    const BoundedLogits logits{estimates.data + row * estimates.stride, *slacks[row], compute, panels / 4 + 4};
    results[request] = choose_within_bounds(requests[request], logits, scores, scratch);
    computed[i] = count;
  });

  // The estimates cost about 0.6 of the exact product, and a panel on its own twice its share of a pass.
  const auto passes = [](double rows) { return rows > 0 ? std::max(1.0, rows / kBusyRows) : 0.0; };
  const auto left =
      std::count_if(block.requests.begin(), block.requests.end(), [&](size_t request) { return !results[request]; });
  const int singly = std::accumulate(computed.begin(), computed.end(), 0), free = 8 * static_cast<int>(computed.size());
  const double spent = passes(static_cast<double>(left)) + 2.0 * std::max(0, singly - free) / panels;
  savings_ = std::min(kMostSavings, savings_ + 0.4 * passes(block.pass.rows) - spent);
  num_screened_ += static_cast<long long>(block.requests.size()) - left;
}

}  // namespace samewise
