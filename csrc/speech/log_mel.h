// A log-mel spectrogram, in double precision from basic operations, since those of NumPy vary between machines.
#pragma once

#include "common.h"

namespace samewise {

class LogMel {
 public:
  // `filters` has a row for each mel bin, with a weight for each of the frame_length / 2 + 1 frequencies.
  LogMel(int frame_length, int hop, const std::vector<float>& filters);

  int num_bins() const { return static_cast<int>(filters_.size()); }
  size_t frames_in(size_t samples) const;

  // For each whole frame, log10 of the power in each bin, and at least -10. No frame's bits depend on another's.
  void run(const float* samples, size_t frames, float* out) const;

 private:
  // One number of each of several frames, which the compiler turns into vectors.
  static constexpr int kFrames = 4;
  struct Complexes {
    double real[kFrames], imaginary[kFrames];
  };
  // Its weights from the first to the last that is not zero.
  struct Triangle {
    int first;
    std::vector<double> weights;
  };

  void transform(const Complexes* x, int stride, Complexes* out, Complexes* scratch) const;
  void add_turned(const Complexes& x, size_t turns, Complexes& sum) const;
  void to_power(const Complexes* halves, double* power) const;

  int frame_length_, hop_;
  std::vector<double> window_;
  std::vector<std::pair<double, double>> circle_;  // The cosine and sine of each frame_length-th of a turn.
  std::vector<Triangle> filters_;
};

}  // namespace samewise
