#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/device.h"

namespace samewise {

// A two-dimensional array as a checkpoint has it: entry (output, k) is at output * output_step + k * depth_step.
struct Weights {
  const void* data;
  Storage storage;
  int outputs, depth;
  ptrdiff_t output_step, depth_step;
};

// The narrowest type that holds each of these values exactly.
Storage narrowest_storage(Device& device, const float* values, size_t count);

// Weights packed into panels of 16 output columns, with a Vec of columns for each k.
//
// In bfloat16, rows k and k + 1 share 32-bit words, low half first, so that one shift or mask widens either.
// In int8, four rows share each word, and each column has a scale that puts its largest weight at 127. Each row has a
// balance too: a power of two that divides its weights and multiplies its activation. Models meet an outlier among
// the activations with small weights, so lifting those rows to the usual size flattens both sides.
// A gated matrix alternates panels of its gate and of its other half.
class Matrix {
 public:
  // A gated matrix has `outputs` outputs in each half.
  Matrix(std::shared_ptr<Device> device, int outputs, int depth, Storage storage, bool gated);

  // Gives one output's weights, in `scratch` or elsewhere. Those of a gated matrix's second half start at `outputs`.
  using Source = std::function<const float*(int output, float* scratch)>;

  // An int8 matrix rounds the weights, and any other must hold them exactly. The caller holds the device's turn.
  void fill(const Source& source);
  void fill(const std::vector<Weights>& parts);

  // The weights of one output, such as a row of an embedding table.
  void read(int output, float* values) const;

  // Where an output lies among the packed columns.
  int column_of(int output) const;

  int strips() const;
  const char* panels() const { return data_.get(); }
  const float* scales() const { return scales_.empty() ? nullptr : scales_.data(); }
  const float* balance() const { return balance_.data(); }
  int columns() const { return gated ? 2 * outputs : outputs; }
  size_t bytes() const { return 2 * strips() * panel_bytes; }

  const std::shared_ptr<Device> device;
  const int outputs, depth;
  const Storage storage;
  const bool gated;
  const size_t panel_bytes;

 private:
  void choose_balance(const Source& source);
  void write(int output, const float* values, float* scratch);

  std::shared_ptr<char> data_;
  std::vector<float> scales_, balance_;
};

}  // namespace samewise
