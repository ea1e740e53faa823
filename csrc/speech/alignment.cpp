// Each head's weights are standardized over the tokens and smoothed over time. Dynamic time warping then finds the
// path through their mean that gathers the most.
#include "speech/alignment.h"

#include "runtime/cpu_features.h"

namespace samewise {
namespace {

using Floats = std::vector<float>;

// One head's, as [tokens][positions]. A position that all tokens weigh alike says nothing, and gets 0.
Floats standardized(const float* weights, size_t stride, int tokens, int positions) {
  Floats scores(size_t{1} * tokens * positions);
  for (int p = 0; p < positions; ++p) {
    double mean = 0, variance = 0;
    for (int t = 0; t < tokens; ++t) mean += weights[t * stride + p];
    mean /= tokens;
    for (int t = 0; t < tokens; ++t) variance += (weights[t * stride + p] - mean) * (weights[t * stride + p] - mean);
    const double deviation = std::sqrt(variance / tokens);
    for (int t = 0; t < tokens && deviation > 0 && std::isfinite(deviation); ++t)
      scores[size_t{1} * t * positions + p] = static_cast<float>((weights[t * stride + p] - mean) / deviation);
  }
  return scores;
}

// The row is mirrored at its ends. One that is too short for that stays as it is.
void add_medians(const float* row, int positions, int width, float* sums) {
  const int reach = positions > width / 2 ? width / 2 : 0, last = positions - 1;
  Floats near(2 * reach + 1);
  for (int p = 0; p < positions; ++p) {
    for (int i = -reach; i <= reach; ++i) near[i + reach] = row[last - std::abs(last - std::abs(p + i))];
    std::sort(near.begin(), near.end());
    sums[p] += near[reach];
  }
}

enum class Move : char { both, token, position };

// How the cheapest path from the first cell reaches each one. Ties go as they do in transformers.
std::vector<Move> warp(const Floats& costs, int tokens, int positions) {
  std::vector<Move> moves(costs.size());
  Floats above(positions + 1, INFINITY), row(positions + 1, INFINITY);
  above[0] = 0;
  for (size_t t = 0, cell = 0; t < static_cast<size_t>(tokens); ++t, above.swap(row)) {
    row[0] = INFINITY;
    for (int p = 0; p < positions; ++p, ++cell) {
      const float ways[] = {above[p], above[p + 1], row[p]};
      moves[cell] = ways[0] < ways[1] && ways[0] < ways[2]   ? Move::both
                    : ways[1] < ways[0] && ways[1] < ways[2] ? Move::token
                                                             : Move::position;
      row[p + 1] = costs[cell] + ways[static_cast<int>(moves[cell])];
    }
  }
  return moves;
}

}  // namespace

std::vector<int> align_tokens(const float* attention, int tokens, int heads, int positions, int filter_width) {
  require(is_extent(filter_width) && filter_width % 2 == 1, "the median's width must be odd");
  const StandardFloatMode float_mode;
  Floats costs(size_t{1} * tokens * positions);
  for (size_t head = 0; head < static_cast<size_t>(heads); ++head) {
    const Floats scores = standardized(attention + head * positions, size_t{1} * heads * positions, tokens, positions);
    for (size_t start = 0; start < costs.size(); start += positions)
      add_medians(&scores[start], positions, filter_width, &costs[start]);
  }
  for (float& cost : costs) cost /= -static_cast<float>(heads);

  const std::vector<Move> moves = warp(costs, tokens, positions);
  std::vector<int> starts(tokens);
  for (int t = tokens - 1, p = positions - 1; t >= 0 && p >= 0;) {
    starts[t] = p;
    const Move move = moves[size_t{1} * t * positions + p];
    t -= move != Move::position;
    p -= move != Move::token;
  }
  return starts;
}

}  // namespace samewise
