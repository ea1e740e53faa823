// From a row of logits to a few tokens. Every backend ends its step here.
#pragma once

#include <memory>
#include <vector>

#include "device.h"
#include "selector/pick.h"

namespace samewise {

class Selector {
 public:
  explicit Selector(std::shared_ptr<Device> device);

  // Pick i is made on logits[i]. The caller holds the device's turn.
  void select(const Pick* picks, const std::vector<const float*>& logits, int vocabulary, Choice* choices);

  const std::shared_ptr<Device> device;

 private:
  Mapping scratch_;
};

}  // namespace samewise
