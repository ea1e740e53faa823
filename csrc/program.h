#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "matrix.h"
#include "pages.h"

namespace samewise {

// The rows that a program runs over.
struct Pass {
  int rows = 0;
  std::vector<int32_t> tokens, positions;
  std::vector<Segment> own;     // Each sequence's rows, with its pages.
  std::vector<Segment> source;  // The rows that read each source, with its pages.
  std::vector<const float*> input;
  int input_width = 0;
  float* pages = nullptr;
};

enum class Keys { own, source };

// A straight line of operations, recorded once and replayed for any number of rows. Values are named by number.
// Recording checks every width, so that a replay has only the rows' ids left to check.
class Program {
 public:
  using Floats = std::vector<float>;

  Program(std::shared_ptr<Device> device, PageLayout layout);

  int input(int width);
  int embed(std::shared_ptr<Matrix> table, bool by_position, int offset, float scale, std::optional<int> residual);
  int norm(int x, Floats weight, Floats bias, float epsilon, bool centred, float scale);
  int linear(int x, std::shared_ptr<Matrix> matrix, const Floats& bias, Activation activation,
             std::optional<int> residual);
  int slice(int x, int column, int width);
  int angles(Floats frequencies, float scale);
  int rotate(int x, int angles);
  void write_cache(int layer, int keys, int values);
  // `bias` has, per head, a value for each (key - query) from -reach to reach; or nothing.
  int attend_cache(int queries, int layer, Keys keys, float scale, const Floats& bias);
  int attend_within(int queries, int keys, int values, int heads, float scale, const Floats& bias);

  // At each run, the observer gets a copy of the value's rows.
  void observe(int x, std::function<void(const Floats&)> observer);

  int width(int value) const;

  // Ends the recording, and lets values that are never alive together share memory.
  void finish(std::optional<int> result);

  // Returns the result, which lasts until the next run. The caller holds the device's turn.
  Rows run(const Pass& pass);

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

  int add_value(int width);
  void record(std::initializer_list<std::optional<int>> used, std::function<void(const Pass&)> operation);
  Rows rows_of(int value) const;
  float* row_of(int value, size_t row) const;
  template <class F>
  void for_each_row(const Pass& pass, F f);

  std::vector<Buffer> buffers_;
  std::vector<Value> values_;
  std::vector<std::function<void(const Pass&)>> operations_;
  std::optional<int> result_;
  bool finished_ = false;
  size_t floats_per_row_ = 0, rows_ = 0;
  Mapping workspace_, attention_scratch_, local_pages_;
};

}  // namespace samewise
