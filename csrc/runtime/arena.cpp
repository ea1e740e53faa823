#include "runtime/arena.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "common.h"
#include "runtime/mapping.h"

namespace samewise {

// No address is handed out twice, which is why blocks are zeroed.
class Arena::Region {
 public:
  explicit Region(size_t bytes) : mapping_(bytes), unused_(mapping_.bytes()) {}

  // Null if there is no room.
  char* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > mapping_.size() - (unused_ - mapping_.bytes())) return nullptr;
    ends_[unused_] = unused_ + bytes;
    unused_ += bytes;
    return unused_ - bytes;
  }

  void give_back(char* start) {
    const std::lock_guard lock(mutex_);
    const auto next = ends_.erase(ends_.find(start));
    char* const from = next == ends_.begin() ? mapping_.bytes() : std::prev(next)->second;
    mapping_.discard(from, (next == ends_.end() ? unused_ : next->first) - from);
  }

 private:
  std::mutex mutex_;
  Mapping mapping_;
  char* unused_;
  std::map<char*, char*> ends_;  // Of the blocks in use, by their starts.
};

std::shared_ptr<char> Arena::allocate(size_t bytes) {
  constexpr size_t kRegionBytes = 256 << 20;
  bytes = round_up(std::max<size_t>(bytes, 1), 64);
  const std::lock_guard lock(mutex_);
  char* start = region_ ? region_->take(bytes) : nullptr;
  if (!start) {
    region_ = std::make_shared<Region>(std::max(bytes, kRegionBytes));
    start = region_->take(bytes);
  }
  return {start, [region = region_](char* block) { region->give_back(block); }};
}

}  // namespace samewise
