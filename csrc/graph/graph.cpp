#include "graph/graph.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "common.h"
#include "graph/cos_sin.h"

namespace samewise {
namespace {

Graph::Floats padded(Graph::Floats values) {
  values.resize(round_up(values.size(), kLanes));
  return values;
}

const float* data_or_null(const Graph::Floats& values) { return values.empty() ? nullptr : values.data(); }

void check_ids(const std::vector<int32_t>& ids, size_t rows, const Matrix& table) {
  require(ids.size() == rows, "these rows have no tokens");
  for (int id : ids) require(id >= 0 && id < table.outputs, "a token or position is outside its table");
}

// Extends each head's bias by a Vec on both sides, so that the kernel clamps once per load.
AttentionSpec make_spec(int heads, float scale, bool causal, const Graph::Floats& bias) {
  AttentionSpec spec{heads, scale, causal, {}, 0};
  if (bias.empty()) return spec;
  const size_t span = bias.size() / heads;
  require(is_extent(bias.size()) && span * heads == bias.size() && span % 2 == 1,
          "the bias needs an odd number of values per head");
  spec.reach = static_cast<int>(span / 2);
  for (int head = 0; head < heads; ++head) {
    for (int distance = -spec.reach - kLanes; distance < spec.reach + kLanes; ++distance) {
      spec.bias.push_back(bias[head * span + spec.reach + std::clamp(distance, -spec.reach, spec.reach)]);
    }
  }
  return spec;
}

}  // namespace

Graph::Graph(std::shared_ptr<Device> device, PageLayout layout, std::string name)
    : device(std::move(device)), layout(layout), name_(std::move(name)) {
  require(this->device != nullptr, "a program needs a device");
}

int Graph::width(int value) const {
  require(value >= 0 && static_cast<size_t>(value) < values_.size(), "this program has no such value");
  return values_[value].width;
}

int Graph::add_value(int width) {
  require(!finished_ && is_extent(width), "a value needs an unfinished program, and a width from 1 to 2**24");
  // The extra Vec keeps rows from falling on the same cache sets.
  buffers_.push_back({round_up<size_t>(width, kStripColumns) + kLanes, operations_.size(), operations_.size()});
  values_.push_back({static_cast<int>(buffers_.size()) - 1, 0, width});
  return static_cast<int>(values_.size()) - 1;
}

void Graph::record(const std::string& name, std::initializer_list<std::optional<int>> used,
                   std::function<void(const Pass&)> operation) {
  require(!finished_, "the program is finished");
  for (const auto& value : used) {
    if (value) buffers_[values_[*value].buffer].last_use = operations_.size();
  }
  operations_.push_back({name_ + ": " + name, std::move(operation)});
  last_layer_ = {};
}

Rows Graph::rows_of(int value) const {
  const Buffer& buffer = buffers_[values_[value].buffer];
  return {workspace_.floats() + buffer.start * rows_ + values_[value].column, buffer.stride};
}

float* Graph::row_of(int value, size_t row) const {
  const Rows rows = rows_of(value);
  return rows.data + row * rows.stride;
}

int Graph::input(int width) {
  const int y = add_value(width);
  record("input", {}, [this, y, width](const Pass& pass) {
    require(pass.input_width == width, "the program's input has another width");
    device->for_each_row(pass.rows,
                         [&](int row) { std::memcpy(row_of(y, row), pass.input[row], width * sizeof(float)); });
  });
  return y;
}

int Graph::embed(std::shared_ptr<Matrix> table, float scale) {
  require(table && table->device == device, "there is no such table on this device");
  const int y = add_value(table->depth);
  record("embedding", {}, [=](const Pass& pass) {
    check_ids(pass.tokens, pass.rows, *table);
    device->for_each_row(pass.rows, [&](int row) {
      float* out = row_of(y, row);
      table->read(pass.tokens[row], out);
      for (int i = 0; i < table->depth; ++i) out[i] *= scale;
    });
  });
  return y;
}

int Graph::add_positions(int x, std::shared_ptr<Matrix> table, int offset, int padding, bool skips_padding) {
  require(table && table->device == device && table->depth == width(x) && offset >= 0 && offset < table->outputs,
          "the table of positions does not fit");
  const int y = add_value(table->depth);
  record("embedding", {x}, [=](const Pass& pass) {
    std::vector<int32_t> ids;
    for (const Segment& segment : pass.own) {
      for (int i = 0, next = segment.first_position + offset; i < segment.rows; ++i) {
        const bool pads = pass.tokens[segment.first_row + i] == padding;
        ids.push_back(pads ? padding : next), next += !(pads && skips_padding);
      }
    }
    check_ids(ids, pass.rows, *table);
    device->for_each_row(pass.rows, [&](int row) {
      float* out = row_of(y, row);
      table->read(ids[row], out);
      std::transform(out, out + table->depth, row_of(x, row), out, std::plus<>());
    });
  });
  return y;
}

int Graph::add(int x, int other) {
  const int count = width(x);
  require(width(other) == count, "the two values differ in width");
  const int y = add_value(count);
  record("add", {x, other}, [=](const Pass& pass) {
    device->for_each_row(pass.rows, [&](int row) {
      std::transform(row_of(x, row), row_of(x, row) + count, row_of(other, row), row_of(y, row), std::plus<>());
    });
  });
  return y;
}

int Graph::norm(int x, Floats weight, Floats bias, float epsilon, bool centred, float scale) {
  require(is_extent(weight.size()) && width(x) % weight.size() == 0 && (bias.empty() || bias.size() == weight.size()),
          "the norm has another width than its input");
  const int part = static_cast<int>(weight.size()), count = width(x), y = add_value(count);
  record("norm", {x}, [=, weight = padded(std::move(weight)), bias = padded(std::move(bias))](const Pass& pass) {
    const Norm norm{weight.data(), data_or_null(bias), part, epsilon, scale, centred};
    device->for_each_row(pass.rows, [&](int row) {
      // From the left, since each part is written in whole Vecs.
      for (int at = 0; at < count; at += part)
        device->kernels.normalize(norm, row_of(x, row) + at, row_of(y, row) + at);
    });
  });
  return y;
}

int Graph::linear(int x, std::shared_ptr<Matrix> matrix, const Floats& bias, Activation activation,
                  std::optional<int> residual) {
  require(matrix && matrix->device == device && matrix->depth == width(x), "the matrix does not fit its input");
  require(!residual || width(*residual) == matrix->outputs, "the residual has another width than the output");
  record_write();
  const auto layer = std::make_shared<const Linear>(matrix, bias, activation);
  const int y = add_value(matrix->outputs);
  const std::string sizes = std::to_string(matrix->depth) + " to " + std::to_string(matrix->outputs);
  record((matrix->gated ? "gated linear " : "linear ") + sizes, {x, residual}, [=](const Pass& pass) {
    layer->run(rows_of(x), pass.rows, residual ? rows_of(*residual) : Rows{}, rows_of(y));
  });
  if (layer->is_plain() && !residual) last_layer_ = {layer, x, y};
  return y;
}

int Graph::slice(int x, int column, int count) {
  require(!finished_ && column >= 0 && count > 0 && count <= width(x) - column, "the slice is outside its value");
  values_.push_back({values_[x].buffer, values_[x].column + column, count});
  return static_cast<int>(values_.size()) - 1;
}

int Graph::rope_angles(Floats frequencies, float scale) {
  require(is_extent(frequencies.size()), "rope needs frequencies");
  const int half = static_cast<int>(frequencies.size()), y = add_value(2 * half);
  record("rope", {}, [=](const Pass& pass) {
    require(pass.positions.size() == rows_, "these rows have no positions");
    device->for_each_row(pass.rows, [&](int row) {
      float* out = row_of(y, row);
      for (int i = 0; i < half; ++i) {
        // The angle is rounded to float32 first, as transformers does.
        const auto [cos, sin] = cos_sin(static_cast<float>(pass.positions[row]) * frequencies[i]);
        out[i] = static_cast<float>(cos) * scale, out[half + i] = static_cast<float>(sin) * scale;
      }
    });
  });
  return y;
}

int Graph::rope(int x, int angles) {
  const int head_dim = width(angles), heads = width(x) / head_dim;
  require(head_dim % 2 == 0 && heads * head_dim == width(x), "the angles do not fit the heads");
  const int y = add_value(width(x));
  record("rope", {x, angles}, [=](const Pass& pass) {
    device->for_each_row(pass.rows, [&](int row) {
      device->kernels.rope(row_of(x, row), row_of(angles, row), heads, head_dim, row_of(y, row));
    });
  });
  return y;
}

void Graph::write_cache(int layer, int keys, int values) {
  require(layer >= 0 && layer < layout.layers, "the cache has no such layer");
  require(width(keys) == layout.heads * layout.head_dim && width(values) == width(keys),
          "keys and values do not fit the cache");
  require(!finished_, "the program is finished");
  record_write();
  write_ = {layer, keys, values};
}

void Graph::record_write() {
  if (const auto write = std::exchange(write_, {})) {
    record("cache write", {write->keys, write->values}, [=](const Pass& pass) {
      write_pages(*device, {layout, pass.pages, write->layer, pass.own}, rows_of(write->keys), rows_of(write->values));
    });
  }
}

int Graph::paged_attention(int queries, int layer, Keys keys, float scale, const Floats& bias, int window) {
  require(window >= 0 && (window == 0 || keys == Keys::own), "only a sequence's own keys have a window");
  require(layer >= 0 && layer < layout.layers, "the cache has no such layer");
  require(width(queries) % (layout.heads * layout.head_dim) == 0, "the queries do not fit the cache's heads");
  AttentionSpec spec = make_spec(width(queries) / layout.head_dim, scale, keys == Keys::own, bias);
  spec.window = window;
  if (keys == Keys::source || !write_ || write_->layer != layer) {
    record_write();
    const int y = add_value(width(queries));
    record(keys == Keys::own ? "attention" : "cross-attention", {queries}, [=](const Pass& pass) {
      const PagedLayer from{layout, pass.pages, layer, keys == Keys::own ? pass.own : pass.source};
      attend_pages(*device, from, spec, rows_of(queries), rows_of(y));
    });
    return y;
  }
  const Write write = *std::exchange(write_, {});
  const int y = add_value(width(queries));
  record("attention", {queries, write.keys, write.values}, [=](const Pass& pass) {
    const PagedLayer own{layout, pass.pages, layer, pass.own};
    Rows new_keys = rows_of(write.keys), new_values = rows_of(write.values);
    if (!pass.is_independent) write_pages(*device, own, std::exchange(new_keys, {}), new_values);
    attend_pages(*device, own, spec, rows_of(queries), rows_of(y), new_keys, new_values);
  });
  return y;
}

int Graph::encoder_attention(int queries, int keys, int values, int heads, float scale, const Floats& bias) {
  require(heads > 0 && width(queries) % heads == 0 && width(keys) == width(queries) && width(values) == width(queries),
          "queries, keys and values do not fit the heads");
  const PageLayout local(1, heads, width(queries) / heads);
  const AttentionSpec spec = make_spec(heads, scale, false, bias);
  const int y = add_value(width(queries));
  record("attention", {queries, keys, values}, [=](const Pass& pass) {
    // The keys go through pages of their own, which last for this operation only.
    std::vector<int32_t> numbers(pass.rows / kPageTokens + pass.own.size());
    std::iota(numbers.begin(), numbers.end(), 0);
    std::vector<Segment> segments;
    const int32_t* next = numbers.data();
    for (const Segment& own : pass.own) {
      segments.push_back({own.first_row, own.rows, 0, next, own.rows});
      next += ceil_div(own.rows, kPageTokens);
    }
    const PagedLayer paged{local, local_pages_.hold_floats(numbers.size() * local.page_floats), 0, segments};
    write_pages(*device, paged, rows_of(keys), rows_of(values));
    attend_pages(*device, paged, spec, rows_of(queries), rows_of(y));
  });
  return y;
}

void Graph::observe(int x, std::function<void(const Floats&)> observer) {
  const int count = width(x);
  record("trace", {x}, [=](const Pass& pass) {
    Floats values;
    for (int row = 0; row < pass.rows; ++row) values.insert(values.end(), row_of(x, row), row_of(x, row) + count);
    observer(values);
  });
}

// The widest buffers go first, each to the lowest place that is free for all its life.
void Graph::share_memory() {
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
  require(!finished_, "the program is finished");
  record_write();
  if (result && width(*result)) buffers_[values_[*result].buffer].last_use = operations_.size();
  share_memory();
  if (result != last_layer_.output) last_layer_ = {};
  result_ = result;
  finished_ = true;
}

void Graph::run_first(size_t count, const Pass& pass) {
  require(finished_ && is_extent(pass.rows), "a run needs a finished program and from 1 to 2**24 rows");
  rows_ = pass.rows;
  workspace_.hold_floats(floats_per_row_ * rows_ + kStripColumns);
  for (size_t i = 0; i < count; ++i) {
    const Profiler::Section section(device->profiler, operations_[i].name);
    operations_[i].run(pass);
  }
}

Rows Graph::run(const Pass& pass) {
  run_first(operations_.size(), pass);
  return result_ ? rows_of(*result_) : Rows{};
}

std::pair<Rows, Rows> Graph::run_up_to_last_layer(const Pass& pass) {
  run_first(operations_.size() - 1, pass);
  return {rows_of(last_layer_.input), rows_of(last_layer_.output)};
}

}  // namespace samewise
