#include "weights/matrix.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "common.h"
#include "simd/float_bits.h"

namespace samewise {
namespace {

size_t count_panel_bytes(Storage storage, int depth) {
  if (storage == Storage::int8) return round_up<size_t>(depth, kBlockDepth) * kLanes;
  return round_up<size_t>(depth, 2) * kLanes * (storage == Storage::float32 ? 4 : 2);
}

// One column of a panel, in which each run of `Together` rows lies side by side.
template <class T, int Together>
class Column {
 public:
  Column(char* panel, int lane) : data_(reinterpret_cast<T*>(panel) + lane * Together) {}

  // Converts in contiguous pieces, which the compiler vectorises, and then moves whole runs.
  template <class Convert>
  void write(const float* values, int depth, Convert convert) const {
    for (int start = 0; start < depth; start += kBlockDepth) {
      const int count = std::min(kBlockDepth, depth - start);
      T piece[kBlockDepth] = {};
      for (int k = 0; k < count; ++k) piece[k] = convert(values[start + k]);
      for (int k = 0; k < count; k += Together) std::memcpy(run(start + k), piece + k, Together * sizeof(T));
    }
  }

  template <class Convert>
  void read(float* values, int depth, Convert convert) const {
    for (int start = 0; start < depth; start += kBlockDepth) {
      const int count = std::min(kBlockDepth, depth - start);
      T piece[kBlockDepth];
      for (int k = 0; k < count; k += Together) std::memcpy(piece + k, run(start + k), Together * sizeof(T));
      for (int k = 0; k < count; ++k) values[start + k] = convert(piece[k]);
    }
  }

 private:
  T* run(size_t k) const { return data_ + k * kLanes; }

