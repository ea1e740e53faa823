#include "head.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "common.h"
#include "selector/bounded.h"
#include "selector/selector.h"

namespace samewise {
namespace {

// Bounds the memory of the logits.
constexpr size_t kBlockRows = 48;
// From about this many rows on, a product is bound by arithmetic and no longer by reading its weights.
constexpr size_t kBusyRows = 16;
// Bounds are loose on some models. Screening stops when it has lost its savings, and each step without it earns a
// little towards another try, so the worst case costs under one percent of the layer.
constexpr double kMostSavings = 8, kEarnedByWaiting = 1.0 / 256;

const std::string kEstimating = "head: screen", kSelecting = "head: selector";

}  // namespace

Head::Head(std::shared_ptr<Program> program, bool screens)
    : program_(std::move(program)), screens_(screens && program_->last_layer()), savings_(kMostSavings / 4) {}

// Neighbouring picks at one position share their row.
std::vector<Head::Block> Head::split(const std::vector<Pick>& picks, const std::vector<size_t>& which, Rows hidden,
                                     int width) {
  std::vector<Block> blocks;
  for (size_t index : which) {
    const float* const row = hidden.data + picks[index].position * hidden.stride;
    if (blocks.empty() || row != blocks.back().pass.input.back()) {
      if (blocks.empty() || blocks.back().pass.input.size() == kBlockRows) blocks.emplace_back();
      Pass& pass = blocks.back().pass;
      pass.input.push_back(row), ++pass.rows, pass.input_width = width;
    }
    blocks.back().picks.push_back(index), blocks.back().rows.push_back(blocks.back().pass.rows - 1);
  }
  return blocks;
}

// Beside a pick that needs all the exact weights anyway, a few more rows cost less than reading the copy too.
bool Head::should_screen(size_t eligible, size_t all) {
  if (!screens_ || eligible == 0 || (eligible < all && eligible < 2 * kBusyRows)) return false;
  if (savings_ <= 0) savings_ += kEarnedByWaiting;
  return savings_ > 0;
}

std::vector<Choice> Head::choose(const std::vector<Pick>& picks, Rows hidden, int width) {
  std::vector<std::optional<Choice>> choices(picks.size());
  const auto those = [&](auto is_wanted) {
    std::vector<size_t> which;
    for (size_t i = 0; i < picks.size(); ++i) {
      if (is_wanted(i)) which.push_back(i);
    }
    return which;
  };
  const auto eligible = those([&](size_t i) { return needs_only_the_winner(picks[i]); });
  if (should_screen(eligible.size(), picks.size())) {
    for (const Block& block : split(picks, eligible, hidden, width)) choose_by_screen(block, picks, choices);
  }
  for (const Block& block : split(picks, those([&](size_t i) { return !choices[i]; }), hidden, width)) {
    choose_exactly(block, picks, choices);
  }
  std::vector<Choice> result;
  for (auto& choice : choices) result.push_back(std::move(*choice));
  return result;
}

void Head::choose_exactly(const Block& block, const std::vector<Pick>& picks,
                          std::vector<std::optional<Choice>>& choices) {
  Device& device = *program_->device;
  const Rows logits = program_->run(block.pass);
  const Meter::Section section(device.meter, kSelecting);
  for_each_pick(device, block.picks.size(), program_->result_width(), [&](int i, Scores scores, Scores scratch) {
    const size_t pick = block.picks[i];
    choices[pick] = samewise::choose(picks[pick], logits.data + block.rows[i] * logits.stride, scores, scratch);
  });
}

void Head::choose_by_screen(const Block& block, const std::vector<Pick>& picks,
                            std::vector<std::optional<Choice>>& choices) {
  Device& device = *program_->device;
  if (!screen_) screen_.emplace(program_->last_layer());
  Rows x, estimates;
  std::tie(x, estimates) = program_->run_up_to_last_layer(block.pass);
  std::vector<std::optional<Slack>> slacks;
  {
    const Meter::Section section(device.meter, kEstimating);
    slacks = screen_->estimate(x, block.pass.rows, estimates);
  }

  const Meter::Section section(device.meter, kSelecting);
  const int vocabulary = program_->result_width(), panels = ceil_div(vocabulary, kLanes);
  std::vector<int> computed(block.picks.size());
  for_each_pick(device, block.picks.size(), vocabulary, [&](int i, Scores scores, Scores scratch) {
    const size_t pick = block.picks[i], row = block.rows[i];
    if (!slacks[row]) return;
    int count = 0;
    const auto compute = [&](int panel, float* logits) {
      screen_->exact->run_panel(x.data + row * x.stride, panel, logits), ++count;
    };
    const BoundedLogits logits{estimates.data + row * estimates.stride, *slacks[row], compute, panels / 4 + 4};
    choices[pick] = choose_within_bounds(picks[pick], logits, scores, scratch);
    computed[i] = count;
  });

  // The estimates cost about 0.6 of the exact product, and a panel on its own twice its share of a pass.
  const auto passes = [](double rows) { return rows > 0 ? std::max(1.0, rows / kBusyRows) : 0.0; };
  const auto left = std::count_if(block.picks.begin(), block.picks.end(), [&](size_t pick) { return !choices[pick]; });
  const int singly = std::accumulate(computed.begin(), computed.end(), 0), free = 8 * static_cast<int>(computed.size());
  const double spent = passes(static_cast<double>(left)) + 2.0 * std::max(0, singly - free) / panels;
  savings_ = std::min(kMostSavings, savings_ + 0.4 * passes(block.pass.rows) - spent);
  screened_ += static_cast<long long>(block.picks.size()) - left;
}

}  // namespace samewise
