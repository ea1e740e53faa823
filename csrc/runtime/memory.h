// Memory straight from the system: Mapping for the cache and the workspaces, and Arena for the weights.
#pragma once

#include <mutex>

#include "common.h"

namespace samewise {

#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kGrowth = 1;  // Room to spare would hide an overrun.
#else
constexpr size_t kGrowth = 2;  // Doubling keeps remapping rare, and what is never touched costs nothing.
#endif

// Zeroed address space, aligned to at least 4 KiB, that takes up memory only as it is touched.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(size_t bytes);
  Mapping(Mapping&& other) noexcept { *this = static_cast<Mapping&&>(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  char* bytes() const { return data_; }
  float* floats() const { return reinterpret_cast<float*>(data_); }
  size_t size() const { return size_; }

  // Gives the whole pages within this range back to the system. Their contents are lost.
  void discard(char* start, size_t bytes) const;

  // Makes room for `count` floats. Growing loses the contents.
  float* reserve_floats(size_t count) { return reinterpret_cast<float*>(reserve_bytes(count * sizeof(float))); }
  char* reserve_bytes(size_t count) {
    if (count > size_) *this = Mapping(kGrowth * count);
    return data_;
  }

 private:
  void* reserved_ = nullptr;
  char* data_ = nullptr;
  size_t size_ = 0;
};

// The memory of the weights. Blocks lie side by side, so that they share huge pages. A page goes back to the system
// with the last block on it.
class Arena {
 public:
  // Zeroed and aligned to a cache line. It may outlive the arena.
  std::shared_ptr<char> allocate(size_t bytes);

 private:
  class Region;

  std::mutex mutex_;
  std::shared_ptr<Region> region_;
};

}  // namespace samewise
