// How a matrix from a quantized checkpoint is laid out, and the packing of its columns. kernels/grouped_formats.h has
// the formats.
#pragma once

#include "common.h"
#include "kernels/kernels.h"

namespace samewise {

// One plane of the scales of some columns, with a row of `count` elements for each.
struct PlaneView {
  const char* data;
  size_t count, element_bytes;
};

// Consecutive columns as a checkpoint has them, with a byte for each code.
struct CodesView {
  const uint8_t* codes;
  int columns;
  std::vector<PlaneView> planes;
};

class Grouping {
 public:
  // `row_groups` has the group of each row.
  Grouping(Codes codes, Scales scales, std::vector<int32_t> row_groups, bool rounds_activations);
  Grouping(const Grouping&) = delete;

  void check(const CodesView& view) const;
  void pack_column(const CodesView& view, int column, char* panel, int lane) const;

  const GroupLayout& layout() const { return layout_; }
  size_t panel_bytes() const;

  const bool rounds_activations;

 private:
  std::vector<int32_t> row_groups_;
  GroupLayout layout_;
};

}  // namespace samewise
