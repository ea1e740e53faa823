// Timing by section, and the microbenchmarks that say what the machine could do.
#include "runtime/profiler.h"

#include "runtime/device.h"

namespace samewise {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// The best of a few tries, since a disturbance can only slow one down. Each task returns how much it has done.
template <class Task>
double best_rate(ThreadPool& pool, Task task) {
  double best = 0;
  for (int attempt = 0; attempt < 8; ++attempt) {
    std::vector<double> done(pool.threads());
    const auto start = Clock::now();
    pool.run(pool.threads(), [&](int index, int) { done[index] = task(index); });
    best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) / seconds_since(start));
  }
  return best;
}

}  // namespace

Profiler::Section::Section(Profiler& profiler, const std::string& name) : profiler_(profiler) {
  if (!profiler.on_) return;
  start_ = Clock::now();
  profiler.open_ = &profiler.costs_[name];
  profiler.pool_.busy_seconds = &profiler.open_->busy_seconds;
}

Profiler::Section::~Section() {
  if (!profiler_.open_) return;
  profiler_.open_->seconds += seconds_since(start_);
  ++profiler_.open_->calls;
  profiler_.open_ = nullptr;
  profiler_.pool_.busy_seconds = nullptr;
}

void Profiler::count(double bytes, double multiply_adds, bool integer) {
  if (!open_) return;
  open_->bytes += bytes;
  (integer ? open_->integer_multiply_adds : open_->multiply_adds) += multiply_adds;
}

void Profiler::start() {
  on_ = true;
  costs_.clear();
}

std::map<std::string, Cost> Profiler::stop() {
  on_ = false;
  return std::exchange(costs_, {});
}

Peaks measure_peaks(Device& device) {
  // In floats. Half a gigabyte in all, so that the reads come from memory and not from a cache.
  const size_t per_thread = (size_t{128} << 20) / device.pool.threads() / 64 * 64;
  const Mapping memory(per_thread * device.pool.threads() * sizeof(float));
  std::memset(memory.bytes(), 1, memory.size());
  const auto multiply_add_rate = [&](bool integer) {
    return best_rate(device.pool, [&](int) {
      float sink[kLanes] = {};
      return device.kernels.multiply_add_in_registers(integer, 1 << 21, sink);
    });
  };
  const double bandwidth = best_rate(device.pool, [&](int index) {
    device.kernels.read_memory(memory.floats() + index * per_thread, per_thread);
    return static_cast<double>(per_thread * sizeof(float));
  });
  return {bandwidth, multiply_add_rate(false), multiply_add_rate(true)};
}

}  // namespace samewise
