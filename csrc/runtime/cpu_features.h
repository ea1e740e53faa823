// What depends on the kind of processor.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/kernels.h"

namespace samewise {

// The kernel sets that this processor runs, fastest first.
std::vector<const KernelSet*> supported_kernel_sets();

// Eases a spinning core.
void relax();

// While it lives, this thread rounds to nearest and keeps denormals, whatever another library has set.
class StandardArithmetic {
 public:
  StandardArithmetic();
  ~StandardArithmetic();
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace samewise
