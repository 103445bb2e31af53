// The contract of the kernels that let one round of drafts follow another with no word from the
// host. The host lays a round out as if the one before it had accepted nothing, and these correct
// it.
//
// Rows have only 32-bit members, so that they travel in int32 tensors. Nothing on the device is
// checked: the engine writes it all.
#pragma once

#include <cstdint>

#include "kernels/params/replay.h"
#include "kernels/portable.h"

namespace fulmen::kernels {

/// What the last round has left on the device.
struct LastRound {
  const std::int32_t* accepted = nullptr;  ///< For each of its sequences.
  std::int32_t* history = nullptr;         ///< As in SamplingParams.

  /// A negative place has no part in that round.
  [[nodiscard]] FULMEN_HOST_DEVICE int shift(int place) const {
    return place < 0 ? 0 : accepted[place];
  }
  /// A row that had nothing to choose has failed, and any token may go on from it.
  [[nodiscard]] FULMEN_HOST_DEVICE int token(int at) const { return max(history[at], 0); }
};

/// Corrects one word of a step's inputs.
struct Patch {
  enum class Kind : std::int32_t {
    kShift,        ///< Adds the number accepted.
    kToken,        ///< Takes the token that lies so far after `source`.
    kTokenBefore,  ///< Takes the one before that, if any was accepted.
  };

  Kind kind = Kind::kShift;
  std::int32_t word = 0;
  std::int32_t place = -1;
  std::int32_t source = 0;  ///< In the history.
};

struct PatchParams {
  LastRound last;
  const std::int32_t* count = nullptr;
  const Patch* patches = nullptr;  ///< No two have the same word.
  std::int32_t* words = nullptr;

  FULMEN_HOST_DEVICE void apply(const Patch& patch) const {
    const int shift = last.shift(patch.place);
    if (patch.kind == Patch::Kind::kShift) {
      words[patch.word] += shift;
    } else if (patch.kind == Patch::Kind::kToken) {
      words[patch.word] = last.token(patch.source + shift);
    } else if (shift > 0) {
      words[patch.word] = last.token(patch.source + shift - 1);
    }
  }
};

/// One sequence's n-gram drafts. Its text is what the host knows, and then the last round's tokens.
struct NgramLookup {
  std::int32_t drafts = 0;     ///< None for a sequence that needs no lookup.
  std::int32_t drafts_at = 0;  ///< In the history.
  std::int32_t known_at = 0;   ///< In the words.
  std::int32_t known = 0;
  std::int32_t place = -1;
  std::int32_t source = 0;  ///< In the history.
};

struct NgramParams {
  LastRound last;
  int sequences = 0;
  int longest = 0;  ///< Of a match.
  const NgramLookup* lookups = nullptr;
  const std::int32_t* words = nullptr;
};

/// Drafts follow the longest earlier run that equals the text's last tokens, and among equals the
/// latest. At the text's end they start again.
class NgramText {
 public:
  FULMEN_HOST_DEVICE NgramText(const NgramParams& params, int sequence)
      : params_(params),
        lookup_(params.lookups[sequence]),
        last_(lookup_.drafts > 0 ? lookup_.known + params.last.shift(lookup_.place) : 0) {}

  /// Matches end before this position.
  [[nodiscard]] FULMEN_HOST_DEVICE int last() const { return last_; }
  [[nodiscard]] FULMEN_HOST_DEVICE int drafts() const { return lookup_.drafts; }

  /// Of the match that ends at `position`. The best has the highest.
  [[nodiscard]] FULMEN_HOST_DEVICE std::uint32_t rank(int position) const {
    int length = 0;
    while (length < params_.longest && length <= position &&
           token(position - length) == token(last_ - length)) {
      ++length;
    }
    return static_cast<std::uint32_t>(length) << kPositionBits | position;
  }

  FULMEN_HOST_DEVICE void write_draft(std::uint32_t best, int index) const {
    const auto next = static_cast<int>(best % (1U << kPositionBits)) + 1;
    params_.last.history[lookup_.drafts_at + index] = token(next + index % (last_ + 1 - next));
  }

 private:
  static constexpr int kPositionBits = 24;

  [[nodiscard]] FULMEN_HOST_DEVICE int token(int position) const {
    return position < lookup_.known ? params_.words[lookup_.known_at + position]
                                    : params_.last.token(lookup_.source + position - lookup_.known);
  }

  const NgramParams& params_;
  NgramLookup lookup_;
  int last_;
};

/// Of a verified chunk that starts at `begin`, the tokens that its recurrent state takes in, and
/// those of them that complete a page. A sequence's last token, at `longest` - 1, is never taken.
struct KeptTokens {
  int all;
  int in_full_pages;

  FULMEN_HOST_DEVICE KeptTokens(int begin, int accepted, int longest, int page_size)
      : all(min(1 + accepted, longest - 1 - begin)),
        in_full_pages(max((begin + all) / page_size * page_size - begin, 0)) {}
};

/// A draft is accepted if it, and each one before it, is the token that was sampled there.
struct AcceptParams {
  int sequences = 0;
  int page_size = 1;
  const std::int32_t* offsets = nullptr;  ///< [sequences + 1]
  const std::int32_t* longest = nullptr;  ///< [sequences]
  /// For each token.
  const std::int32_t *tokens = nullptr, *positions = nullptr, *sampled = nullptr;
  std::int32_t* echo = nullptr;      ///< Gets the tokens, beside the samples, for the host.
  std::int32_t* accepted = nullptr;  ///< [sequences]
  ReplayRow* replays = nullptr;      ///< The same. Their slots are set already.

  FULMEN_HOST_DEVICE void accept(int sequence) const {
    const int first = offsets[sequence];
    const int size = offsets[sequence + 1] - first;
    int count = 0;
    for (int i = 0; i < size; ++i) {
      const int token = echo[first + i] = tokens[first + i];
      if (i == count + 1 && token == sampled[first + count]) ++count;
    }
    accepted[sequence] = count;
    const KeptTokens kept(positions[first], count, longest[sequence], page_size);
    ReplayRow& replay = replays[sequence];
    replay.first_token = first;
    replay.tokens = kept.all;
    replay.snapshot_tokens = kept.in_full_pages;
  }
};

}  // namespace fulmen::kernels
