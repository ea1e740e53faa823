// What all but the kernels include: argument checks, integer helpers, and the usual standard headers, which the build
// precompiles.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace samewise {

// Reaches Python as a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
constexpr T ceil_div(T count, int size) {
  return (count + size - 1) / size;
}

template <class T>
constexpr T round_up(T count, int size) {
  return ceil_div(count, size) * size;
}

// No width, length or count of rows may pass this, which keeps sums of a few of them within an int.
constexpr int kMaxExtent = 1 << 24;

inline bool is_extent(long long count) { return count > 0 && count <= kMaxExtent; }

}  // namespace samewise
