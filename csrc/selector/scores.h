#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "common.h"
#include "kernels/kernels.h"

namespace samewise {

struct Normalizer {
  float maximum, log_sum;

  float logprob(float score) const { return score - maximum - log_sum; }
};

// A score for each token of the vocabulary, in borrowed memory that holds whole Vecs. Minus infinity bans a token.
class Scores {
 public:
  Scores(const KernelSet& kernels, float* memory, int size) : kernels_(kernels), data_(memory), size_(size) {}

  void assign(const float* values) {
    std::copy_n(values, size_, data_);
    std::fill(data_ + size_, data_ + round_up(size_, kLanes), -INFINITY);
  }

  float& operator[](int token) const {
    require(token >= 0 && token < size_, "a rule names a token outside the vocabulary");
    return data_[token];
  }

  void ban(int token) { (*this)[token] = -INFINITY; }

  bool all_finite() const { return kernels_.all_finite(data_, size_); }

  Normalizer normalizer() const {
    const float maximum = kernels_.maximum(data_, size_);
    return {maximum, kernels_.log_sum_exp(data_, size_, maximum)};
  }

  // The order of tokens everywhere: by score, and ties to the lowest id.
  bool precedes(int a, int b) const { return data_[a] > data_[b] || (data_[a] == data_[b] && a < b); }

  // The best tokens that are not banned, up to `count`, best first.
  std::vector<int> best(size_t count) const {
    const auto order = [this](int a, int b) { return precedes(a, b); };
    std::vector<int> heap;
    float to_beat = -INFINITY;
    for (int token = 0; count > 0 && (token = next_above(token, to_beat)) < size_; ++token) {
      if (heap.size() == count) std::pop_heap(heap.begin(), heap.end(), order), heap.pop_back();
      heap.push_back(token), std::push_heap(heap.begin(), heap.end(), order);
      if (heap.size() == count) to_beat = data_[heap.front()];
    }
    std::sort_heap(heap.begin(), heap.end(), order);
    return heap;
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
