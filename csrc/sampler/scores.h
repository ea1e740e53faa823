// A row of scores, and the passes over it that the sampler is made of.
#pragma once

#include "common.h"
#include "kernels/kernels.h"

namespace samewise {

// What turns scores into logprobs.
struct Normalizer {
  float maximum, log_sum;

  float logprob(float score) const { return score - maximum - log_sum; }
};

// A score for each token of the vocabulary, in borrowed memory that holds whole Vecs. Minus infinity bans a token.
class Scores {
 public:
  Scores(const KernelSet& kernels, float* memory, int size) : kernels_(kernels), data_(memory), size_(size) {}

  int size() const { return size_; }
  const float* data() const { return data_; }
  float* panel(int index) { return data_ + index * kLanes; }
  const KernelSet& kernels() const { return kernels_; }

  // Returns the maximum, or NaN if a value is not finite.
  float assign(const float* values) { return kernels_.copy_finite(values, size_, data_); }

  void assign_bounds(const float* estimates, const ErrorBound& bound) {
    kernels_.upper_bounds(bound, estimates, size_, data_);
    std::fill(data_ + size_, data_ + round_up(size_, kLanes), -INFINITY);
  }

  float& operator[](int token) const {
    require(token >= 0 && token < size_, "a rule names a token outside the vocabulary");
    return data_[token];
  }

  void ban(int token) { (*this)[token] = -INFINITY; }

  // As far as they lie within the vocabulary.
  void ban_range(int first, int end) {
    for (int token = std::max(first, 0); token < std::min(end, size_); ++token) data_[token] = -INFINITY;
  }

  void ban_all_but(const std::vector<int>& tokens) {
    std::vector<float> kept;
    for (int token : tokens) kept.push_back((*this)[token]);
    std::fill_n(data_, size_, -INFINITY);
    for (size_t i = 0; i < tokens.size(); ++i) data_[tokens[i]] = kept[i];
  }

  // Sets each score to f(score, token).
  template <class F>
  void transform(F f) {
    float* const data = data_;
    for (int token = 0, size = size_; token < size; ++token) data[token] = f(data[token], token);
  }

  void divide(float divisor) {
    if (divisor != 1) transform([=](float score, int) { return score / divisor; });
  }

  void normalize(Normalizer normalizer) { kernels_.log_softmax(data_, size_, normalizer.maximum, normalizer.log_sum); }

  // These scores become the probabilities of `from`.
  void assign_softmax(const Scores& from, Normalizer normalizer) {
    kernels_.softmax(from.data_, size_, normalizer.maximum, normalizer.log_sum, data_);
  }

  void assign_with_noise(const Scores& from, uint64_t key) {
    kernels_.add_gumbel_noise(from.data_, 0, size_, key, data_);
  }

  // The kernels' own, since libm's varies between machines.
  float exp(float x) const {
    float lanes[kLanes] = {x};
    kernels_.softmax(lanes, 1, 0, 0, lanes);
    return lanes[0];
  }

  float maximum() const { return kernels_.maximum(data_, size_); }

  Normalizer normalizer() const { return normalizer(maximum()); }
  Normalizer normalizer(float highest) const { return {highest, kernels_.log_sum_exp(data_, size_, highest)}; }

  // The order of tokens everywhere: by score, and ties to the lowest id.
  bool precedes(int a, int b) const { return data_[a] > data_[b] || (data_[a] == data_[b] && a < b); }

  // The best tokens that are not banned, up to `count`, best first.
  std::vector<int> top_k(size_t count) const {
    const auto order = [this](int a, int b) { return precedes(a, b); };
    std::vector<int> heap;
    float to_beat = -INFINITY;
    for (int token = 0; count > 0 && (token = next_above(token, to_beat)) < size_; ++token) {
      if (heap.size() == count) {
        std::pop_heap(heap.begin(), heap.end(), order);
        heap.pop_back();
      }
      heap.push_back(token);
      std::push_heap(heap.begin(), heap.end(), order);
      if (heap.size() == count) to_beat = data_[heap.front()];
    }
    std::sort_heap(heap.begin(), heap.end(), order);
    return heap;
  }

  std::vector<int> above(float threshold) const {
    std::vector<int> tokens;
    for (int token = 0; (token = next_above(token, threshold)) < size_; ++token) tokens.push_back(token);
    return tokens;
  }

  // The first token whose score is at least `threshold`, or the size.
  int first_reaching(float threshold) const { return next_above(0, std::nextafter(threshold, -INFINITY)); }

  // The first panels, of sixteen tokens each, in which a score is at least `threshold`.
  std::vector<int> panels_reaching(float threshold, size_t limit) const {
    const float just_below = std::nextafter(threshold, -INFINITY);
    std::vector<int> panels;
    for (int token = 0; panels.size() < limit && (token = next_above(token, just_below)) < size_;) {
      panels.push_back(token / kLanes);
      token = (token / kLanes + 1) * kLanes;
    }
    return panels;
  }

  // The token's place in that order, from 1.
  int rank(int token) const {
    const float score = (*this)[token], just_below = std::nextafter(score, -INFINITY);
    int rank = 1;
    for (int other = 0; (other = next_above(other, just_below)) < size_; ++other) rank += precedes(other, token);
    return rank;
  }

 private:
  int next_above(int from, float threshold) const { return kernels_.find_above(data_, from, size_, threshold); }

  const KernelSet& kernels_;
  float* data_;
  int size_;
};

}  // namespace samewise
