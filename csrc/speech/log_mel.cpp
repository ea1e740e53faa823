// A frame's even and odd samples are the real and imaginary parts of a transform of half its length.
#include "speech/log_mel.h"

#include "graph/cos_sin.h"
#include "runtime/cpu_features.h"

namespace samewise {
namespace {

constexpr double kTurn = 6.283185307179586, kLeastPower = 1e-10;
constexpr int kLongestFrame = 4096;

// With x = m * 2^n and s = (m - 1) / (m + 1), ln m = 2 (s + s^3 / 3 + ...), and s is below 0.18.
double log10_of(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.7071067811865476) mantissa *= 2, --exponent;
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int n = 13; n > 0; n -= 2) series = series * (s * s) + 2.0 / n;
  return exponent * 0.3010299956639812 + series * s * 0.4342944819032518;
}

}  // namespace

LogMel::LogMel(int frame_length, int hop, const std::vector<float>& filters) : frame_length_(frame_length), hop_(hop) {
  require(frame_length > 0 && frame_length <= kLongestFrame && frame_length % 2 == 0 && is_extent(hop),
          "a frame must have an even length of at most 4096");
  const int frequencies = frame_length / 2 + 1;
  require(is_extent(filters.size()) && filters.size() % frequencies == 0, "the filters do not fit the frames");
  for (int i = 0; i < frame_length; ++i) {
    circle_.push_back(cos_sin(kTurn * i / frame_length));
    window_.push_back(0.5 - 0.5 * circle_.back().first);  // Hann's.
  }
  for (const float* row = filters.data(); row < filters.data() + filters.size(); row += frequencies) {
    int first = 0, end = frequencies;
    while (first < end && row[first] == 0) ++first;
    while (end > first && row[end - 1] == 0) --end;
    filters_.push_back({first, {row + first, row + end}});
  }
}

size_t LogMel::frames_in(size_t samples) const {
  return samples < static_cast<size_t>(frame_length_) ? 0 : (samples - frame_length_) / hop_ + 1;
}

// sum += x * exp(-2 pi i turns / frame_length)
inline void LogMel::add_turned(const Complexes& x, size_t turns, Complexes& sum) const {
  const auto [cos, sin] = circle_[turns];
  for (int f = 0; f < kFrames; ++f) {
    sum.real[f] += x.real[f] * cos + x.imaginary[f] * sin;
    sum.imaginary[f] += x.imaginary[f] * cos - x.real[f] * sin;
  }
}

// Cooley and Tukey's, of every stride-th number: it is split by the smallest factor of their count.
void LogMel::transform(const Complexes* x, int stride, Complexes* out, Complexes* scratch) const {
  const int count = frame_length_ / 2 / stride;
  int parts = 2;
  while (parts < count && count % parts) ++parts;
  parts = std::min(parts, count);
  const int each = count / parts;
  for (int part = 0; part < parts; ++part) {
    if (each == 1)
      out[part] = x[part * stride];
    else
      transform(x + part * stride, stride * parts, out + part * each, scratch);
  }
  for (int k = 0; k < each; ++k) {
    for (int part = 0; part < parts; ++part) scratch[part] = out[part * each + k];
    for (int frequency = k; frequency < count; frequency += each) {
      Complexes sum = scratch[0];
      for (int part = 1, turns = 0; part < parts; ++part) {
        if ((turns += 2 * stride * frequency) >= frame_length_) turns -= frame_length_;
        add_turned(scratch[part], turns, sum);
      }
      out[frequency] = sum;
    }
  }
}

// Takes the transforms of the even and of the odd samples apart, and joins them into the whole frame's.
void LogMel::to_power(const Complexes* halves, double* power) const {
  const int half = frame_length_ / 2;
  for (int k = 0; k <= half; ++k) {
    const Complexes &own = halves[k % half], &mirror = halves[(half - k) % half];
    Complexes sum, odd;
    for (int f = 0; f < kFrames; ++f) {
      sum.real[f] = (own.real[f] + mirror.real[f]) / 2;
      sum.imaginary[f] = (own.imaginary[f] - mirror.imaginary[f]) / 2;
      odd.real[f] = (own.imaginary[f] + mirror.imaginary[f]) / 2;
      odd.imaginary[f] = (mirror.real[f] - own.real[f]) / 2;
    }
    add_turned(odd, k, sum);
    for (int f = 0; f < kFrames; ++f)
      power[k * kFrames + f] = sum.real[f] * sum.real[f] + sum.imaginary[f] * sum.imaginary[f];
  }
}

void LogMel::run(const float* samples, size_t frames, float* out) const {
  const StandardFloatMode float_mode;
  const int half = frame_length_ / 2, bins = num_bins();
  std::vector<Complexes> windowed(half), halves(half), scratch(half);
  std::vector<double> power((half + 1) * kFrames);
  for (size_t first = 0; first < frames; first += kFrames) {
    const int count = static_cast<int>(std::min<size_t>(kFrames, frames - first));
    const float* const start = samples + first * hop_;
    // Most of a short recording's window is padding.
    if (std::all_of(start, start + size_t{1} * (count - 1) * hop_ + frame_length_, [](float x) { return x == 0; })) {
      std::fill_n(out + first * bins, count * bins, static_cast<float>(log10_of(kLeastPower)));
      continue;
    }
    for (int f = 0; f < count; ++f) {
      const float* const frame = start + size_t{1} * f * hop_;
      for (int i = 0; i < half; ++i) {
        windowed[i].real[f] = frame[2 * i] * window_[2 * i];
        windowed[i].imaginary[f] = frame[2 * i + 1] * window_[2 * i + 1];
      }
    }
    transform(windowed.data(), 1, halves.data(), scratch.data());
    to_power(halves.data(), power.data());
    for (int bin = 0; bin < bins; ++bin) {
      const Triangle& filter = filters_[bin];
      double sums[kFrames] = {};
      for (size_t i = 0; i < filter.weights.size(); ++i) {
        for (int f = 0; f < kFrames; ++f) sums[f] += filter.weights[i] * power[(filter.first + i) * kFrames + f];
      }
      for (int f = 0; f < count; ++f)
        out[(first + f) * bins + bin] = static_cast<float>(log10_of(std::max(sums[f], kLeastPower)));
    }
  }
}

}  // namespace samewise
