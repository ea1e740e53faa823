#include "weights/linear.h"

#include <algorithm>

#include "common.h"

namespace samewise {
namespace {

// Few enough rows to stay in the second-level cache while the strips pass by.
int rows_per_block(int rows, size_t row_bytes) {
  const int most = std::max(48, static_cast<int>((256 << 10) / row_bytes));
  return std::min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), 12));
}

bool shares_evenly(int tasks, int threads) { return tasks % threads == 0 || tasks >= 12 * threads; }

}  // namespace

Linear::Linear(std::shared_ptr<Matrix> weights, const std::vector<float>& bias, Activation activation)
    : matrix(std::move(weights)), bias_(bias.empty() ? 0 : matrix->strips() * kStripColumns), activation_(activation) {
  require(bias.empty() || bias.size() == static_cast<size_t>(matrix->columns()),
          "the bias has another width than the matrix");
  for (size_t i = 0; i < bias.size(); ++i) bias_[matrix->column_of(static_cast<int>(i))] = bias[i];
}

Product Linear::product(Rows x, Rows residual, Rows y) const {
  const Matrix& m = *matrix;
  return {x, y, residual, m.panels(), m.panel_bytes, m.storage, m.depth, bias(), activation_, m.gated, {}, m.scales()};
}

Codes Linear::quantize(Rows x, int rows, Rows errors) const {
  Device& device = *matrix->device;
  const size_t blocks = ceil_div(matrix->depth, kBlockDepth);
  const Codes codes{device.scratch.hold_bytes(blocks * rows * device.kernels.code_block_bytes), size_t{1} * rows};
  device.for_each_row(rows, [&](int row) {
    float* const lost = errors.data ? errors.data + row * errors.stride : nullptr;
    device.kernels.quantize(x.data + row * x.stride, matrix->balance(), matrix->depth, codes, row, lost);
  });
  return codes;
}

void Linear::run(Rows x, int rows, Rows residual, Rows y, Rows errors) const {
  Device& device = *matrix->device;
  const bool integer = matrix->storage == Storage::int8;
  Product p = product(x, residual, y);
  if (integer) p.codes = quantize(x, rows, errors);

  const size_t row_bytes =
      integer ? ceil_div<size_t>(p.depth, kBlockDepth) * device.kernels.code_block_bytes : p.depth * sizeof(float);
  const int block = rows_per_block(rows, row_bytes), strips = matrix->strips();
  const int blocks = ceil_div(rows, block);
  require(1LL * blocks * strips <= INT32_MAX, "too many rows for this matrix");
  const bool pairs = device.kernels.pairs_strips && shares_evenly(blocks * ceil_div(strips, 2), device.pool.threads());
  const int run = pairs ? 2 : 1, runs = ceil_div(strips, run), tasks = blocks * runs;
  device.profiler.count(static_cast<double>(matrix->bytes()), 1.0 * rows * strips * kStripColumns * p.depth, integer);
  device.pool.run(tasks, [&](int task, int) {
    const int first = task / runs * block, strip = task % runs * run;
    const int next = device.pool.ends_a_share(task, tasks) ? strip : (task + 1) % runs * run;
    device.kernels.multiply(p, first, std::min(block, rows - first), strip, std::min(run, strips - strip),
                            p.panels + 2 * next * p.panel_bytes);
  });
}

void Linear::run_panel(const float* x, int panel, float* y) const {
  matrix->device->kernels.multiply_panel(product({const_cast<float*>(x), 0}, {}, {}), 0, panel, y);
}

}  // namespace samewise
