// A weight matrix of k rows by `outputs` columns, packed into panels for the matmul. kernels/formats.h has the layouts.
#pragma once

#include "runtime/device.h"
#include "weights/grouping.h"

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

int count_strips(int outputs, bool gated);

// Where an output lies among a matrix's packed columns.
int packed_column(int output, int outputs, bool gated);

// A gated matrix alternates panels of its gate and of its up projection, so that a strip holds both for 16 outputs.
//
// In int8, each column has a scale that puts its largest weight at 127. In int8 and int4 each row has a smoothing
// factor, in the manner of SmoothQuant but from the weights alone: it divides the row's weights and multiplies its
// activation. Models meet an outlier among the activations with small weights, so lifting those rows to the usual size
// flattens both sides.
class Matrix {
 public:
  // A gated matrix has `outputs` outputs in each half.
  Matrix(std::shared_ptr<Device> device, int outputs, int k, Storage storage, bool gated);
  Matrix(std::shared_ptr<Device> device, int outputs, std::shared_ptr<const Grouping> grouping, bool gated);

  // A quantized matrix rounds the weights, and any other must hold them exactly. The caller holds the device's lock,
  // here and for `rounded`.
  void fill(const std::vector<WeightView>& parts);

  // For a grouped matrix, some of its columns at a time.
  void fill(int first_output, const CodesView& view);

  // A copy in a quantized format.
  std::shared_ptr<Matrix> rounded(Storage to) const;

  // The weights of one output, such as a row of an embedding table.
  void read(int output, float* values) const;

  int column_of(int output) const { return packed_column(output, outputs, gated); }

  bool is_quantized() const { return storage == Storage::int8 || storage == Storage::int4; }
  bool rounds_activations() const { return grouping ? grouping->rounds_activations : is_quantized(); }
  int strips() const { return count_strips(outputs, gated); }
  const char* panels() const { return data_.get(); }
  const float* scales() const { return scales_.empty() ? nullptr : scales_.data(); }
  const float* smoothing() const { return smoothing_.data(); }
  int columns() const { return gated ? 2 * outputs : outputs; }
  size_t bytes() const { return 2 * strips() * panel_bytes; }

  const std::shared_ptr<Device> device;
  const int outputs, k;
  const Storage storage;
  const bool gated;
  const std::shared_ptr<const Grouping> grouping;  // Null unless the storage is `grouped`.
  const size_t panel_bytes;

 private:
  // Gives an output's weights in one block of rows. Those of a gated matrix's second half start at `outputs`.
  using ReadBlock = std::function<void(int output, int start, int count, float* values)>;

  char* panel_of(int column) const { return data_.get() + column / kLanes * panel_bytes; }
  void read(int output, int start, int count, float* values) const;
  void allocate();
  void fill(const ReadBlock& read);
  void choose_smoothing(const ReadBlock& read);
  void gather_panel(const ReadBlock& read, int panel, float* weights) const;
  void write_panel(int panel, float* weights);

  std::shared_ptr<char> data_;
  std::vector<float> scales_, smoothing_;
};

}  // namespace samewise
