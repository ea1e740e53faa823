// Shares a matmul out among the threads. A task is a block of rows by one or two strips of columns, through all of k.
// Tasks go strip by strip within a block, so a thread keeps its rows in cache and streams through the weights.
#include "weights/linear.h"

namespace samewise {
namespace {

// Even blocks, small enough to stay in the second-level cache while the strips pass by.
// Grouped weights are unpacked once for each block, so theirs are as large as the kernel allows.
int rows_per_block(int rows, size_t row_bytes, bool is_grouped) {
  constexpr int kCacheBytes = 256 << 10;  // Half of Zen 3's second level; the weights pass through it too.
  constexpr int kMinRows = 48;            // Each block reads all the weights again, so long rows overflow instead.
  constexpr int kRowMultiple = 12;        // Whole tiles, for the x86 sets' float tiles of 6 and 12 rows.
  static_assert(kMaxGroupedRows % kRowMultiple == 0);
  const int max_rows = is_grouped ? kMaxGroupedRows : std::max(kMinRows, static_cast<int>(kCacheBytes / row_bytes));
  const int blocks = ceil_div(rows, max_rows);
  return std::min(rows, round_up(ceil_div(rows, blocks), kRowMultiple));
}

// Pairing strips halves the tasks, which pays only if no thread then waits long for another's last. With 12 tasks each
// that wait is at most a twelfth; the number was found by timing.
bool divides_evenly(int tasks, int threads) { return tasks % threads == 0 || tasks >= 12 * threads; }

size_t quantized_row_bytes(const Matrix& matrix) {
  return ceil_div<size_t>(matrix.k, kQuantBlock) * matrix.device->kernels.quantized_block_bytes;
}

}  // namespace

Linear::Linear(std::shared_ptr<Matrix> weights, const std::vector<float>& bias, Activation activation, int slot)
    : matrix(std::move(weights)),
      slot(slot),
      bias_(bias.empty() ? 0 : matrix->strips() * kStripColumns),
      activation_(activation) {
  require(bias.empty() || bias.size() == static_cast<size_t>(matrix->columns()),
          "the bias has another width than the matrix");
  for (size_t i = 0; i < bias.size(); ++i) bias_[matrix->column_of(static_cast<int>(i))] = bias[i];
}

MatmulArgs Linear::matmul_args(Rows x, Rows residual, Rows y) const {
  const Matrix& m = *matrix;
  const GroupLayout* const layout = m.grouping ? &m.grouping->layout() : nullptr;
  return {x,      y,           residual, m.panels(), m.panel_bytes, m.storage, m.k,
          bias(), activation_, m.gated,  {},         m.scales(),    layout,    nullptr};
}

QuantizedActivations Linear::quantize(Rows x, int rows, Rows errors) const {
  Device& device = *matrix->device;
  const QuantizedActivations quantized{device.scratch.reserve_bytes(rows * quantized_row_bytes(*matrix)),
                                       size_t{1} * rows};
  const int run = matrix->grouping ? matrix->grouping->layout().run : 0;
  device.for_each_row(rows, [&](int row) {
    float* const row_errors = errors.data ? errors.data + row * errors.stride : nullptr;
    device.kernels.quantize(x.data + row * x.stride, matrix->smoothing(), matrix->k, run, quantized, row, row_errors);
  });
  return quantized;
}

void Linear::run(Rows x, int rows, Rows residual, Rows y, Rows errors, const RowLoras& loras) const {
  Device& device = *matrix->device;
  const bool is_quantized = matrix->rounds_activations();
  MatmulArgs args = matmul_args(x, residual, y);
  if (is_quantized) args.quantized_x = quantize(x, rows, errors);
  const LowRankRows low_rank(*matrix, slot, x, loras);
  args.low_rank = low_rank.data();

  const size_t row_bytes = is_quantized ? quantized_row_bytes(*matrix) : args.k * sizeof(float);
  const int block_rows = rows_per_block(rows, row_bytes, args.layout != nullptr);
  const int blocks = ceil_div(rows, block_rows), strips = matrix->strips();
  require(1LL * blocks * strips <= INT32_MAX, "too many rows for this matrix");
  const bool pairs = device.kernels.pairs_strips && divides_evenly(blocks * ceil_div(strips, 2), device.pool.threads());
  const int task_strips = pairs ? 2 : 1, tasks_per_block = ceil_div(strips, task_strips),
            tasks = blocks * tasks_per_block;
  const auto first_strip = [&](int task) { return task % tasks_per_block * task_strips; };
  device.profiler.count(static_cast<double>(matrix->bytes()), 1.0 * rows * strips * kStripColumns * args.k,
                        is_quantized);
  device.pool.run(tasks, [&](int task, int) {
    const int row = task / tasks_per_block * block_rows, strip = first_strip(task);
    // A thread's last task prefetches its own weights, since the next ones are another thread's.
    const int next_strip = device.pool.ends_a_range(task, tasks) ? strip : first_strip(task + 1);
    device.kernels.matmul(args, row, std::min(block_rows, rows - row), strip, std::min(task_strips, strips - strip),
                          args.panels + 2 * next_strip * args.panel_bytes);
  });
}

void Linear::run_panel(const float* x, int panel, float* y) const {
  matrix->device->kernels.matmul_panel(matmul_args({const_cast<float*>(x), 0}, {}, {}), 0, panel, y);
}

}  // namespace samewise
