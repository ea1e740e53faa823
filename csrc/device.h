#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "kernels/kernels.h"
#include "mapping.h"
#include "processor.h"
#include "thread_pool.h"

namespace samewise {

// A kernel set, the threads that run it, and the memory of the weights.
class Device {
 public:
  // Held around all work on a device.
  class Turn {
   public:
    explicit Turn(Device& device) : lock_(device.mutex_) {}

   private:
    std::lock_guard<std::mutex> lock_;
    StandardArithmetic arithmetic_;
  };

  Device(const std::string& instruction_set, int threads);

  // Zeroed and aligned to a cache line. Consecutive calls lie side by side, on shared huge pages.
  std::shared_ptr<char> allocate(size_t bytes);

  const KernelSet& kernels;
  ThreadPool pool;

 private:
  std::mutex mutex_;
  std::shared_ptr<Mapping> arena_;
  size_t arena_used_ = 0;
};

}  // namespace samewise
