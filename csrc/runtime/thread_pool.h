// A parallel-for with work stealing. Each operation of a step is one job, and ends in a barrier.
#pragma once

#include "common.h"

namespace samewise {

// Runs numbered tasks on the calling thread and on workers that spin briefly between jobs, then sleep.
//
// Each thread starts on a contiguous range, so that it streams through memory, and then steals from the far end of the
// others'. A job waits for its tasks, never for a thread: a worker that the system has paused delays nobody.
// One thread calls at a time.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls task(index, thread) for each index below `count`. Passes on the first exception of a task.
  template <class Task>
  void run(int count, const Task& task) {
    run_erased(count, &task, invoke<Task>);
  }

  // Whether a thread that has done this task would normally not go on to the next.
  bool ends_a_range(int index, int count) const {
    // Thread t starts at count * t / threads_. This is the first that does not start before the next task.
    const long long next = index + 1, thread = (next * threads_ + count - 1) / count;
    return count * thread / threads_ == next;
  }

  // While it is set, this grows by the time that all threads spend in tasks.
  double* busy_seconds = nullptr;

 private:
  using Call = void (*)(const void*, int, int);
  class Workers;

  template <class Task>
  static void invoke(const void* task, int index, int thread) {
    (*static_cast<const Task*>(task))(index, thread);
  }

  void run_erased(int count, const void* task, Call call);
  void run_untimed(int count, const void* task, Call call);
  void abandon_workers_after_fork();

  int threads_;
  std::unique_ptr<Workers> workers_;
};

}  // namespace samewise
