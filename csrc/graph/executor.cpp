// A step is checked whole before any of it runs: page copies, the encoder, the decoder, and then the head.
#include "graph/executor.h"

namespace samewise {

Executor::Executor(std::shared_ptr<Graph> encoder, std::shared_ptr<Graph> decoder, std::shared_ptr<Graph> head,
                   int num_pages, bool screens)
    : encoder_(std::move(encoder)), decoder_(std::move(decoder)), num_pages_(num_pages) {
  require(decoder_ && head && head != decoder_ && decoder_->result_width() && head->result_width(),
          "the decoder and the head need results");
  const PageLayout& layout = decoder_->layout;
  for (const auto& graph : {encoder_, head}) {
    require(!graph || (graph->device == decoder_->device && graph->layout.page_floats == layout.page_floats),
            "a model's graphs share one device and one page layout");
  }
  require(is_extent(num_pages), "the pool must have from 1 to 2**24 pages");
  pages_ = std::make_shared<Mapping>(num_pages * layout.page_floats * sizeof(float));
  head_.emplace(std::move(head), screens);
}

std::shared_ptr<Executor> Executor::with_graphs(std::shared_ptr<Graph> decoder, std::shared_ptr<Graph> head) const {
  require(decoder && decoder->device == decoder_->device && decoder->layout.page_floats == decoder_->layout.page_floats,
          "a model's graphs share one device and one page layout");
  auto other = std::make_shared<Executor>(encoder_, std::move(decoder), std::move(head), 1, false);
  other->num_pages_ = num_pages_;
  other->pages_ = pages_;
  return other;
}

void Executor::check_page(int page) const { require(page >= 0 && page < num_pages_, "a page is outside the pool"); }

void Executor::check_pages(IdView pages, long long tokens) const {
  require(is_extent(tokens) && pages.size() * kPageTokens >= static_cast<size_t>(tokens),
          "a sequence has too few pages");
  for (int page : pages) check_page(page);
}

ForwardBatch Executor::make_batch(const Spans& spans, bool with_sources) const {
  ForwardBatch batch;
  batch.pages = pages_->floats();
  batch.tokens = spans.tokens.values;
  for (size_t i = 0; i < spans.starts.size(); ++i) {
    const int start = spans.starts[i], count = static_cast<int>(spans.tokens[i].size());
    require(start >= 0 && is_extent(count) && is_extent(batch.num_tokens + count),
            "a span needs tokens and a position");
    check_pages(spans.pages[i], 1LL * start + count);
    batch.own.push_back({batch.num_tokens, count, start, spans.pages[i].begin(), start + count});
    if (with_sources) {
      const IdView pages = spans.source_pages[i];
      const int length = spans.source_lengths[i];
      check_pages(pages, length);
      // Neighbours with one source, such as beams, read it as the queries of one sequence.
      if (i > 0 && spans.source_lengths[i - 1] == length && spans.source_pages[i - 1] == pages) {
        batch.source.back().num_tokens += count;
      } else {
        batch.source.push_back({batch.num_tokens, count, 0, pages.begin(), length});
      }
    }
    for (int position = start; position < start + count; ++position) batch.positions.push_back(position);
    if (const Lora* const lora = spans.loras[i].get()) {
      batch.loras.resize(batch.tokens.size());
      std::fill_n(batch.loras.begin() + batch.num_tokens, count, lora);
    }
    batch.num_tokens += count;
  }
  batch.is_independent = are_independent(batch.own);
  return batch;
}

std::vector<SampleResult> Executor::execute(const StepPlan& plan) {
  require(encoder_ || plan.encoder.starts.empty(), "this model has no encoder");
  const ForwardBatch encoder = make_batch(plan.encoder, false), decoder = make_batch(plan.decoder, has_encoder());
  for (int page : plan.copy_from) check_page(page);
  for (int page : plan.copy_to) check_page(page);
  for (int row : plan.samples.rows)
    require(row >= 0 && row < decoder.num_tokens, "a sample request is outside the step");

  Device::Lock lock(*decoder_->device);
  if (!plan.copy_from.empty()) copy_pages(plan.copy_from, plan.copy_to);
  if (encoder.num_tokens) encoder_->run(encoder);
  if (plan.samples.size())
    return head_->sample(plan.samples, {decoder_->run(decoder), decoder_->result_width(), decoder});
  if (decoder.num_tokens) decoder_->run_for_effects(decoder);
  return {};
}

// Layer by layer, each in the plan's order: a page that one copy reads may be the next one's target.
void Executor::copy_pages(const Ids& from, const Ids& to) {
  static const std::string kName = "decoder: page copies";
  Device& device = *decoder_->device;
  const PageLayout& layout = decoder_->layout;
  const Profiler::Section section(device.profiler, kName);
  device.profiler.count(2.0 * from.size() * layout.page_floats * sizeof(float), 0);
  device.pool.run(layout.layers, [&](int layer, int) {
    float* const start = layout.head(pages_->floats(), layer, 0).data;
    for (size_t i = 0; i < from.size(); ++i) {
      std::memmove(start + to[i] * layout.page_floats, start + from[i] * layout.page_floats,
                   layout.heads * layout.head_floats * sizeof(float));
    }
  });
}

}  // namespace samewise
