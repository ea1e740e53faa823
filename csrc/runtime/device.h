#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "kernels/kernels.h"
#include "runtime/arena.h"
#include "runtime/cpu_features.h"
#include "runtime/mapping.h"
#include "runtime/profiler.h"
#include "runtime/thread_pool.h"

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

  // For work that is light on each row: a few rows stay on this thread.
  template <class F>
  void for_each_row(int rows, F f) {
    constexpr int kBlock = 8;
    pool.run((rows + kBlock - 1) / kBlock, [&](int block, int) {
      for (int row = block * kBlock; row < rows && row < (block + 1) * kBlock; ++row) f(row);
    });
  }

  const KernelSet& kernels;
  ThreadPool pool;
  Profiler profiler{pool};
  Arena weights;
  Mapping scratch;  // For the length of one operation.

 private:
  std::mutex mutex_;
};

}  // namespace samewise
