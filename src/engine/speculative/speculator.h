// Speculative decoding, on the host: gives a step's sequences their drafts, and settles what stays.
//
// The model chooses a token after each draft just as it would have without drafts, and a draft is
// accepted if it is the token that was chosen before it. So the output can't depend on the drafts.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "engine/kv_cache/kv_cache.h"
#include "engine/requests/completion.h"
#include "engine/setup.h"
#include "engine/speculative/ngram.h"
#include "engine/speculative/policy.h"
#include "engine/step.h"

namespace fulmen::engine {

/// What the drafter has to run before a step.
struct DrafterWork {
  DraftStep catch_up;  ///< The tokens that a draft model has missed.
  DraftStep drafts;
  /// Whether the step's queries can be made only when the drafts have reached the host.
  bool needs_drafts_known = false;
};

/// Each chunk that it is given is one of a Completion.
class Speculator {
 public:
  /// Both must outlive it.
  Speculator(const Setup& setup, KvCache& cache);

  /// Whether the step after a running one with these chunks would have drafts, and so must wait.
  [[nodiscard]] bool would_draft(std::span<const Chunk> chunks) const;

  /// Gives drafts to some of the sequences, whose chunks are their last tokens. They hold for the
  /// next step that is planned.
  DrafterWork propose(std::span<const Chunk> chunks);
  [[nodiscard]] bool has_proposed() const { return proposed_ > 0; }
  /// Takes every step before it is launched. If that only decodes, it lengthens chunks by their
  /// drafts. It gives whether any has some, which makes the step a round.
  bool plan(std::span<Chunk> chunks);

  /// How many of a chunk's `drafts` the model's answers confirm. It is the oldest step's `place`.
  int verify(int place, Tokens drafts, std::span<const TokenLogprobs> answers);
  /// The completion has taken that round's tokens.
  void settle(int place, Completion& completion, int begin, int accepted);
  /// Ends the oldest step.
  void finish();

 private:
  struct Candidate {
    int place;  ///< In its step.
    int kind;
    NgramMatch match;
  };
  struct Census {
    Load load;
    KindCounts counts{};
    std::vector<Candidate> candidates;
    int unmatched = 0;  ///< Sequences that lack only an n-gram.
  };
  struct Proposal {
    int kind = 0;
    int drafts = 0;  ///< Masks may have left fewer to verify.
  };
  struct Launched {
    Load load;
    std::vector<Proposal> proposals;  ///< For each chunk.
    int drafts = 0;
    bool is_timed = false;
  };

  /// `unseen` tokens may yet lengthen a match.
  [[nodiscard]] Census census_of(std::span<const Chunk> chunks, int unseen) const;
  bool catch_up(Completion& completion, DraftStep& step);
  void ask_drafter(std::span<const Chunk> chunks, int drafts, DrafterWork& work);

  const Setup& setup_;
  const Speculation& speculation_;
  KvCache& cache_;
  DraftPolicy policy_;
  int longest_;  ///< Of a sequence with its drafts.
  std::int64_t steps_ = 0;
  int proposed_ = 0;            ///< Drafts for the next step, for each sequence that has any.
  bool has_caught_up_ = false;  ///< Before the next step.
  std::deque<Launched> launched_;
  std::chrono::steady_clock::time_point last_finish_;
};

}  // namespace fulmen::engine
