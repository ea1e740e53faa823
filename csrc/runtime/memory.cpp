// The system calls behind Mapping, and the arena's regions.
#include "runtime/memory.h"

#if defined(_WIN32)
#define NOMINMAX
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include <iterator>
#include <map>
#include <new>

namespace samewise {
namespace {

constexpr int kHugePage = 2 << 20;

#if defined(_WIN32)

void* reserve(size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void release(void* address, size_t) { VirtualFree(address, 0, MEM_RELEASE); }
void discard_pages(void* address, size_t bytes) { VirtualAlloc(address, bytes, MEM_RESET, PAGE_READWRITE); }

#else

void* reserve(size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return address == MAP_FAILED ? nullptr : address;
}
void release(void* address, size_t bytes) { munmap(address, bytes); }
void discard_pages(void* address, size_t bytes) { madvise(address, bytes, MADV_DONTNEED); }

#endif

// The sanitizer takes all of a mapping for valid, unless it is told about the margins.
void mark_margins([[maybe_unused]] void* reserved, [[maybe_unused]] char* data, [[maybe_unused]] size_t bytes,
                  [[maybe_unused]] bool as_invalid) {
#if defined(__SANITIZE_ADDRESS__)
  const auto mark = as_invalid ? __asan_poison_memory_region : __asan_unpoison_memory_region;
  const size_t before = data - static_cast<char*>(reserved);
  mark(reserved, before);
  mark(data + bytes, kHugePage - before);
#endif
}

}  // namespace

Mapping::Mapping(size_t bytes) : size_(bytes) {
  if (bytes > SIZE_MAX / 2 || !(reserved_ = reserve(bytes + kHugePage))) throw std::bad_alloc();
  data_ = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(reserved_), kHugePage));
  mark_margins(reserved_, data_, size_, true);
#if defined(MADV_HUGEPAGE)
  // A small mapping does without, since its first touch would take up a whole huge page.
  if (bytes >= 2 * kHugePage) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(reserved_, other.reserved_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

void Mapping::discard(char* start, size_t bytes) const {
  constexpr int kLargestSmallPage = 64 << 10;  // A multiple of the usual page sizes: 4, 16 and 64 KiB.
  const size_t offset = start - data_, first = round_up(offset, kLargestSmallPage);
  const size_t end = (offset + bytes) / kLargestSmallPage * kLargestSmallPage;
  if (first < end) discard_pages(data_ + first, end - first);
}

Mapping::~Mapping() {
  if (!reserved_) return;
  mark_margins(reserved_, data_, size_, false);
  release(reserved_, size_ + kHugePage);
}

// No address is handed out twice, which is why blocks are zeroed.
class Arena::Region {
 public:
  explicit Region(size_t bytes) : mapping_(bytes), unused_(mapping_.bytes()) {}

  // Null if there is no room.
  char* allocate(size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > mapping_.size() - (unused_ - mapping_.bytes())) return nullptr;
    ends_[unused_] = unused_ + bytes;
    unused_ += bytes;
    return unused_ - bytes;
  }

  void free_block(char* start) {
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
  // Only address space until it is touched, so it can be large enough that few regions end in a gap.
  constexpr size_t kRegionBytes = 256 << 20;
  bytes = round_up(std::max<size_t>(bytes, 1), 64);
  const std::lock_guard lock(mutex_);
  char* start = region_ ? region_->allocate(bytes) : nullptr;
  if (!start) {
    region_ = std::make_shared<Region>(std::max(bytes, kRegionBytes));
    start = region_->allocate(bytes);
  }
  return {start, [region = region_](char* block) { region->free_block(block); }};
}

}  // namespace samewise
