// A linear layer: a matrix with its bias and activation.
#pragma once

#include "weights/lora.h"

namespace samewise {

class Linear {
 public:
  Linear(std::shared_ptr<Matrix> matrix, const std::vector<float>& bias, Activation activation, int slot = kNoSlot);

  // For int8, `errors` may take what rounding took from each activation; its rows hold whole blocks.
  void run(Rows x, int rows, Rows residual, Rows y, Rows errors = {}, const RowLoras& loras = {}) const;

  struct Product {
    const Linear& layer;
    Rows x;
    int rows;
    Rows y;
  };

  // As one job, so that small matrices wait at one barrier, and each is prefetched during the one before.
  static void run_together(const std::vector<Product>& products);

  // The outputs of one panel for one row, on this thread, with the bits that `run` gives them. Only if `is_plain`.
  void run_panel(const float* x, int panel, float* y) const;

  bool is_plain() const {
    return activation_ == Activation::none && !matrix->gated && !matrix->is_quantized() && !matrix->grouping;
  }

  // In the order of the packed columns, or null.
  const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }

  const std::shared_ptr<Matrix> matrix;
  const int slot;

 private:
  MatmulArgs matmul_args(Rows x, Rows residual, Rows y) const;
  QuantizedActivations quantize(Rows x, int rows, Rows errors, char* memory) const;

  std::vector<float> bias_;
  Activation activation_;
};

}  // namespace samewise