  T* data_;
};

template <class T, class Convert>
void gather(const Weights& weights, int output, float* values, Convert convert) {
  const T* from = static_cast<const T*>(weights.data) + output * weights.output_step;
  const ptrdiff_t step = weights.depth_step;
  for (int k = 0, depth = weights.depth; k < depth; ++k) values[k] = convert(from[k * step]);
}

// One output's weights in float32: the checkpoint's own memory if it has them so, or else `scratch`.
const float* widened(const Weights& weights, int output, float* scratch) {
  if (weights.storage == Storage::bfloat16) {
    gather<uint16_t>(weights, output, scratch, [](uint16_t x) { return from_bfloat(x); });
  } else if (weights.storage == Storage::float16) {
    gather<uint16_t>(weights, output, scratch, [](uint16_t x) { return from_half(x); });
  } else if (weights.depth_step != 1) {
    gather<float>(weights, output, scratch, [](float x) { return x; });
  } else {
    return static_cast<const float*>(weights.data) + output * weights.output_step;
  }
  return scratch;
}

// NaN if a value is not finite, so that the column's outputs say so.
float scale_for(const float* values, int count) {
  int32_t largest = static_cast<int32_t>(to_bits(1e-30f));
  for (int i = 0; i < count; ++i) largest = std::max(largest, static_cast<int32_t>(to_bits(values[i]) & 0x7fffffff));
  return largest < 0x7f800000 ? from_bits(largest) / 127 : NAN;
}

template <class Loss>
bool is_lossless(Device& device, const float* values, size_t count, Loss loss) {
  constexpr int kBlock = 1 << 16;
  std::atomic<bool> lossless{true};
  device.pool.run(static_cast<int>(ceil_div(count, kBlock)), [&](size_t block, int) {
    if (!lossless) return;
    uint32_t lost = 0;
    for (size_t i = block * kBlock, end = std::min(count, i + kBlock); i < end; ++i) lost |= loss(values[i]);
    if (lost) lossless = false;
  });
  return lossless;
}

}  // namespace

Storage narrowest_storage(Device& device, const float* values, size_t count) {
  Device::Turn turn(device);
  if (is_lossless(device, values, count, [](float x) { return to_bits(x) & 0xffff; })) return Storage::bfloat16;
  const auto half_loss = [](float x) { return to_bits(from_half(to_half(x))) ^ to_bits(x); };
  return is_lossless(device, values, count, half_loss) ? Storage::float16 : Storage::float32;
}

Matrix::Matrix(std::shared_ptr<Device> owner, int outputs, int depth, Storage storage, bool gated)
    : device(std::move(owner)),
      outputs(outputs),
      depth(depth),
      storage(storage),
      gated(gated),
      panel_bytes(count_panel_bytes(storage, depth)) {
  require(device && is_extent(outputs) && is_extent(depth),
          "a matrix needs a device, and from 1 to 2**24 rows and columns");
  data_ = device->weights.allocate(bytes());
  if (storage == Storage::int8) scales_.resize(strips() * kStripColumns), balance_.resize(round_up(depth, kLanes));
}

int Matrix::strips() const { return ceil_div(outputs, gated ? kLanes : kStripColumns); }

int Matrix::column_of(int output) const {
  if (!gated) return output;
  const int half = output / outputs, index = output % outputs;
  return index / kLanes * kStripColumns + half * kLanes + index % kLanes;
}

void Matrix::choose_balance(const Source& source) {
  constexpr int kSampled = 256;
  constexpr float kLowest = 0x1p-10f;
  std::vector<double> energy(depth);
  std::vector<float> scratch(depth);
  for (int output = 0; output < columns(); output += ceil_div(columns(), kSampled)) {
    const float* const values = source(output, scratch.data());
    for (int k = 0; k < depth; ++k) energy[k] += std::isfinite(values[k]) ? 1.0 * values[k] * values[k] : 0;
  }
  std::vector<double> ranked = energy;
  std::nth_element(ranked.begin(), ranked.begin() + depth / 2, ranked.end());
  balance_.assign(round_up(depth, kLanes), 1);
  for (int k = 0; k < depth; ++k) {
    for (double lifted = energy[k]; 2 * lifted < ranked[depth / 2] && balance_[k] > kLowest; lifted *= 4)
      balance_[k] /= 2;
  }
}

void Matrix::fill(const Source& source) {
  if (storage == Storage::int8) choose_balance(source);
  const size_t stride = round_up(depth, kLanes);
  float* const memory = device->scratch.hold_floats(stride * device->pool.threads());
  device->pool.run(ceil_div(columns(), kLanes), [&](int task, int thread) {
    float* const scratch = memory + thread * stride;
    for (int output = task * kLanes; output < std::min(columns(), (task + 1) * kLanes); ++output) {
      write(output, source(output, scratch), scratch);
    }
  });
}

void Matrix::fill(const std::vector<Weights>& parts) {
  long long total = 0;
  for (const Weights& part : parts) {
    require(part.depth == depth && part.outputs > 0, "the weights do not fit the matrix");
    total += part.outputs;
  }
  require(total == columns(), "the weights do not fit the matrix");
  fill([&](int output, float* scratch) {
    auto part = parts.begin();
    for (; output >= part->outputs; ++part) output -= part->outputs;
    return widened(*part, output, scratch);
  });
}

void Matrix::write(int output, const float* values, float* scratch) {
  const int column = column_of(output), lane = column % kLanes;
  char* const panel = data_.get() + column / kLanes * panel_bytes;
  switch (storage) {
    case Storage::float32:
      return Column<float, 1>(panel, lane).write(values, depth, [](float x) { return x; });
    case Storage::bfloat16:
      return Column<uint16_t, 2>(panel, lane).write(values, depth, [](float x) { return to_bfloat(x); });
    case Storage::float16:
      return Column<uint16_t, 1>(panel, lane).write(values, depth, [](float x) { return to_half(x); });
    case Storage::int8:
      for (int k = 0; k < depth; ++k) scratch[k] = values[k] / balance_[k];
      scales_[column] = scale_for(scratch, depth);
      // The sum is rounded to an integer, which its lowest byte then holds.
      return Column<uint8_t, 4>(panel, lane).write(scratch, depth, [inverse = 1 / scales_[column]](float x) {
        return static_cast<uint8_t>(to_bits(x * inverse + (12582912.0f + kWeightOffset)));
      });
  }
}

void Matrix::read(int output, float* values) const {
  const int column = column_of(output), lane = column % kLanes;
  char* const panel = data_.get() + column / kLanes * panel_bytes;
  switch (storage) {
    case Storage::float32:
      return Column<float, 1>(panel, lane).read(values, depth, [](float x) { return x; });
    case Storage::bfloat16:
      return Column<uint16_t, 2>(panel, lane).read(values, depth, [](uint16_t x) { return from_bfloat(x); });
    case Storage::float16:
      return Column<uint16_t, 1>(panel, lane).read(values, depth, [](uint16_t x) { return from_half(x); });
    case Storage::int8:
      Column<uint8_t, 4>(panel, lane).read(values, depth, [scale = scales_[column]](uint8_t x) {
        return static_cast<float>(x - kWeightOffset) * scale;
      });
      for (int k = 0; k < depth; ++k) values[k] *= balance_[k];
  }
}

}  // namespace samewise
