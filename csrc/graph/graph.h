#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/pages.h"
#include "weights/linear.h"

namespace samewise {

// The rows that a program runs over.
struct Pass {
  int rows = 0;
  std::vector<int32_t> tokens, positions;
  std::vector<Segment> own;     // Each sequence's rows, with its pages.
  std::vector<Segment> source;  // The rows that read each source, with its pages.
  bool is_independent = false;  // Of `own`.
  std::vector<const float*> input;
  int input_width = 0;
  float* pages = nullptr;
};

enum class Keys { own, source };

// A straight line of operations, recorded once and replayed for any number of rows. Values are named by number.
// Recording checks every width, so that a replay has only the rows' ids left to check.
class Graph {
 public:
  using Floats = std::vector<float>;

  Graph(std::shared_ptr<Device> device, PageLayout layout, std::string name);

  int input(int width);
  int embed(std::shared_ptr<Matrix> table, float scale);
  // As ops.py's Padding has it; -1 is none.
  int add_positions(int x, std::shared_ptr<Matrix> table, int offset, int padding, bool skips_padding);
  int add(int x, int other);
  // A row may be several times as wide as the weight. Each part is then taken on its own.
  int norm(int x, Floats weight, Floats bias, float epsilon, bool centred, float scale);
  int linear(int x, std::shared_ptr<Matrix> matrix, const Floats& bias, Activation activation,
             std::optional<int> residual);
  int slice(int x, int column, int width);
  int rope_angles(Floats frequencies, float scale);
  int rope(int x, int angles);
  void write_cache(int layer, int keys, int values);
  // `bias` has, per head, a value for each (key - query) from -reach to reach; or nothing.
  int paged_attention(int queries, int layer, Keys keys, float scale, const Floats& bias, int window);
  int encoder_attention(int queries, int keys, int values, int heads, float scale, const Floats& bias);

  // At each run, the observer gets a copy of the value's rows.
  void observe(int x, std::function<void(const Floats&)> observer);

  int width(int value) const;

  // Ends the recording, and lets values that are never alive together share memory.
  void finish(std::optional<int> result);

  // Returns the result, which lasts until the next run. The caller holds the device's turn.
  Rows run(const Pass& pass);

  // The last operation, if it is a plain layer that gives the result. Otherwise null.
  std::shared_ptr<const Linear> last_layer() const { return last_layer_.layer; }

  // Only if there is one. Returns its input, and the room for its output.
  std::pair<Rows, Rows> run_up_to_last_layer(const Pass& pass);

  int result_width() const { return result_ ? width(*result_) : 0; }

  const std::shared_ptr<Device> device;
  const PageLayout layout;

 private:
  struct Buffer {
    size_t stride, first_use, last_use;
    size_t start = 0;  // In floats per row of the workspace.
  };
  struct Value {
    int buffer, column, width;
  };
  struct Operation {
    std::string name;
    std::function<void(const Pass&)> run;
  };
  // Recorded late, so that attention may take it over.
  struct Write {
    int layer, keys, values;
  };
  struct LastLayer {
    std::shared_ptr<const Linear> layer;
    int input, output;
  };

  int add_value(int width);
  void record(const std::string& name, std::initializer_list<std::optional<int>> used,
              std::function<void(const Pass&)> operation);
  Rows rows_of(int value) const;
  float* row_of(int value, size_t row) const;
  void record_write();
  void share_memory();
  void run_first(size_t count, const Pass& pass);

  const std::string name_;
  std::vector<Buffer> buffers_;
  std::vector<Value> values_;
  std::vector<Operation> operations_;
  std::optional<Write> write_;
  LastLayer last_layer_{};
  std::optional<int> result_;
  bool finished_ = false;
  size_t floats_per_row_ = 0, rows_ = 0;
  Mapping workspace_, local_pages_;
};

}  // namespace samewise
