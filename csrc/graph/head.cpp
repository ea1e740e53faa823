// Screening changes no result, so whether to screen is only a question of cost. Costs here are rough, and in passes:
// one pass is the exact output layer for a few rows, which is the time to read its weights.
#include "graph/head.h"

#include <tuple>

#include "sampler/sampler.h"

namespace samewise {
namespace {

// Rows of logits at once. More would take more memory, and fewer would read the weights more often.
constexpr size_t kLogitRows = 48;
// From about this many rows on, a matmul is bound by arithmetic and no longer by reading its weights.
constexpr size_t kComputeBoundRows = 16;
// Bounds are loose on some models. Screening stops when it has lost its credit, and each step without it earns a
// little towards another try, so the worst case costs under one percent of the layer.
constexpr double kMaxCredit = 8, kCreditPerIdleStep = 1.0 / 256;
// The estimates cost about 0.6 of the exact matmul, and a panel on its own twice its share of a pass.
constexpr double kSavedByEstimates = 0.4, kLonePanelCost = 2;
// A request is not charged for this many panels, or a tiny vocabulary could never earn credit.
constexpr int kFreePanels = 8;

const std::string kScreenSection = "head: screen", kSamplerSection = "head: sampler";

double passes(double rows) { return rows > 0 ? std::max(1.0, rows / kComputeBoundRows) : 0.0; }

// Screening either gives a token, or leaves the result as it was.
bool is_pending(const SampleResult& result) { return result.candidates.empty(); }

}  // namespace

// It starts with a little credit, so that one loose step does not stop it.
Head::Head(std::shared_ptr<Graph> graph, bool screens)
    : graph_(std::move(graph)), screens_(screens && graph_->last_layer()), credit_(kMaxCredit / 4) {}

// Neighbouring requests for one token share their row.
template <class IsWanted>
std::vector<Head::Chunk> Head::split(const SampleRequests& requests, const HiddenStates& hidden, IsWanted is_wanted) {
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < requests.size(); ++i) {
    if (!is_wanted(i)) continue;
    const float* const row = hidden.rows.data + requests.rows[i] * hidden.rows.stride;
    if (chunks.empty() || row != chunks.back().batch.input.back()) {
      if (chunks.empty() || chunks.back().batch.input.size() == kLogitRows)
        chunks.emplace_back().batch.input_width = hidden.width;
      chunks.back().batch.input.push_back(row);
      chunks.back().batch.loras.push_back(hidden.batch.lora_of(requests.rows[i]));
      ++chunks.back().batch.num_tokens;
    }
    chunks.back().requests.push_back(i);
    chunks.back().rows.push_back(chunks.back().batch.num_tokens - 1);
  }
  return chunks;
}

// Beside a request that needs all the exact weights anyway, a few more rows cost less than reading the copy too.
bool Head::should_screen(size_t eligible, size_t all) {
  if (!screens_ || eligible == 0 || (eligible < all && eligible < 2 * kComputeBoundRows)) return false;
  if (credit_ <= 0) credit_ += kCreditPerIdleStep;
  return credit_ > 0;
}

std::vector<SampleResult> Head::sample(const SampleRequests& requests, const HiddenStates& hidden) {
  std::vector<SampleResult> results(requests.size());
  // The bounds are those of the layer without an adapter.
  const int slot = screens_ ? graph_->last_layer()->slot : kNoSlot;
  const auto is_eligible = [&](size_t i) {
    return allows_screening(requests[i]) && !low_rank_of(hidden.batch.lora_of(requests.rows[i]), slot);
  };
  size_t eligible = 0;
  for (size_t i = 0; i < requests.size(); ++i) eligible += is_eligible(i);
  if (should_screen(eligible, requests.size())) {
    for (const Chunk& chunk : split(requests, hidden, is_eligible)) run_screened(chunk, requests, results);
  }
  const auto is_left = [&](size_t i) { return is_pending(results[i]); };
  for (const Chunk& chunk : split(requests, hidden, is_left)) run_exact(chunk, requests, results);
  return results;
}

void Head::run_exact(const Chunk& chunk, const SampleRequests& requests, std::vector<SampleResult>& results) {
  Device& device = *graph_->device;
  const Rows logits = graph_->run(chunk.batch);
  const Profiler::Section section(device.profiler, kSamplerSection);
  for_each_request(device, chunk.requests.size(), graph_->result_width(), [&](int i, Scores scores, Scores scratch) {
    const size_t index = chunk.requests[i];
    results[index] = samewise::sample(requests[index], logits.data + chunk.rows[i] * logits.stride, scores, scratch);
  });
}

void Head::run_screened(const Chunk& chunk, const SampleRequests& requests, std::vector<SampleResult>& results) {
  Device& device = *graph_->device;
  if (!screen_) screen_.emplace(graph_->last_layer());
  Rows x, estimates;  // Not a structured binding, which a lambda may not capture in C++17.
  std::tie(x, estimates) = graph_->run_up_to_last_layer(chunk.batch);
  std::vector<std::optional<ErrorBound>> bounds;
  {
    const Profiler::Section section(device.profiler, kScreenSection);
    bounds = screen_->estimate(x, chunk.batch.num_tokens, estimates);
  }

  const Profiler::Section section(device.profiler, kSamplerSection);
  const int vocab_size = graph_->result_width(), panels = ceil_div(vocab_size, kLanes);
  // A quarter of the panels, one by one, cost half a pass, which is more than the estimates save. The four more are for
  // tiny vocabularies.
  const int max_panels = panels / 4 + 4, count = static_cast<int>(chunk.requests.size());
  std::vector<int> exact_panels(count);
  for_each_request(device, count, vocab_size, [&](int i, Scores scores, Scores scratch) {
    const size_t index = chunk.requests[i], row = chunk.rows[i];
    if (!bounds[row]) return;
    int computed = 0;
    const auto compute_panel = [&](int panel, float* logits) {
      screen_->exact->run_panel(x.data + row * x.stride, panel, logits);
      ++computed;
    };
    const BoundedLogits logits{estimates.data + row * estimates.stride, *bounds[row], compute_panel, max_panels};
    results[index] = sample_screened(requests[index], logits, scores, scratch);
    exact_panels[i] = computed;
  });

  const auto left =
      std::count_if(chunk.requests.begin(), chunk.requests.end(), [&](size_t i) { return is_pending(results[i]); });
  const int charged_panels = std::accumulate(exact_panels.begin(), exact_panels.end(), 0) - kFreePanels * count;
  const double spent = passes(static_cast<double>(left)) + kLonePanelCost * std::max(0, charged_panels) / panels;
  credit_ = std::min(kMaxCredit, credit_ + kSavedByEstimates * passes(chunk.batch.num_tokens) - spent);
  num_screened_ += count - left;
}

}  // namespace samewise
