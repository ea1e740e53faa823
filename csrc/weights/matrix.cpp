// Packing a checkpoint's weights into panels, and reading them back. A panel is gathered in float32, and then rounded.
#include "weights/matrix.h"

#include <atomic>

#include "weights/packing.h"

namespace samewise {
namespace {

using portable::with_format;

void read_block(const WeightView& weights, int output, int start, int count, float* values) {
  with_format(weights.storage, [&](auto format) {
    if constexpr (!decltype(format)::kQuantized) {
      const ptrdiff_t step = weights.k_step;
      const auto* const from = static_cast<const typename decltype(format)::Element*>(weights.data) +
                               output * weights.output_step + start * step;
      portable::prefetch(from, 4 * kQuantBlock * sizeof *from);
      // The usual case has a loop of its own, which the compiler vectorises.
      if (step == 1) {
        for (int i = 0; i < count; ++i) values[i] = format.unpack(from[i]);
      } else {
        for (int i = 0; i < count; ++i) values[i] = format.unpack(from[i * step]);
      }
    }
  });
}

// Divides each column of a panel by a scale that puts its largest weight at 127. A scale is NaN if a weight is not
// finite, so that the column's outputs say so. Magnitudes order as their bits do, with infinity and NaN on top, and the
// floor keeps the inverse finite for a column of zeros.
void scale_columns(float* weights, int rows, float* scales) {
  int32_t largest[kLanes];
  std::fill_n(largest, kLanes, static_cast<int32_t>(to_bits(1e-30f)));
  for (const float* row = weights; row != weights + rows * kLanes; row += kLanes) {
    for (int i = 0; i < kLanes; ++i)
      largest[i] = std::max(largest[i], static_cast<int32_t>(to_bits(row[i]) & 0x7fffffff));
  }
  float inverses[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    scales[i] = largest[i] < 0x7f800000 ? from_bits(largest[i]) / 127 : NAN;
    inverses[i] = 1 / scales[i];
  }
  for (float* row = weights; row != weights + rows * kLanes; row += kLanes) {
    for (int i = 0; i < kLanes; ++i) row[i] *= inverses[i];
  }
}

template <class Format>
bool is_lossless(Device& device, const float* values, size_t count) {
  // Long enough to make a task's overhead small, and short enough to stop soon after the first loss.
  constexpr int kBlock = 1 << 16;
  std::atomic<bool> lossless{true};
  device.pool.run(static_cast<int>(ceil_div(count, kBlock)), [&](size_t block, int) {
    if (!lossless) return;
    uint32_t changed_bits = 0;
    for (size_t i = block * kBlock, end = std::min(count, i + kBlock); i < end; ++i)
      changed_bits |= to_bits(Format::unpack(Format::pack(values[i]))) ^ to_bits(values[i]);
    if (changed_bits) lossless = false;
  });
  return lossless;
}

}  // namespace

Storage narrowest_storage(Device& device, const float* values, size_t count) {
  Device::Lock lock(device);
  if (is_lossless<portable::Bfloat16Format>(device, values, count)) return Storage::bfloat16;
  return is_lossless<portable::Float16Format>(device, values, count) ? Storage::float16 : Storage::float32;
}

Matrix::Matrix(std::shared_ptr<Device> owner, int outputs, int k, Storage storage, bool gated)
    : device(std::move(owner)),
      outputs(outputs),
      k(k),
      storage(storage),
      gated(gated),
      panel_bytes(with_format(storage, [=](auto format) { return count_panel_bytes(format, k); })) {
  require(storage != Storage::grouped, "a grouped matrix needs a grouping");
  allocate();
}

Matrix::Matrix(std::shared_ptr<Device> owner, int outputs, std::shared_ptr<const Grouping> layout, bool gated)
    : device(std::move(owner)),
      outputs(outputs),
      k(layout->layout().k),
      storage(Storage::grouped),
      gated(gated),
      grouping(std::move(layout)),
      panel_bytes(grouping->panel_bytes()) {
  allocate();
}

void Matrix::allocate() {
  require(device && is_extent(outputs) && is_extent(k),
          "a matrix needs a device, and from 1 to 2**24 rows and columns");
  data_ = device->weights.allocate(bytes());
  if (storage == Storage::int8) scales_.resize(strips() * kStripColumns);
  if (rounds_activations()) smoothing_.assign(round_up(k, kLanes), 1);
}

int count_strips(int outputs, bool gated) { return ceil_div(outputs, gated ? kLanes : kStripColumns); }

int packed_column(int output, int outputs, bool gated) {
  if (!gated) return output;
  const int half = output / outputs, index = output % outputs;
  return index / kLanes * kStripColumns + half * kLanes + index % kLanes;
}

// A row's energy is the sum of its squared weights. In int4 each row is lifted to the median's. In int8 a factor is
// halved until the row has half of that, since screening needs factors that round nothing.
void Matrix::choose_smoothing(const ReadBlock& read) {
  constexpr int kSampled = 256;        // Of the columns, which is enough for a rough factor.
  constexpr float kLowest = 0x1p-10f;  // Or a row of zeros would be lifted for ever.
  std::vector<double> energy(k);
  for (int output = 0; output < columns(); output += ceil_div(columns(), kSampled)) {
    for (int start = 0; start < k; start += kQuantBlock) {
      const int count = std::min(kQuantBlock, k - start);
      float values[kQuantBlock];
      read(output, start, count, values);
      for (int i = 0; i < count; ++i) energy[start + i] += std::isfinite(values[i]) ? 1.0 * values[i] * values[i] : 0;
    }
  }
  std::vector<double> ranked = energy;
  std::nth_element(ranked.begin(), ranked.begin() + k / 2, ranked.end());
  const double median = ranked[k / 2];
  smoothing_.assign(round_up(k, kLanes), 1);
  for (int i = 0; i < k; ++i) {
    if (storage == Storage::int8) {
      for (double lifted = energy[i]; 2 * lifted < median && smoothing_[i] > kLowest; lifted *= 4) smoothing_[i] /= 2;
    } else if (energy[i] < median) {
      smoothing_[i] = std::max(kLowest, static_cast<float>(std::sqrt(energy[i] / median)));
    }
  }
}

// Block by block, so that the transposition happens in the first-level cache. What lies outside the matrix is zero.
void Matrix::gather_panel(const ReadBlock& read, int panel, float* weights) const {
  const int first = (gated ? panel / 2 : panel) * kLanes, lanes = std::clamp(outputs - first, 0, kLanes);
  const int first_output = gated && panel % 2 ? outputs + first : first;
  for (int start = 0; start < k; start += kQuantBlock, weights += kQuantBlock * kLanes) {
    const int count = std::min(kQuantBlock, k - start);
    float block[kLanes][kQuantBlock];
    if (count < kQuantBlock || lanes < kLanes) std::memset(block, 0, sizeof block);
    for (int lane = 0; lane < lanes; ++lane) read(first_output + lane, start, count, block[lane]);
    for (int i = 0; i < kQuantBlock; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) weights[i * kLanes + lane] = block[lane][i];
    }
  }
}

