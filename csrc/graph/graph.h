// A Graph is a straight line of operations, recorded once from Python and replayed for any number of tokens.
//
// A value is a matrix with a row for each token, and is named by number. It is a range of columns of a buffer, and all
// buffers lie in one workspace. Recording checks every width, so that a replay has only the tokens' ids left to check.
#pragma once

#include "graph/pages.h"
#include "weights/experts.h"

namespace samewise {

// The tokens that a graph runs over. Each value of the graph has a row for each.
struct ForwardBatch {
  int num_tokens = 0;
  std::vector<int32_t> tokens, positions;
  std::vector<bool> are_long;       // For each token, as in Spans. Empty if none is.
  std::vector<Segment> own;         // Each sequence's tokens, with its pages.
  std::vector<Segment> source;      // The tokens that attend to each source, with its pages.
  bool is_independent = false;      // Of `own`.
  std::vector<const float*> input;  // The rows of Graph::input.
  int input_width = 0;
  std::vector<AttentionRead> attention_reads;
  float* pages = nullptr;
  RowLoras loras;

  const Lora* lora_of(int row) const { return loras.empty() ? nullptr : loras[row]; }
};

// The memory of one run over `num_tokens` tokens.
struct Workspace {
  size_t num_tokens = 0;
  Mapping values;
  Mapping local_pages;  // The keys and values of an encoder's current layer.
  Mapping expert_rows;  // What one expert reads and writes.
};

// What an operation or a graph costs, in a matmul's multiply-adds.
struct Work {
  double per_row = 0, per_key = 0;

  double of_row(int keys) const { return per_row + per_key * keys; }
};

// Self-attention or cross-attention.
enum class Keys { own, source };

// What turns the products of queries and keys into scores.
struct Scoring {
  float scale, cap;         // A cap of 0 is none.
  std::vector<float> bias;  // Per head, a value for each (key - query) from -max_distance to max_distance; or nothing.
};

// LongT5's: a key and a value for each block of tokens, in the first rows of each source.
struct GlobalKeys {
  int keys, values, block;
  std::vector<float> bias;  // By the distance in blocks.
};

class Graph {
 public:
  using Floats = std::vector<float>;

  Graph(std::shared_ptr<Device> device, PageLayout layout, std::string name);

  int input(int width);
  // `slot` is where an adapter has its change of this operation, here and for `linear`.
  // The tokens in `blanks` read the row of `blank`.
  int embed(std::shared_ptr<Matrix> table, float scale, int slot, std::vector<int32_t> blanks, int blank);
  // As Padding in the Python ops has it; a padding of -1 is none.
  int add_positions(int x, std::shared_ptr<Matrix> table, int offset, int padding, bool skips_padding);
  int add(int x, int other);
  int gate(int x, int gates, Activation activation);
  int scale(int x, float factor);
  int soft_cap(int x, float cap);
  // The columns of x that `order` names.
  int gather(int x, std::vector<int32_t> order);
  // A row may be several times as wide as the weight. Each part is then taken on its own.
  int norm(int x, Floats weight, Floats bias, float epsilon, bool centred, float scale);
  int linear(int x, std::shared_ptr<Matrix> matrix, const Floats& bias, Activation activation,
             std::optional<int> residual, int slot);
  int slice(int x, int column, int width);
  int experts(int x, int router_logits, std::shared_ptr<const Experts> experts);
  // As Rotary in the Python ops has it.
  int rope_angles(Floats frequencies, Floats long_frequencies, Floats scales, int period);
  // The angles may cover only the start of each head.
  int rope(int x, int angles, int head_dim);

  // These mix the tokens of a sequence, and are in sequence_ops.cpp.
  void write_cache(int layer, int keys, int values);
  int paged_attention(int queries, int layer, Keys keys, const Scoring& scoring);
  int encoder_attention(int queries, int keys, int values, int heads, const Scoring& scoring, int window,
                        const std::optional<GlobalKeys>& globals);
  // The sum of each block of a source's rows, in its first rows. The last block also takes those that are left over.
  int block_sums(int x, int block);
  // What a convolution reads. Each tap is a value and a distance: a row gets that value's row so many further on in its
  // source, or zeros. The taps' columns are interleaved.
  int stack_taps(const std::vector<std::pair<int, int>>& taps);
  int delta_net(int mixed, int strengths, int steps, int layer, Floats convolution, Floats step_bias, Floats log_rate,
                Activation activation);

  // At each run, the observer gets a copy of the value's rows.
  void observe(int x, std::function<void(const Floats&)> observer);

  int width(int value) const;

  // Ends the recording, and lets values that are never alive together share memory.
  void finish(std::optional<int> result);

  // Returns the result, which lasts until the next run. The caller holds the device's lock.
  Rows run(const ForwardBatch& batch);

  // For rows whose result nobody wants. It leaves out what follows the last write to the cache, or the last observer.
  void run_for_effects(const ForwardBatch& batch) { run_first(effects_end_, batch); }

  // One operation, for the rows of `workspace` from `first_row` on. `part` holds just those rows' tokens.
  void run_part(size_t index, const ForwardBatch& part, Workspace& workspace, int first_row);

  size_t num_nodes() const { return nodes_.size(); }
  Work work(size_t index) const { return nodes_[index].work; }
  Work work() const;  // Without cross-attention, whose keys cost what a sequence's own do.

  // The last operation, if it is a plain layer that gives the result. Otherwise null.
  std::shared_ptr<const Linear> last_layer() const { return last_layer_.layer; }

  // Only if there is one. Returns its input, and the room for its output.
  std::pair<Rows, Rows> run_up_to_last_layer(const ForwardBatch& batch);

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
  struct Node {
    std::string name;
    std::function<void(const ForwardBatch&)> run;
    Work work;
  };
  // Recorded late, so that attention may take it over.
  struct CacheWrite {
    int layer;
    std::optional<int> keys, values;
  };
  struct LastLayer {
    std::shared_ptr<const Linear> layer;
    int input, output;
  };

  int add_value(int width);
  void record(const std::string& name, const std::vector<std::optional<int>>& used,
              std::function<void(const ForwardBatch&)> operation, Work work = {});
  template <class F>
  void record_per_row(const std::string& name, std::initializer_list<std::optional<int>> used, F f);
  Rows rows_of(std::optional<int> value) const;  // Null for none.
  float* row_of(int value, size_t row) const;
  void record_write();
  void allocate_buffers();
  template <class F>
  void with_local_pages(std::vector<Segment> segments, const PageLayout& local, F f);
  void attend_within(int queries, int keys, int values, int y, std::optional<int> log_totals, AttentionSpec spec);
  void use(Workspace& workspace, int first_row);
  void run_node(size_t index, const ForwardBatch& batch);
  void run_first(size_t count, const ForwardBatch& batch);

  const std::string name_;
  std::vector<Buffer> buffers_;
  std::vector<Value> values_;
  std::vector<Node> nodes_;
  std::optional<CacheWrite> write_;
  LastLayer last_layer_{};
  std::optional<int> result_;
  bool finished_ = false;
  size_t floats_per_row_ = 0, effects_end_ = 0;
  Workspace own_workspace_;
  // Where the values of the operation that is running are.
  Workspace* workspace_ = nullptr;
  size_t first_row_ = 0;
};

}  // namespace samewise
