// The few sizes to which decode steps are padded, so that a graph of each can be made beforehand.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/portable.h"

namespace fulmen::engine {

/// A page table has room for at least this many tokens.
inline constexpr int kLeastTableTokens = 256;

/// Padding costs a GEMM nothing within its 8 rows. But it may wake more experts, which tells in a
/// small batch.
constexpr int padded_sequences(int sequences, int most) {
  const auto octave = static_cast<int>(std::bit_floor(static_cast<unsigned>(sequences - 1)));
  const int step = std::max({std::min(octave / 4, 8), octave / 16, 1});
  return std::min(kernels::round_up(sequences, step), most);
}

/// The tokens that each row of a padded step's page table has room for, before that is capped at
/// the context. Attention cuts a few sequences by this number, but many by their own lengths.
constexpr int padded_table_tokens(int longest, int sequences) {
  constexpr int kFew = 8;
  auto tokens = static_cast<std::int64_t>(
      std::bit_ceil(static_cast<unsigned>(std::max(kLeastTableTokens, 32 * sequences))));
  while (tokens < longest) tokens *= sequences <= kFew ? 2 : 4;
  return static_cast<int>(std::min<std::int64_t>(tokens, 1 << 30));
}

}  // namespace fulmen::engine
