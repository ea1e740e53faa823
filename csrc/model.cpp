#include "model.h"

#include <algorithm>
#include <cstring>

#include "common.h"

namespace samewise {

Model::Model(std::shared_ptr<Program> encoder, std::shared_ptr<Program> decoder, std::shared_ptr<Program> head,
             int pages, bool screens)
    : encoder_(std::move(encoder)), decoder_(std::move(decoder)), page_count_(pages) {
  require(decoder_ && head && head != decoder_ && decoder_->result_width() && head->result_width(),
          "the decoder and the head need results");
  const PageLayout& layout = decoder_->layout;
  for (const auto& program : {encoder_, head}) {
    require(!program || (program->device == decoder_->device && program->layout.page_floats == layout.page_floats),
            "a model's programs share one device and one page layout");
  }
  require(is_extent(pages), "the pool must have from 1 to 2**24 pages");
  pages_ = Mapping(pages * layout.page_floats * sizeof(float));
  head_.emplace(std::move(head), screens);
}

void Model::check_pages(const std::vector<int32_t>& pages, long long tokens) const {
  require(is_extent(tokens) && pages.size() * kPageTokens >= static_cast<size_t>(tokens),
          "a sequence has too few pages");
  for (int page : pages) require(page >= 0 && page < page_count_, "a page is outside the pool");
}

Pass Model::make_pass(const std::vector<Plan::Span>& spans, bool with_sources) const {
  Pass pass;
  pass.pages = pages_.floats();
  const Plan::Span* previous = nullptr;
  for (const Plan::Span& span : spans) {
    require(span.start >= 0 && is_extent(span.tokens.size()) && is_extent(pass.rows + span.tokens.size()),
            "a span needs tokens and a position");
    const int rows = static_cast<int>(span.tokens.size());
    check_pages(span.pages, 1LL * span.start + rows);
    pass.own.push_back({pass.rows, rows, span.start, span.pages.data(), span.start + rows});
    if (with_sources) {
      check_pages(span.source_pages, span.source_length);
      // Neighbours with one source, such as beams, read it as the queries of one sequence.
      if (previous && previous->source_length == span.source_length && previous->source_pages == span.source_pages) {
        pass.source.back().rows += rows;
      } else {
        pass.source.push_back({pass.rows, rows, 0, span.source_pages.data(), span.source_length});
      }
    }
    pass.tokens.insert(pass.tokens.end(), span.tokens.begin(), span.tokens.end());
    for (int i = 0; i < rows; ++i) pass.positions.push_back(span.start + i);
    pass.rows += rows;
    previous = &span;
  }
  pass.is_independent = are_independent(pass.own);
  return pass;
}

std::vector<Choice> Model::step(const Plan& plan) {
  require(encoder_ || plan.sources.empty(), "this model has no encoder");
  const Pass sources = make_pass(plan.sources, false), spans = make_pass(plan.spans, encoder_ != nullptr);
  for (const auto& [from, to] : plan.copies) check_pages({from, to}, 1);
  for (const Pick& pick : plan.picks)
    require(pick.rules && pick.position >= 0 && pick.position < spans.rows, "a pick is outside the step");

  Device::Turn turn(*decoder_->device);
  if (!plan.copies.empty()) copy_pages(plan.copies);
  if (sources.rows) encoder_->run(sources);
  return spans.rows ? head_->choose(plan.picks, decoder_->run(spans), decoder_->result_width()) : std::vector<Choice>{};
}

// Layer by layer, each in the plan's order: a page that one copy reads may be the next one's target.
void Model::copy_pages(const std::vector<std::pair<int, int>>& copies) {
  static const std::string kName = "decoder: page copies";
  Device& device = *decoder_->device;
  const PageLayout& layout = decoder_->layout;
  const Meter::Section section(device.meter, kName);
  device.meter.count(2.0 * copies.size() * layout.page_floats * sizeof(float), 0);
  device.pool.run(layout.layers, [&](int layer, int) {
    float* const start = layout.head(pages_.floats(), layer, 0).data;
    for (const auto& [from, to] : copies) {
      std::memmove(start + to * layout.page_floats, start + from * layout.page_floats,
                   layout.heads * layout.head_floats * sizeof(float));
    }
  });
}

}  // namespace samewise
