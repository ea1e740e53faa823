// A LoRA adapter that stays apart from the model's weights, so that each row of a step may have its own.
#pragma once

#include "weights/matrix.h"

namespace samewise {

// One layer's matrices, row-major: `down` is [rank, k], and `up` is [outputs, rank] with the adapter's scale in it.
struct LowRankView {
  const float *down, *up;
  int rank, first_output, outputs;
};

// What an adapter adds to the product with one Matrix, which may hold several layers. Their ranks lie side by side in
// the hidden row x A, and each panel of the outputs reads the part of it that belongs to its layers.
class LowRank {
 public:
  // The sizes are those of the Matrix. For an embedding, k is the vocabulary's size and `outputs` is a row's width.
  LowRank(int outputs, int k, bool gated, const std::vector<LowRankView>& layers);
  LowRank(const LowRank&) = delete;

  void add_to_embedding(int token, float* row) const;

  int down_panels() const { return static_cast<int>(down_.size() / k); }
  const float* down_panel(int panel) const { return down_[size_t{1} * panel * k].lanes; }
  const LowRankPanel* up_panels() const { return panels_.data(); }
  size_t bytes() const { return (down_.size() + up_.size()) * sizeof(Line); }

  const int outputs, k;
  const bool gated;

 private:
  struct alignas(kLanes * sizeof(float)) Line {
    float lanes[kLanes];
  };

  void pack_down(const std::vector<LowRankView>& layers);
  void pack_up(const std::vector<LowRankView>& layers);

  std::vector<Line> down_, up_;
  std::vector<LowRankPanel> panels_;
};

// A graph numbers the products that an adapter may change. These are its slots.
constexpr int kNoSlot = -1;

struct Lora {
  std::vector<std::shared_ptr<const LowRank>> slots;
};

// Null if there is no adapter, or if it leaves that product as it is.
inline const LowRank* low_rank_of(const Lora* lora, int slot) {
  return lora && slot >= 0 && static_cast<size_t>(slot) < lora->slots.size() ? lora->slots[slot].get() : nullptr;
}

// Each row's adapter, or null. Empty if no row has one.
using RowLoras = std::vector<const Lora*>;

// x A for all the rows of one product, in the form that the matmul's epilogue reads.
class LowRankRows {
 public:
  LowRankRows(const Matrix& matrix, int slot, Rows x, const RowLoras& loras);

  // Null if no row's adapter changes the product.
  const LowRankRow* data() const { return rows_.empty() ? nullptr : rows_.data(); }

 private:
  std::vector<LowRankRow> rows_;
  std::unique_ptr<float[]> hidden_;
};

}  // namespace samewise
