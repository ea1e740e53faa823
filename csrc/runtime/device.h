// A Device is what all computing runs on: a kernel set, the threads that run it, and the memory of the weights.
#pragma once

#include "runtime/cpu_features.h"
#include "runtime/memory.h"
#include "runtime/profiler.h"
#include "runtime/thread_pool.h"

namespace samewise {

class Device {
 public:
  // Held around all work on a device. It also puts the calling thread in the standard floating-point mode.
  class Lock {
   public:
    explicit Lock(Device& device) : lock_(device.mutex_) {}

   private:
    std::lock_guard<std::mutex> lock_;
    StandardFloatMode float_mode_;
  };

  Device(const std::string& instruction_set, int threads) : kernels(find_kernel_set(instruction_set)), pool(threads) {}

  // For work that is light on each row. A task is several rows, so that a small step stays on this thread and does
  // not pay for a barrier.
  template <class F>
  void for_each_row(int rows, const F& f) {
    constexpr int kTaskRows = 8;
    pool.run(ceil_div(rows, kTaskRows), [&](int task, int) {
      for (int row = task * kTaskRows; row < rows && row < (task + 1) * kTaskRows; ++row) f(row);
    });
  }

  // Calls f(index, scratch) for each index below `count`. Each thread has `floats` of scratch to itself.
  template <class F>
  void run_with_scratch(int count, size_t floats, const F& f) {
    float* const memory = scratch.reserve_floats(floats * pool.threads());
    pool.run(count, [&](int index, int thread) { f(index, memory + thread * floats); });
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
