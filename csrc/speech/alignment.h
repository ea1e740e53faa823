// When each token is spoken, from the cross-attention of Whisper's alignment heads.
#pragma once

#include "common.h"

namespace samewise {

// `attention` is [tokens][heads][positions]. Returns the position at which each token begins, which never falls.
std::vector<int> align_tokens(const float* attention, int tokens, int heads, int positions, int filter_width);

}  // namespace samewise
