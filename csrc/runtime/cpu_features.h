// What depends on the kind of processor: which kernels it runs, and its floating-point mode.
#pragma once

#include "common.h"
#include "kernels/kernels.h"

namespace samewise {

// The kernel sets that this processor runs, fastest first.
std::vector<const KernelSet*> supported_kernel_sets();

// Throws unless this processor runs it.
const KernelSet& find_kernel_set(const std::string& name);

// Eases a spinning core.
void cpu_relax();

// While it lives, this thread rounds to nearest and keeps denormals, whatever another library has set.
class StandardFloatMode {
 public:
  StandardFloatMode();
  ~StandardFloatMode();
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace samewise
