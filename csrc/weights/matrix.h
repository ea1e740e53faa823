// A weight matrix of k rows by `outputs` columns, packed into panels for the matmul. kernels/formats.h has the layouts.
#pragma once

#include "runtime/device.h"

namespace samewise {

// A two-dimensional array as a checkpoint has it: entry (output, k) is at output * output_step + k * k_step.
struct WeightView {
  const void* data;
  Storage storage;
  int outputs, k;
  ptrdiff_t output_step, k_step;
};

// The narrowest type that holds each of these values exactly.
Storage narrowest_storage(Device& device, const float* values, size_t count);

// A gated matrix alternates panels of its gate and of its up projection, so that a strip holds both for 16 outputs.
//
// In int8, each column has a scale that puts its largest weight at 127. Each row has a smoothing factor too, in the
// manner of SmoothQuant but from the weights alone: a power of two that divides the row's weights and multiplies its
// activation. Models meet an outlier among the activations with small weights, so lifting those rows to the usual size
// flattens both sides.
class Matrix {
 public:
  // A gated matrix has `outputs` outputs in each half.
  Matrix(std::shared_ptr<Device> device, int outputs, int k, Storage storage, bool gated);

  // Gives one output's weights, in `scratch` or elsewhere. Those of a gated matrix's second half start at `outputs`.
  using ReadWeights = std::function<const float*(int output, float* scratch)>;

  // An int8 matrix rounds the weights, and any other must hold them exactly. The caller holds the device's lock.
  void fill(const ReadWeights& read_weights);
  void fill(const std::vector<WeightView>& parts);

  // The weights of one output, such as a row of an embedding table.
  void read(int output, float* values) const;

  // Where an output lies among the packed columns.
  int column_of(int output) const;

  int strips() const;
  const char* panels() const { return data_.get(); }
  const float* scales() const { return scales_.empty() ? nullptr : scales_.data(); }
  const float* smoothing() const { return smoothing_.data(); }
  int columns() const { return gated ? 2 * outputs : outputs; }
  size_t bytes() const { return 2 * strips() * panel_bytes; }

  const std::shared_ptr<Device> device;
  const int outputs, k;
  const Storage storage;
  const bool gated;
  const size_t panel_bytes;

 private:
  char* panel_of(int column) const { return data_.get() + column / kLanes * panel_bytes; }
  void choose_smoothing(const ReadWeights& read_weights);
  void write(int output, const float* values, float* scratch);

  std::shared_ptr<char> data_;
  std::vector<float> scales_, smoothing_;
};

}  // namespace samewise
