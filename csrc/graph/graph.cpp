// Each operation checks its arguments, adds a value for its result, and records a closure that computes it.
#include "graph/graph.h"

#include "graph/cos_sin.h"

namespace samewise {
namespace {

Graph::Floats padded(Graph::Floats values) {
  values.resize(round_up(values.size(), kLanes));
  return values;
}

void check_ids(const std::vector<int32_t>& ids, size_t count, const Matrix& table) {
  require(ids.size() == count, "this batch has no tokens");
  for (int id : ids) require(id >= 0 && id < table.outputs, "a token or position is outside its table");
}

}  // namespace

Graph::Graph(std::shared_ptr<Device> device, PageLayout layout, std::string name)
    : device(std::move(device)), layout(layout), name_(std::move(name)) {
  require(this->device != nullptr, "a graph needs a device");
}

int Graph::width(int value) const {
  require(value >= 0 && static_cast<size_t>(value) < values_.size(), "this graph has no such value");
  return values_[value].width;
}

int Graph::add_value(int width) {
  require(!finished_ && is_extent(width), "a value needs an unfinished graph, and a width from 1 to 2**24");
  // The extra Vec keeps rows from falling on the same cache sets.
  buffers_.push_back({round_up<size_t>(width, kStripColumns) + kLanes, nodes_.size(), nodes_.size()});
  values_.push_back({static_cast<int>(buffers_.size()) - 1, 0, width});
  return static_cast<int>(values_.size()) - 1;
}

void Graph::record(const std::string& name, const std::vector<std::optional<int>>& used,
                   std::function<void(const ForwardBatch&)> operation, Work work) {
  require(!finished_, "the graph is finished");
  for (const auto& value : used) {
    if (value) buffers_[values_[*value].buffer].last_use = nodes_.size();
  }
  nodes_.push_back({name_ + ": " + name, std::move(operation), work});
  last_layer_ = {};
}

template <class F>
void Graph::record_per_row(const std::string& name, std::initializer_list<std::optional<int>> used, F f) {
  record(name, used,
         [this, f = std::move(f)](const ForwardBatch& batch) { device->for_each_row(batch.num_tokens, f); });
}

Rows Graph::rows_of(std::optional<int> value) const {
  if (!value) return {};
  const Buffer& buffer = buffers_[values_[*value].buffer];
  float* const start = workspace_->values.floats() + buffer.start * workspace_->num_tokens;
  return {start + first_row_ * buffer.stride + values_[*value].column, buffer.stride};
}

float* Graph::row_of(int value, size_t row) const {
  const Rows rows = rows_of(value);
  return rows.data + row * rows.stride;
}

int Graph::input(int width) {
  const int y = add_value(width);
  record("input", {}, [this, y, width](const ForwardBatch& batch) {
    require(batch.input_width == width && batch.input.size() == static_cast<size_t>(batch.num_tokens),
            "the graph's input has another size");
    device->for_each_row(batch.num_tokens,
                         [&](int row) { std::memcpy(row_of(y, row), batch.input[row], width * sizeof(float)); });
  });
  return y;
}

int Graph::embed(std::shared_ptr<Matrix> table, float scale, int slot, std::vector<int32_t> blanks, int blank) {
  require(table && table->device == device, "there is no such table on this device");
  check_ids({blank}, 1, *table);
  const int y = add_value(table->k);
  record("embedding", {}, [=](const ForwardBatch& batch) {
    check_ids(batch.tokens, batch.num_tokens, *table);
    device->for_each_row(batch.num_tokens, [&](int row) {
      float* out = row_of(y, row);
      const int token = std::count(blanks.begin(), blanks.end(), batch.tokens[row]) ? blank : batch.tokens[row];
      table->read(token, out);
      if (const LowRank* const change = low_rank_of(batch.lora_of(row), slot)) {
        require(change->k == table->outputs && change->outputs == table->k && !change->gated,
                "the adapter does not fit the table");
        change->add_to_embedding(token, out);
      }
      for (int i = 0; i < table->k; ++i) out[i] *= scale;
    });
  });
  return y;
}

int Graph::add_positions(int x, std::shared_ptr<Matrix> table, int offset, int padding, bool skips_padding) {
  require(table && table->device == device && table->k == width(x) && offset >= 0 && offset < table->outputs,
          "the table of positions does not fit");
  const int y = add_value(table->k);
  record("embedding", {x}, [=](const ForwardBatch& batch) {
    std::vector<int32_t> ids;
    for (const Segment& segment : batch.own) {
      for (int i = 0, next = segment.first_position + offset; i < segment.num_tokens; ++i) {
        const bool pads = batch.tokens[segment.first_token + i] == padding;
        ids.push_back(pads ? padding : next);
        if (!(pads && skips_padding)) ++next;
      }
    }
    check_ids(ids, batch.num_tokens, *table);
    device->for_each_row(batch.num_tokens, [&](int row) {
      float* out = row_of(y, row);
      table->read(ids[row], out);
      std::transform(out, out + table->k, row_of(x, row), out, std::plus<>());
    });
  });
  return y;
}

int Graph::add(int x, int other) {
  const int count = width(x);
  require(width(other) == count, "the two values differ in width");
  const int y = add_value(count);
  record_per_row("add", {x, other}, [=](int row) {
    std::transform(row_of(x, row), row_of(x, row) + count, row_of(other, row), row_of(y, row), std::plus<>());
  });
  return y;
}

int Graph::gate(int x, int gates, Activation activation) {
  const int count = width(x);
  require(width(gates) == count, "the two values differ in width");
  const int y = add_value(count);
  record_per_row("gate", {x, gates}, [=](int row) {
    device->kernels.gate(row_of(x, row), row_of(gates, row), activation, count, row_of(y, row));
  });
  return y;
}

int Graph::scale(int x, float factor) {
  const int count = width(x), y = add_value(count);
  record_per_row("scale", {x}, [=](int row) {
    std::transform(row_of(x, row), row_of(x, row) + count, row_of(y, row), [=](float each) { return each * factor; });
  });
  return y;
}

int Graph::soft_cap(int x, float cap) {
  const int count = width(x), y = add_value(count);
  record_per_row("soft cap", {x},
                 [=](int row) { device->kernels.soft_cap(row_of(x, row), cap, count, row_of(y, row)); });
  return y;
}

int Graph::gather(int x, std::vector<int32_t> order) {
  for (int column : order) require(column >= 0 && column < width(x), "the column is outside its value");
  const int y = add_value(static_cast<int>(order.size()));
  record_per_row("gather", {x}, [=](int row) {
    const float* const from = row_of(x, row);
    std::transform(order.begin(), order.end(), row_of(y, row), [=](int column) { return from[column]; });
  });
  return y;
}

int Graph::norm(int x, Floats weight, Floats bias, float epsilon, bool centred, float scale) {
  require(is_extent(weight.size()) && width(x) % weight.size() == 0 && (bias.empty() || bias.size() == weight.size()),
          "the norm has another width than its input");
  const int part = static_cast<int>(weight.size()), count = width(x), y = add_value(count);
  record_per_row("norm", {x}, [=, weight = padded(std::move(weight)), bias = padded(std::move(bias))](int row) {
    const NormArgs args{weight.data(), bias.empty() ? nullptr : bias.data(), part, epsilon, scale, centred};
    // From the left, since each part is written in whole Vecs.
    for (int at = 0; at < count; at += part) device->kernels.norm(args, row_of(x, row) + at, row_of(y, row) + at);
  });
  return y;
}

int Graph::linear(int x, std::shared_ptr<Matrix> matrix, const Floats& bias, Activation activation,
                  std::optional<int> residual, int slot) {
  require(matrix && matrix->device == device && matrix->k == width(x), "the matrix does not fit its input");
  require(!residual || width(*residual) == matrix->outputs, "the residual has another width than the output");
  record_write();
  const auto layer = std::make_shared<const Linear>(matrix, bias, activation, slot);
  const int y = add_value(matrix->outputs);
  const std::string sizes = std::to_string(matrix->k) + " to " + std::to_string(matrix->outputs);
  record((matrix->gated ? "gated linear " : "linear ") + sizes, {x, residual},
         [=](const ForwardBatch& batch) {
           layer->run(rows_of(x), batch.num_tokens, rows_of(residual), rows_of(y), {}, batch.loras);
         },
         {1.0 * matrix->k * matrix->columns(), 0});
  if (layer->is_plain() && !residual) last_layer_ = {layer, x, y};
  return y;
}

int Graph::slice(int x, int column, int count) {
  require(!finished_ && column >= 0 && count > 0 && count <= width(x) - column, "the slice is outside its value");
  values_.push_back({values_[x].buffer, values_[x].column + column, count});
  return static_cast<int>(values_.size()) - 1;
}

int Graph::experts(int x, int router_logits, std::shared_ptr<const Experts> experts) {
  require(experts && experts->first().device == device && experts->first().k == width(x) &&
              experts->count() == width(router_logits),
          "the experts do not fit their input");
  const int y = add_value(width(x));
  const auto run = [=](const ForwardBatch& batch) {
    experts->run(rows_of(x), rows_of(router_logits), batch.num_tokens, rows_of(y), workspace_->expert_rows);
  };
  record("experts", {x, router_logits}, run, {experts->multiply_adds_per_row(), 0});
  return y;
}

int Graph::rope_angles(Floats frequencies, Floats long_frequencies, Floats scales, int period) {
  require(
      is_extent(frequencies.size()) && long_frequencies.size() == frequencies.size() && !scales.empty() && period > 0,
      "rope needs frequencies and a scale");
  const int half = static_cast<int>(frequencies.size()), y = add_value(2 * half);
  record("rope", {}, [=](const ForwardBatch& batch) {
    require(batch.positions.size() == static_cast<size_t>(batch.num_tokens), "this batch has no positions");
    device->for_each_row(batch.num_tokens, [&](int row) {
      const int position = batch.positions[row];
      const Floats& own = !batch.are_long.empty() && batch.are_long[row] ? long_frequencies : frequencies;
      const float scale = scales[std::min<size_t>(position / period, scales.size() - 1)];
      float* out = row_of(y, row);
      for (int i = 0; i < half; ++i) {
        // The angle is rounded to float32 first, as transformers does.
        const auto [cos, sin] = cos_sin(static_cast<float>(position) * own[i]);
        out[i] = static_cast<float>(cos) * scale;
        out[half + i] = static_cast<float>(sin) * scale;
      }
    });
  });
  return y;
}

int Graph::rope(int x, int angles, int head_dim) {
  const int turned = width(angles), count = width(x);
  require(turned % 2 == 0 && head_dim >= turned && count % head_dim == 0, "the angles do not fit the heads");
  const int y = add_value(count);
  record_per_row("rope", {x, angles}, [=](int row) {
    const float* const from = row_of(x, row);
    float* const to = row_of(y, row);
    for (int at = 0; at < count; at += head_dim) {
      device->kernels.rope(from + at, row_of(angles, row), 1, turned, to + at);
      std::copy(from + at + turned, from + at + head_dim, to + at + turned);
    }
  });
  return y;
}

void Graph::observe(int x, std::function<void(const Floats&)> observer) {
  const int count = width(x);
  record("trace", {x}, [=](const ForwardBatch& batch) {
    Floats values;
    for (int row = 0; row < batch.num_tokens; ++row)
      values.insert(values.end(), row_of(x, row), row_of(x, row) + count);
    observer(values);
  });
  effects_end_ = nodes_.size();
}

// The widest buffers go first, each to the lowest place that is free for all its life.
void Graph::allocate_buffers() {
  std::vector<Buffer*> order, placed;
  for (Buffer& buffer : buffers_) order.push_back(&buffer);
  std::stable_sort(order.begin(), order.end(), [](Buffer* a, Buffer* b) { return a->stride > b->stride; });
  for (Buffer* buffer : order) {
    for (const Buffer* other : placed) {
      const bool live_together = other->first_use <= buffer->last_use && buffer->first_use <= other->last_use;
      if (live_together && other->start < buffer->start + buffer->stride)
        buffer->start = std::max(buffer->start, other->start + other->stride);
    }
    const auto by_start = [](Buffer* a, Buffer* b) { return a->start < b->start; };
    placed.insert(std::upper_bound(placed.begin(), placed.end(), buffer, by_start), buffer);
    floats_per_row_ = std::max(floats_per_row_, buffer->start + buffer->stride);
  }
}

void Graph::finish(std::optional<int> result) {
  require(!finished_, "the graph is finished");
  record_write();
  if (result && width(*result)) buffers_[values_[*result].buffer].last_use = nodes_.size();
  allocate_buffers();
  if (result != last_layer_.output) last_layer_ = {};
  result_ = result;
  finished_ = true;
}

Work Graph::work() const {
  Work total;
  for (const Node& node : nodes_) total = {total.per_row + node.work.per_row, total.per_key + node.work.per_key};
  return total;
}

void Graph::use(Workspace& workspace, int first_row) {
  workspace.values.reserve_floats(floats_per_row_ * workspace.num_tokens + kStripColumns);
  workspace_ = &workspace;
  first_row_ = first_row;
}

void Graph::run_node(size_t index, const ForwardBatch& batch) {
  const Profiler::Section section(device->profiler, nodes_[index].name);
  nodes_[index].run(batch);
}

void Graph::run_part(size_t index, const ForwardBatch& part, Workspace& workspace, int first_row) {
  require(finished_, "a run needs a finished graph");
  use(workspace, first_row);
  run_node(index, part);
}

void Graph::run_first(size_t count, const ForwardBatch& batch) {
  require(finished_ && is_extent(batch.num_tokens), "a run needs a finished graph and from 1 to 2**24 tokens");
  own_workspace_.num_tokens = batch.num_tokens;
  use(own_workspace_, 0);
  for (size_t i = 0; i < count; ++i) run_node(i, batch);
}

Rows Graph::run(const ForwardBatch& batch) {
  run_first(nodes_.size(), batch);
  return rows_of(result_);
}

std::pair<Rows, Rows> Graph::run_up_to_last_layer(const ForwardBatch& batch) {
  run_first(nodes_.size() - 1, batch);
  return {rows_of(last_layer_.input), rows_of(last_layer_.output)};
}

}  // namespace samewise
