#include "device.h"

#include <algorithm>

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

std::shared_ptr<char> Device::allocate(size_t bytes) {
  constexpr size_t kArenaBytes = 256 << 20;
  bytes = round_up(bytes, 64);
  const std::lock_guard lock(arena_mutex_);
  if (!arena_ || bytes > arena_->size() - arena_used_) {
    arena_ = std::make_shared<Mapping>(std::max(bytes, kArenaBytes));
    arena_used_ = 0;
  }
  arena_used_ += bytes;
  return {arena_->bytes() + arena_used_ - bytes,
          [arena = arena_, bytes](char* start) { arena->discard(start, bytes); }};
}

}  // namespace samewise