void Matrix::write_panel(int panel, float* weights) {
  for (int row = 0; is_quantized() && row < k; ++row) {
    const float inverse = 1 / smoothing_[row];
    for (int lane = 0; lane < kLanes; ++lane) weights[row * kLanes + lane] *= inverse;
  }
  if (storage == Storage::int8) scale_columns(weights, k, &scales_[panel * kLanes]);
  with_format(storage, [&](auto format) {
    const int rows = round_up(k, format.kRowMultiple);
    if constexpr (std::is_same_v<decltype(format), portable::Int4Format>) {
      device->kernels.pack_int4(weights, rows, panel_of(panel * kLanes));
    } else {
      pack_panel(format, weights, rows, panel_of(panel * kLanes));
    }
  });
}

void Matrix::fill(const ReadBlock& read) {
  if (is_quantized()) choose_smoothing(read);
  device->run_with_scratch(2 * strips(), round_up<size_t>(k, kQuantBlock) * kLanes, [&](int panel, float* scratch) {
    gather_panel(read, panel, scratch);
    write_panel(panel, scratch);
  });
}

void Matrix::fill(const std::vector<WeightView>& parts) {
  require(!grouping, "a grouped matrix takes codes");
  long long total = 0;
  for (const WeightView& part : parts) {
    require(part.k == k && part.outputs > 0, "the weights do not fit the matrix");
    total += part.outputs;
  }
  require(total == columns(), "the weights do not fit the matrix");
  fill([&](int output, int start, int count, float* values) {
    auto part = parts.begin();
    for (; output >= part->outputs; ++part) output -= part->outputs;
    read_block(*part, output, start, count, values);
  });
}

void Matrix::fill(int first_output, const CodesView& view) {
  require(grouping && first_output >= 0 && view.columns <= columns() - first_output, "the codes do not fit the matrix");
  grouping->check(view);
  device->pool.run(ceil_div(view.columns, kLanes), [&](int task, int) {
    for (int i = task * kLanes; i < std::min(view.columns, (task + 1) * kLanes); ++i) {
      const int column = column_of(first_output + i);
      grouping->pack_column(view, i, panel_of(column), column % kLanes);
    }
  });
}

std::shared_ptr<Matrix> Matrix::rounded(Storage to) const {
  auto copy = std::make_shared<Matrix>(device, outputs, k, to, gated);
  copy->fill([this](int output, int start, int count, float* values) { read(output, start, count, values); });
  return copy;
}

void Matrix::read(int output, int start, int count, float* values) const {
  const int column = column_of(output);
  if (grouping) {
    float chunk[kChunkRows * kLanes];
    device->kernels.read_chunk(grouping->layout(), panel_of(column), start / kChunkRows * kChunkRows, chunk);
    for (int i = 0; i < count; ++i) values[i] = chunk[(start % kChunkRows + i) * kLanes + column % kLanes];
    return;
  }
  with_format(storage, [&](auto format) {
    unpack_block(format, panel_of(column), column % kLanes, start / kQuantBlock, count, values);
  });
  if (!is_quantized()) return;
  const float scale = scales_.empty() ? 1 : scales_[column];
  for (int i = 0; i < count; ++i) values[i] = values[i] * scale * smoothing_[start + i];
}

void Matrix::read(int output, float* values) const {
  for (int start = 0; start < k; start += kQuantBlock)
    read(output, start, std::min(kQuantBlock, k - start), values + start);
}

}  // namespace samewise
