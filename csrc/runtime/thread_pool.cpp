// A job takes no lock while the workers spin: tasks are claimed by compare-and-swap, and one counter ends the job.
#include "runtime/thread_pool.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "runtime/cpu_features.h"

namespace samewise {
namespace {

// Long enough to outlast the scheduler's work between two steps.
constexpr std::chrono::microseconds kSpinTime{1000};

std::atomic<int> forks{0};

void count_forks() {
#if !defined(_WIN32)
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
#endif
}

// Whether `done` came true in time. The first pauses make no system call, since the next job of a step is only
// microseconds away. After that it yields now and then, in case the thread that it waits for needs this core.
template <class Done>
bool spin_until(Done done) {
  for (int i = 0; i < 1024; ++i, cpu_relax()) {
    if (done()) return true;
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    std::this_thread::yield();
    for (int i = 0; i < 128; ++i, cpu_relax()) {
      if (done()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// A place to wait that costs the waker nothing while nobody sleeps. Conditions must read and write seq_cst.
class Waiter {
 public:
  template <class Done>
  void wait(Done done) {
    if (spin_until(done)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    signal_.wait(lock, done);
    --sleepers_;
  }

  void wake() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    signal_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable signal_;
};

// The tasks from `next` to `end`, in one word so that either side can be claimed: the owner takes from the low half,
// and a thief from the high half. 128 bytes keep ranges apart even where cache lines are fetched in pairs.
class alignas(128) TaskRange {
 public:
  void assign(uint64_t next, uint64_t end) { bounds_.store(end << 32 | next, std::memory_order_release); }

  bool has_work() const { return has_work(bounds_); }

  // Returns -1 when none is left.
  int claim(bool steals) {
    uint64_t bounds = bounds_.load(std::memory_order_relaxed);
    while (has_work(bounds)) {
      if (bounds_.compare_exchange_weak(bounds, steals ? bounds - (uint64_t{1} << 32) : bounds + 1)) {
        return static_cast<int>(steals ? (bounds >> 32) - 1 : bounds & 0xffffffff);
      }
    }
    return -1;
  }

 private:
  static bool has_work(uint64_t bounds) { return (bounds & 0xffffffff) < (bounds >> 32); }

  std::atomic<uint64_t> bounds_{0};
};

}  // namespace

class ThreadPool::Workers {
 public:
  explicit Workers(int threads) : ranges_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) threads_.emplace_back([this, thread] { worker_loop(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Workers() { stop(); }

  bool from_before_fork() const { return forks_at_start_ != forks; }

  void run(int count, const void* task, Call call) {
    task_ = task;
    call_ = call;
    unfinished_.store(count, std::memory_order_relaxed);
    const uint64_t threads = ranges_.size();
    for (uint64_t thread = 0; thread < threads; ++thread) {
      ranges_[thread].assign(count * thread / threads, count * (thread + 1) / threads);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
    work_arrives_.wake();
    work(0);
    work_ends_.wait([this] { return unfinished_ == 0; });
    if (failed_) {
      failed_ = false;
      std::rethrow_exception(failure_);
    }
  }

 private:
  void worker_loop(int thread) {
    StandardFloatMode float_mode;
    while (!stopping_) {
      work_arrives_.wait([&] { return ranges_[thread].has_work() || stopping_; });
      work(thread);
    }
  }

  // The job is read only after a claim: it cannot change while one of its tasks is unfinished.
  void work(int thread) {
    int finished = 0;
    for (size_t distance = 0; distance < ranges_.size(); ++distance) {
      TaskRange& range = ranges_[(thread + distance) % ranges_.size()];
      for (int index; (index = range.claim(distance > 0)) >= 0; ++finished) run_task(index, thread);
    }
    if (finished && unfinished_.fetch_sub(finished) == finished) work_ends_.wake();
  }

  void run_task(int index, int thread) {
    try {
      call_(task_, index, thread);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void stop() {
    stopping_ = true;
    work_arrives_.wake();
    for (auto& worker : threads_) worker.join();
  }

  const int forks_at_start_ = forks;
  std::vector<TaskRange> ranges_;
  std::vector<std::thread> threads_;
  std::atomic<bool> stopping_{false}, failed_{false};
  std::exception_ptr failure_;
  Waiter work_arrives_, work_ends_;
  alignas(128) const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> unfinished_{0};
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
  count_forks();
}

ThreadPool::~ThreadPool() { abandon_workers_after_fork(); }

// A child has none of the workers, so they can be neither used nor joined.
void ThreadPool::abandon_workers_after_fork() {
  if (workers_ && workers_->from_before_fork()) static_cast<void>(workers_.release());
}

void ThreadPool::run_erased(int count, const void* task, Call call) {
  if (!busy_seconds) return run_untimed(count, task, call);
  struct alignas(128) Busy {
    std::chrono::duration<double> time{};
  };
  std::vector<Busy> busy(threads_);
  const auto timed = [&](int index, int thread) {
    const auto start = std::chrono::steady_clock::now();
    call(task, index, thread);
    busy[thread].time += std::chrono::steady_clock::now() - start;
  };
  run_untimed(count, &timed, invoke<decltype(timed)>);
  for (const Busy& each : busy) *busy_seconds += each.time.count();
}

void ThreadPool::run_untimed(int count, const void* task, Call call) {
  if (count <= 1 || threads_ == 1) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  abandon_workers_after_fork();
  if (!workers_) workers_ = std::make_unique<Workers>(threads_);
  workers_->run(count, task, call);
}

}  // namespace samewise
