// Where a step's time goes. It costs one test for each operation until it is switched on.
#pragma once

#include <chrono>
#include <map>

#include "runtime/thread_pool.h"

namespace samewise {

class Device;

struct Cost {
  long long calls = 0;
  double seconds = 0, busy_seconds = 0;  // The second is the threads' time in tasks, added up.
  double bytes = 0, multiply_adds = 0, integer_multiply_adds = 0;
};

// What the threads can do in a second, with nothing else to do.
struct Peaks {
  double bytes, multiply_adds, integer_multiply_adds;
};

class Profiler {
 public:
  // Books everything that happens while it lives under one name. Sections do not nest.
  class Section {
   public:
    Section(Profiler& profiler, const std::string& name);
    ~Section();

   private:
    Profiler& profiler_;
    std::chrono::steady_clock::time_point start_;
  };

  explicit Profiler(ThreadPool& pool) : pool_(pool) {}

  // Adds to the open section. The bytes are those that must come from memory: weights, keys and values.
  void count(double bytes, double multiply_adds, bool integer = false);

  void start();
  std::map<std::string, Cost> stop();

 private:
  ThreadPool& pool_;
  bool on_ = false;
  Cost* open_ = nullptr;
  std::map<std::string, Cost> costs_;
};

// Takes about a second, and half a gigabyte. The caller holds the device's lock.
Peaks measure_peaks(Device& device);

}  // namespace samewise
