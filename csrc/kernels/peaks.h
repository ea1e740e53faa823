// Microbenchmarks for the profiler's roofline: reading memory with no arithmetic, and multiply-adds with no memory.
#pragma once

#include "kernels/matmul_int8.h"

namespace samewise::SAMEWISE_SET {

// In several streams, since one does not keep the memory busy. `count` is a multiple of 64.
inline float read_memory(const float* from, size_t count) {
  constexpr int kStreams = 4;
  Vec seen = splat(0);
  for (size_t i = 0; i < count / kStreams; i += kLanes) {
    for (int stream = 0; stream < kStreams; ++stream) seen = bit_or(seen, load(from + stream * (count / kStreams) + i));
  }
  return sum_lanes(seen);
}

// Returns how many multiply-adds it made.
// `sink` holds a Vec, which seeds the chains and takes their results, so that none is optimised away.
SAMEWISE_FLAT inline double multiply_add_in_registers(bool integer, int steps, float* sink) {
  constexpr int kWidth = kInt8Accumulators / kInt8TileRows;
  const Vec seed = load(sink);
  Vec result = seed;
  if (integer) {
    Tile<IntVec, kInt8TileRows, kWidth> tile;
    const QuantizedBlock block{};
    // Volatile, so that each step loads its operands as a matmul does.
    const Quant* volatile quants = block.quants;
    const char* volatile weights = reinterpret_cast<const char*>(sink);
    tile.for_each([&](IntVec& sum, int r, int c) { sum = splat_int(r + c); });
    for (int step = 0; step < steps; ++step) {
      const Quant* const x = quants;
      WeightQuads w[kWidth];
      for (WeightQuads& each : w) each = load_quads(weights);
      tile.for_each([&](IntVec& sum, int r, int c) { sum = dot4(sum, w[c], x + 4 * r); });
    }
    tile.for_each([&](IntVec& sum, int, int) { result = result + to_floats(sum); });
  } else {
    Tile<Vec, kTileRows, 1> tile;
    tile.for_each([&](Vec& sum, int r, int) { sum = splat(static_cast<float>(r)); });
    for (int step = 0; step < steps; ++step) tile.for_each([&](Vec& sum, int, int) { sum = fma(seed, seed, sum); });
    tile.for_each([&](Vec& sum, int, int) { result = result + sum; });
  }
  store(sink, result * splat(0));
  return 1.0 * steps * kLanes * (integer ? 4 * kInt8Accumulators : kTileRows);
}

}  // namespace samewise::SAMEWISE_SET
