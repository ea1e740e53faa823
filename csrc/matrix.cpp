#include "matrix.h"

#include <algorithm>
#include <atomic>

#include "common.h"
#include "float_bits.h"

namespace samewise {
namespace {

size_t slot_in_panel(Storage storage, int lane, size_t k) {
  return storage == Storage::bfloat16 ? (k / 2 * kLanes + lane) * 2 + k % 2 : k * kLanes + lane;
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
      panel_bytes(round_up<size_t>(depth, 2) * kLanes * (storage == Storage::float32 ? 4 : 2)) {
  require(device && is_extent(outputs) && is_extent(depth),
          "a matrix needs a device, and from 1 to 2**24 rows and columns");
  Device::Turn turn(*device);
  data_ = device->allocate(2 * strips() * panel_bytes);
}

int Matrix::strips() const { return ceil_div(outputs, gated ? kLanes : kStripColumns); }

int Matrix::column_of(int output) const {
  if (!gated) return output;
  const int half = output / outputs, index = output % outputs;
  return index / kLanes * kStripColumns + half * kLanes + index % kLanes;
}

template <class From, class To, class Convert>
void Matrix::pack(int first, const Weights& weights, Convert convert) {
  // Blocks of k keep both sides in the first-level cache, whichever way the weights are laid out.
  constexpr int kDepthBlock = 128;
  const Storage layout = storage;
  device->pool.run(ceil_div(weights.outputs, kLanes), [&](int task, int) {
    for (int start = 0; start < depth; start += kDepthBlock) {
      const int end = std::min(depth, start + kDepthBlock);
      for (int i = task * kLanes; i < std::min(weights.outputs, (task + 1) * kLanes); ++i) {
        const int column = column_of(first + i);
        To* panel = reinterpret_cast<To*>(data_.get() + column / kLanes * panel_bytes);
        const From* from = static_cast<const From*>(weights.data) + i * weights.output_step;
        for (int k = start; k < end; ++k)
          panel[slot_in_panel(layout, column % kLanes, k)] = convert(from[k * weights.depth_step]);
      }
    }
  });
}

void Matrix::fill(int first, const Weights& weights) {
  require(weights.depth == depth && first >= 0 && weights.outputs >= 0 &&
              weights.outputs <= outputs * (gated ? 2 : 1) - first,
          "the weights do not fit the matrix");
  require(weights.storage == storage || weights.storage == Storage::float32,
          "the weights have another type than the matrix");
  Device::Turn turn(*device);
  if (storage == Storage::float32) {
    pack<float, float>(first, weights, [](float x) { return x; });
  } else if (weights.storage == storage) {
    pack<uint16_t, uint16_t>(first, weights, [](uint16_t x) { return x; });
  } else if (storage == Storage::bfloat16) {
    pack<float, uint16_t>(first, weights, [](float x) { return static_cast<uint16_t>(to_bits(x) >> 16); });
  } else {
    pack<float, uint16_t>(first, weights, [](float x) { return to_half(x); });
  }
}

void Matrix::read(int output, float* values) const {
  const int column = column_of(output);
  const char* panel = panels() + column / kLanes * panel_bytes;
  for (int k = 0; k < depth; ++k) {
    const size_t slot = slot_in_panel(storage, column % kLanes, k);
    if (storage == Storage::float32) {
      values[k] = reinterpret_cast<const float*>(panel)[slot];
    } else {
      const uint16_t bits = reinterpret_cast<const uint16_t*>(panel)[slot];
      values[k] = storage == Storage::float16 ? from_half(bits) : from_bits(uint32_t{bits} << 16);
    }
  }
}

}  // namespace samewise
