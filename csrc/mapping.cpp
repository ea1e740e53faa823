#include "mapping.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#include <cstdint>
#include <new>
#include <utility>

#include "common.h"

namespace samewise {
namespace {

constexpr int kHugePage = 2 << 20;

#if defined(_WIN32)

void* reserve(size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void release(void* address, size_t) { VirtualFree(address, 0, MEM_RELEASE); }
void forget(void* address, size_t bytes) { VirtualAlloc(address, bytes, MEM_RESET, PAGE_READWRITE); }

#else

void* reserve(size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return address == MAP_FAILED ? nullptr : address;
}
void release(void* address, size_t bytes) { munmap(address, bytes); }
void forget(void* address, size_t bytes) { madvise(address, bytes, MADV_DONTNEED); }

#endif

}  // namespace

Mapping::Mapping(size_t bytes) : size_(bytes) {
  if (bytes > SIZE_MAX / 2 || !(reserved_ = reserve(bytes + kHugePage))) throw std::bad_alloc();
  data_ = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(reserved_), kHugePage));
#if defined(MADV_HUGEPAGE)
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
  constexpr int kLargestSmallPage = 64 << 10;
  const size_t offset = start - data_, first = round_up(offset, kLargestSmallPage);
  const size_t end = (offset + bytes) / kLargestSmallPage * kLargestSmallPage;
  if (first < end) forget(data_ + first, end - first);
}

Mapping::~Mapping() {
  if (reserved_) release(reserved_, size_ + kHugePage);
}

}  // namespace samewise
