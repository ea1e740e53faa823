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

Codes codes_of(const Matrix& matrix) {
  if (matrix.grouping) return matrix.grouping->layout().codes;
  return matrix.storage == Storage::int4 ? Codes::bits4 : Codes::bits8;
}

// One product's tasks.
class Tasks {
 public:
  Tasks(const Matrix& matrix, const MatmulArgs& args, int rows) : args_(args), rows_(rows), strips_(matrix.strips()) {
    Device& device = *matrix.device;
    const bool is_quantized = matrix.rounds_activations();
    const size_t row_bytes = is_quantized ? quantized_row_bytes(matrix) : args.k * sizeof(float);
    block_rows_ = rows_per_block(rows, row_bytes, args.layout != nullptr);
    const int blocks = ceil_div(rows, block_rows_);
    require(1LL * blocks * strips_ <= INT32_MAX, "too many rows for this matrix");
    const bool pairs =
        device.kernels.pairs_strips && divides_evenly(blocks * ceil_div(strips_, 2), device.pool.threads());
    task_strips_ = pairs ? 2 : 1;
    per_block_ = ceil_div(strips_, task_strips_);
    count = blocks * per_block_;
    device.profiler.count(static_cast<double>(matrix.bytes()), 1.0 * rows * strips_ * kStripColumns * args.k,
                          is_quantized);
  }

  const char* weights(int task) const { return args_.panels + 2 * first_strip(task) * args_.panel_bytes; }

  // It prefetches `next` meanwhile.
  void run(const KernelSet& kernels, int task, const char* next) const {
    const int row = task / per_block_ * block_rows_, strip = first_strip(task);
    kernels.matmul(args_, row, std::min(block_rows_, rows_ - row), strip, std::min(task_strips_, strips_ - strip),
                   next);
  }

  int count;

 private:
  int first_strip(int task) const { return task % per_block_ * task_strips_; }

  MatmulArgs args_;
  int rows_, strips_, block_rows_, task_strips_, per_block_;
};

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

QuantizedActivations Linear::quantize(Rows x, int rows, Rows errors, char* memory) const {
  Device& device = *matrix->device;
  const QuantizedActivations quantized{memory, size_t{1} * rows};
  const int run = matrix->grouping ? matrix->grouping->layout().run : 0;
  const Codes codes = codes_of(*matrix);
  device.for_each_row(rows, [&](int row) {
    float* const row_errors = errors.data ? errors.data + row * errors.stride : nullptr;
    device.kernels.quantize(x.data + row * x.stride, matrix->smoothing(), matrix->k, codes, run, quantized, row,
                            row_errors);
  });
  return quantized;
}

void Linear::run(Rows x, int rows, Rows residual, Rows y, Rows errors, const RowLoras& loras) const {
  Device& device = *matrix->device;
  MatmulArgs args = matmul_args(x, residual, y);
  if (matrix->rounds_activations())
    args.quantized_x = quantize(x, rows, errors, device.scratch.reserve_bytes(rows * quantized_row_bytes(*matrix)));
  const LowRankRows low_rank(*matrix, slot, x, loras);
  args.low_rank = low_rank.data();
  const Tasks tasks(*matrix, args, rows);
  device.pool.run(tasks.count, [&](int task, int) {
    // A thread's last task prefetches its own weights, since the next ones are another thread's.
    tasks.run(device.kernels, task, tasks.weights(device.pool.ends_a_range(task, tasks.count) ? task : task + 1));
  });
}

void Linear::run_together(const std::vector<Product>& products) {
  constexpr int kAlignment = 64;
  Device& device = *products.front().layer.matrix->device;
  const auto scratch_bytes = [](const Product& each) {
    return round_up(each.rows * quantized_row_bytes(*each.layer.matrix), kAlignment);
  };
  size_t bytes = 0;
  for (const Product& product : products) bytes += scratch_bytes(product);
  char* scratch = device.scratch.reserve_bytes(bytes);

  std::vector<Tasks> each;
  std::vector<std::pair<int, int>> all;  // Each task's product, and its number there.
  for (const Product& product : products) {
    const auto& [layer, x, rows, y] = product;
    MatmulArgs args = layer.matmul_args(x, {}, y);
    if (layer.matrix->rounds_activations()) args.quantized_x = layer.quantize(x, rows, {}, scratch);
    scratch += scratch_bytes(product);
    const Tasks& tasks = each.emplace_back(*layer.matrix, args, rows);
    for (int task = 0; task < tasks.count; ++task) all.emplace_back(static_cast<int>(each.size()) - 1, task);
  }
  const int count = static_cast<int>(all.size());
  device.pool.run(count, [&](int index, int) {
    const auto own = all[index], next = all[device.pool.ends_a_range(index, count) ? index : index + 1];
    each[own.first].run(device.kernels, own.second, each[next.first].weights(next.second));
  });
}

void Linear::run_panel(const float* x, int panel, float* y) const {
  matrix->device->kernels.matmul_panel(matmul_args({const_cast<float*>(x), 0}, {}, {}), 0, panel, y);
}

}  // namespace samewise
