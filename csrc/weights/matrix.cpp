// Packing a checkpoint's weights into panels, and reading them back, one output column at a time.
#include "weights/matrix.h"

#include <atomic>

#include "kernels/formats.h"

namespace samewise {
namespace {

// Packing is the same for every instruction set.
using portable::with_format;

template <class Format>
using Element = typename Format::Element;

size_t count_panel_bytes(Storage storage, int k) {
  return with_format(storage, [=](auto format) {
    return round_up<size_t>(k, format.kRowMultiple) * kLanes * sizeof(Element<decltype(format)>);
  });
}

// A column's weights are strided, so they are converted in contiguous pieces, which the compiler vectorises, and
// moved in runs of kInterleave. Any multiple of the longest run would do for a piece.
constexpr int kPiece = 64;

template <class Format>
void pack_column(const float* values, int k, char* panel, int lane) {
  constexpr int kRun = Format::kInterleave;
  auto* const column = reinterpret_cast<Element<Format>*>(panel) + lane * kRun;
  for (int start = 0; start < k; start += kPiece) {
    const int count = std::min(kPiece, k - start);
    Element<Format> piece[kPiece] = {};
    for (int i = 0; i < count; ++i) piece[i] = Format::pack(values[start + i]);
    for (int i = 0; i < count; i += kRun) std::memcpy(column + (start + i) * kLanes, piece + i, kRun * sizeof *piece);
  }
}

template <class Format>
void unpack_column(const char* panel, int lane, int k, float* values) {
  constexpr int kRun = Format::kInterleave;
  const auto* const column = reinterpret_cast<const Element<Format>*>(panel) + lane * kRun;
  for (int start = 0; start < k; start += kPiece) {
    const int count = std::min(kPiece, k - start);
    Element<Format> piece[kPiece];
    for (int i = 0; i < count; i += kRun) std::memcpy(piece + i, column + (start + i) * kLanes, kRun * sizeof *piece);
    for (int i = 0; i < count; ++i) values[start + i] = Format::unpack(piece[i]);
  }
}

// One output's weights in float32: the checkpoint's own memory if it has them so, or else `scratch`.
const float* as_float32(const WeightView& weights, int output, float* scratch) {
  const ptrdiff_t first = output * weights.output_step, step = weights.k_step;
  if (weights.storage == Storage::float32 && step == 1) return static_cast<const float*>(weights.data) + first;
  with_format(weights.storage, [&](auto format) {
    const auto* const from = static_cast<const Element<decltype(format)>*>(weights.data) + first;
    for (int i = 0, k = weights.k; i < k; ++i) scratch[i] = format.unpack(from[i * step]);
  });
  return scratch;
}

// NaN if a value is not finite, so that the column's outputs say so. Magnitudes order as their bits do, with infinity
// and NaN on top, and the floor keeps the inverse finite for a column of zeros.
float scale_for(const float* values, int count) {
  int32_t largest = static_cast<int32_t>(to_bits(1e-30f));
  for (int i = 0; i < count; ++i) largest = std::max(largest, static_cast<int32_t>(to_bits(values[i]) & 0x7fffffff));
  return largest < 0x7f800000 ? from_bits(largest) / 127 : NAN;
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
      panel_bytes(count_panel_bytes(storage, k)) {
  require(device && is_extent(outputs) && is_extent(k),
          "a matrix needs a device, and from 1 to 2**24 rows and columns");
  data_ = device->weights.allocate(bytes());
  if (storage != Storage::int8) return;
  scales_.resize(strips() * kStripColumns);
  smoothing_.resize(round_up(k, kLanes));
}

int Matrix::strips() const { return ceil_div(outputs, gated ? kLanes : kStripColumns); }

int Matrix::column_of(int output) const {
  if (!gated) return output;
  const int half = output / outputs, index = output % outputs;
  return index / kLanes * kStripColumns + half * kLanes + index % kLanes;
}

// Halves a row's factor until its energy, the sum of its squared weights, is at least half of the median row's.
void Matrix::choose_smoothing(const ReadWeights& read_weights) {
  constexpr int kSampled = 256;        // A factor is only a power of two, so a sample of the columns is enough.
  constexpr float kLowest = 0x1p-10f;  // Or a row of zeros would be lifted for ever.
  std::vector<double> energy(k);
  std::vector<float> scratch(k);
  for (int output = 0; output < columns(); output += ceil_div(columns(), kSampled)) {
    const float* const values = read_weights(output, scratch.data());
    for (int i = 0; i < k; ++i) energy[i] += std::isfinite(values[i]) ? 1.0 * values[i] * values[i] : 0;
  }
  std::vector<double> ranked = energy;
  std::nth_element(ranked.begin(), ranked.begin() + k / 2, ranked.end());
  smoothing_.assign(round_up(k, kLanes), 1);
  for (int i = 0; i < k; ++i) {
    for (double lifted = energy[i]; 2 * lifted < ranked[k / 2] && smoothing_[i] > kLowest; lifted *= 4)
      smoothing_[i] /= 2;
  }
}

void Matrix::fill(const ReadWeights& read_weights) {
  if (storage == Storage::int8) choose_smoothing(read_weights);
  device->run_with_scratch(ceil_div(columns(), kLanes), round_up(k, kLanes), [&](int task, float* scratch) {
    for (int output = task * kLanes; output < std::min(columns(), (task + 1) * kLanes); ++output) {
      write(output, read_weights(output, scratch), scratch);
    }
  });
}

void Matrix::fill(const std::vector<WeightView>& parts) {
  long long total = 0;
  for (const WeightView& part : parts) {
    require(part.k == k && part.outputs > 0, "the weights do not fit the matrix");
    total += part.outputs;
  }
  require(total == columns(), "the weights do not fit the matrix");
  fill([&](int output, float* scratch) {
    auto part = parts.begin();
    for (; output >= part->outputs; ++part) output -= part->outputs;
    return as_float32(*part, output, scratch);
  });
}

void Matrix::write(int output, const float* values, float* scratch) {
  const int column = column_of(output);
  if (storage == Storage::int8) {
    for (int i = 0; i < k; ++i) scratch[i] = values[i] / smoothing_[i];
    scales_[column] = scale_for(scratch, k);
    const float inverse = 1 / scales_[column];
    for (int i = 0; i < k; ++i) scratch[i] *= inverse;
    values = scratch;
  }
  with_format(storage,
              [&](auto format) { pack_column<decltype(format)>(values, k, panel_of(column), column % kLanes); });
}

void Matrix::read(int output, float* values) const {
  const int column = column_of(output);
  with_format(storage,
              [&](auto format) { unpack_column<decltype(format)>(panel_of(column), column % kLanes, k, values); });
  if (storage != Storage::int8) return;
  const float scale = scales_[column];
  for (int i = 0; i < k; ++i) values[i] = values[i] * scale * smoothing_[i];
}

}  // namespace samewise
