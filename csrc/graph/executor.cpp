// A step is checked whole before any of it runs: page copies, the encoder, the decoder, and then the head.
#include "graph/executor.h"

namespace samewise {
namespace {

void add_features(const std::vector<float>& features, int rows, ForwardBatch& batch) {
  const size_t width = features.size() / rows;
  require(is_extent(width) && width * rows == features.size() &&
              (batch.input.empty() || width == static_cast<size_t>(batch.input_width)),
          "the features need a row of one width for each token");
  batch.input_width = static_cast<int>(width);
  for (int row = 0; row < rows; ++row) batch.input.push_back(&features[row * width]);
}

// Has the decoder read the attention that the requests ask for. Returns the room for it, with an entry for each.
std::vector<std::vector<float>> add_attention_reads(const SampleRequests& requests, ForwardBatch& decoder) {
  std::vector<std::vector<float>> weights(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    const AttentionHeads& heads = requests.params[i]->alignment_heads;
    if (heads.empty()) continue;
    const int row = requests.rows[i];
    const auto source = std::find_if(decoder.source.begin(), decoder.source.end(),
                                     [=](const Segment& each) { return row < each.first_token + each.num_tokens; });
    require(source != decoder.source.end(), "this model has no encoder");
    weights[i].resize(heads.size() * source->num_keys);
    decoder.attention_reads.push_back({row, &*source, &heads, weights[i].data()});
  }
  return weights;
}

}  // namespace

Executor::Executor(std::shared_ptr<Graph> encoder, std::shared_ptr<Graph> decoder, std::shared_ptr<Graph> head,
                   int num_pages, bool screens)
    : encoder_(std::move(encoder)), decoder_(std::move(decoder)), num_pages_(num_pages) {
  require(decoder_ && head && head != decoder_ && decoder_->result_width() && head->result_width(),
          "the decoder and the head need results");
  const PageLayout& layout = decoder_->layout;
  for (const auto& graph : {encoder_, head}) {
    require(!graph || (graph->device == decoder_->device && graph->layout.matches(layout)),
            "a model's graphs share one device and one page layout");
  }
  require(is_extent(num_pages), "the pool must have from 1 to 2**24 pages");
  pages_ = std::make_shared<Mapping>(num_pages * layout.page_floats * sizeof(float));
  head_.emplace(std::move(head), screens);
}

std::shared_ptr<Executor> Executor::with_graphs(std::shared_ptr<Graph> decoder, std::shared_ptr<Graph> head) const {
  require(decoder && decoder->device == decoder_->device && decoder->layout.matches(decoder_->layout),
          "a model's graphs share one device and one page layout");
  auto other = std::make_shared<Executor>(encoder_, std::move(decoder), std::move(head), 1, false);
  other->num_pages_ = num_pages_;
  other->pages_ = pages_;
  return other;
}

void Executor::check_page(int page) const { require(page >= 0 && page < num_pages_, "a page is outside the pool"); }

// What lies behind a window of the token at `start` is never read, and may be anything.
void Executor::check_pages(IdView pages, int start, long long tokens) const {
  const std::vector<int>& windows = layout().windows;
  require(is_extent(tokens) && pages.size() / windows.size() * kPageTokens >= static_cast<size_t>(tokens),
          "a sequence has too few pages");
  for (size_t group = 0; group < windows.size(); ++group) {
    const size_t first = windows[group] ? std::max(0, start + 1 - windows[group]) / kPageTokens : 0;
    for (size_t i = first * windows.size() + group; i < pages.size(); i += windows.size()) check_page(pages.begin()[i]);
  }
}

void Executor::add_states(IdView pages, Segment& segment) const {
  const size_t count = pages.size() / layout().state_pages, num_read = segment.first_position > 0;
  require(count * layout().state_pages == pages.size() && count > num_read && count <= num_read + segment.num_tokens,
          "a span has too few or too many recurrent states");
  for (int page : pages) check_page(page);
  segment.states = pages.begin();
  segment.num_written_states = static_cast<int>(count - num_read);
}

ForwardBatch Executor::make_batch(const Spans& spans, bool with_sources) const {
  ForwardBatch batch;
  batch.pages = pages_->floats();
  batch.tokens = spans.tokens.values;
  for (size_t i = 0; i < spans.starts.size(); ++i) {
    const int start = spans.starts[i], count = static_cast<int>(spans.tokens[i].size());
    require(start >= 0 && is_extent(count) && is_extent(batch.num_tokens + count),
            "a span needs tokens and a position");
    check_pages(spans.pages[i], start, 1LL * start + count);
    batch.own.push_back({batch.num_tokens, count, start, spans.pages[i].begin(), start + count});
    if (!spans.states.offsets.empty()) add_states(spans.states[i], batch.own.back());
    if (!spans.are_long.empty() && spans.are_long[i]) {
      batch.are_long.resize(batch.tokens.size());
      std::fill_n(batch.are_long.begin() + batch.num_tokens, count, true);
    }
    if (with_sources) {
      const IdView pages = spans.source_pages[i];
      const int length = spans.source_lengths[i];
      check_pages(pages, 0, length);
      // Neighbours with one source, such as beams, read it as the queries of one sequence.
      if (i > 0 && spans.source_lengths[i - 1] == length && spans.source_pages[i - 1] == pages) {
        batch.source.back().num_tokens += count;
      } else {
        batch.source.push_back({batch.num_tokens, count, 0, pages.begin(), length});
      }
    }
    if (!spans.features.empty()) add_features(spans.features[i], count, batch);
    for (int position = start; position < start + count; ++position) batch.positions.push_back(position);
    if (const Lora* const lora = spans.loras[i].get()) {
      batch.loras.resize(batch.tokens.size());
      std::fill_n(batch.loras.begin() + batch.num_tokens, count, lora);
    }
    batch.num_tokens += count;
  }
  batch.is_independent = are_independent(batch.own, layout().groups());
  return batch;
}

std::vector<SampleResult> Executor::execute(const StepPlan& plan) {
  require(encoder_ || plan.encoder.starts.empty(), "this model has no encoder");
  ForwardBatch encoder = make_batch(plan.encoder, false), decoder = make_batch(plan.decoder, has_encoder());
  for (int page : plan.copy_from) check_page(page);
  for (int page : plan.copy_to) check_page(page);
  for (int row : plan.samples.rows)
    require(row >= 0 && row < decoder.num_tokens, "a sample request is outside the step");
  std::vector<std::vector<float>> attention = add_attention_reads(plan.samples, decoder);

  Device::Lock lock(*decoder_->device);
  if (!plan.copy_from.empty()) copy_pages(plan.copy_from, plan.copy_to);
  if (encoder.num_tokens) encoder_->run(encoder);
  if (!plan.samples.size()) {
    if (decoder.num_tokens) decoder_->run_for_effects(decoder);
    return {};
  }
  std::vector<SampleResult> results =
      head_->sample(plan.samples, {decoder_->run(decoder), decoder_->result_width(), decoder});
  for (size_t i = 0; i < results.size(); ++i) results[i].attention = std::move(attention[i]);
  return results;
}

// Part by part, each in the plan's order: a page that one copy reads may be the next one's target.
void Executor::copy_pages(const Ids& from, const Ids& to) {
  static const std::string kName = "decoder: page copies";
  Device& device = *decoder_->device;
  constexpr int kPartFloats = 4096;
  const size_t page_floats = layout().page_floats;
  const Profiler::Section section(device.profiler, kName);
  device.profiler.count(2.0 * from.size() * page_floats * sizeof(float), 0);
  device.pool.run(static_cast<int>(ceil_div(page_floats, kPartFloats)), [&](size_t part, int) {
    float* const start = pages_->floats() + part * kPartFloats;
    const size_t count = std::min<size_t>(kPartFloats, page_floats - part * kPartFloats);
    for (size_t i = 0; i < from.size(); ++i)
      std::memmove(start + to[i] * page_floats, start + from[i] * page_floats, count * sizeof(float));
  });
}

}  // namespace samewise
