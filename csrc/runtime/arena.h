// The memory of the weights.
#pragma once

#include <memory>
#include <mutex>

namespace samewise {

// Blocks lie side by side, so that they share huge pages. A page goes back to the system with the last block on it.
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
