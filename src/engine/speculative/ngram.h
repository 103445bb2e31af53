// Prompt lookup: drafts from what followed the same last tokens earlier in the sequence.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/kv_cache/sequence.h"

namespace fulmen::engine {

/// A scan needs no index, whose memory would grow with every sequence that shares a prompt. This
/// many tokens take it some tens of microseconds.
inline constexpr int kFarthestMatch = 1 << 16;

struct NgramMatch {
  int length = 0;  ///< 0 if there is none.
  int next = 0;    ///< The position after it.
};

/// The longest earlier run of `least` to `most` tokens that equals the sequence's last known ones,
/// and among equals the latest.
NgramMatch find_ngram(const Sequence& sequence, int least, int most);

/// The tokens from `next` on. At the sequence's end they start again, as a text that loops would.
std::vector<std::int32_t> continuation(const Sequence& sequence, int next, int count);

}  // namespace fulmen::engine
