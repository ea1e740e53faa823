// A cursor moves through the encoder's operations and their rows, in a workspace that lasts from step to step.
#include "graph/source_encoding.h"

namespace samewise {
namespace {

// A part has a multiple of this many rows, so that it fills the kernels' tiles and is worth reading the weights for.
constexpr int kPartRows = 48;

Ragged single_list(Ids values) {
  const auto size = static_cast<int32_t>(values.size());
  return {std::move(values), {0, size}};
}

}  // namespace

SourceEncoding::SourceEncoding(std::shared_ptr<Executor> executor, Ids tokens, Ids pages,
                               std::shared_ptr<const Lora> lora, std::vector<float> features)
    : executor_(std::move(executor)),
      source_{{0}, single_list(std::move(tokens)), single_list(std::move(pages)), {std::move(lora)}} {
  require(executor_ && executor_->has_encoder(), "this model has no encoder");
  if (!features.empty()) source_.features.push_back(std::move(features));
  whole_ = executor_->make_batch(source_, false);
  workspace_.num_tokens = whole_.num_tokens;
}

void SourceEncoding::advance(int end) {
  Graph& encoder = executor_->encoder();
  Device::Lock lock(*encoder.device);
  const int length = whole_.num_tokens;
  const double goal = end >= length ? INFINITY : end * encoder.work().of_row(length);
  while (node_ < encoder.num_nodes() && work_done_ < goal) {
    // An operation without multiply-adds is quick, and may look at earlier tokens. It runs whole.
    const double row_work = encoder.work(node_).of_row(length), rows_left = length - row_;
    const double wanted = row_work ? std::ceil((goal - work_done_) / row_work / kPartRows) * kPartRows : rows_left;
    const int count = static_cast<int>(std::min(wanted, rows_left));
    encoder.run_part(node_, rows(row_, count), workspace_, row_);
    work_done_ += count * row_work;
    if ((row_ += count) == length) ++node_, row_ = 0;
  }
  if (node_ == encoder.num_nodes()) workspace_ = {};
}

ForwardBatch SourceEncoding::rows(int first, int count) const {
  ForwardBatch part;
  part.num_tokens = count;
  part.tokens.assign(whole_.tokens.begin() + first, whole_.tokens.begin() + first + count);
  part.positions.assign(whole_.positions.begin() + first, whole_.positions.begin() + first + count);
  part.own = {{0, count, first, whole_.own[0].page_table, whole_.num_tokens}};
  part.pages = whole_.pages;
  part.input_width = whole_.input_width;
  if (part.input_width) part.input.assign(whole_.input.begin() + first, whole_.input.begin() + first + count);
  part.loras.assign(count, whole_.lora_of(0));
  return part;
}

}  // namespace samewise
