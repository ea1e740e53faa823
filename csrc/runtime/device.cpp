#include "runtime/device.h"

#include "common.h"

namespace samewise {
namespace {

const KernelSet& find_kernels(const std::string& name) {
  for (const KernelSet* set : supported_kernel_sets()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this processor does not run the instruction set " + name);
}

}  // namespace

Device::Device(const std::string& instruction_set, int threads)
    : kernels(find_kernels(instruction_set)), pool(threads) {}

}  // namespace samewise
