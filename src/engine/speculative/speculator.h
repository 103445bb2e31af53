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
  DraftStep drafts;    ///< Its queries are those that the sequences' drafts stand for.
  bool needs_drafts_known = false;
};

class Speculator {
 public:
  /// Both must outlive it.
  Speculator(const Setup& setup, KvCache& cache);

  /// Whether the step after one with these completions would have drafts, and so must wait for it.
  [[nodiscard]] bool would_draft(std::span<Completion* const> completions) const;

  /// Takes every step that is scheduled. If it `may_draft` and the step only decodes, it lengthens
  /// chunks by their drafts.
  DrafterWork plan(std::span<Chunk> chunks, bool may_draft);

  /// Puts the drafter's answers in the place of a completion's stand-ins.
  static void resolve(Completion& completion, std::span<const TokenLogprobs> drafted);
  /// How many of its drafts the model's answers confirm.
  int verify(const Completion& completion, std::span<const TokenLogprobs> answers);
  /// Ends the oldest step, whose `verified` completions have taken their new tokens. It gives the
  /// passes that bring their recurrent states up to date.
  std::vector<std::vector<Replay>> finish(std::span<Completion* const> verified);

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
  };
  struct Launched {
    Load load;
    int drafts = 0;
    bool is_timed = false;
  };

  [[nodiscard]] Census census_of(std::span<Completion* const> completions) const;
  void add_drafts(std::span<Chunk> chunks, std::span<Completion* const> completions,
                  DrafterWork& work);
  bool catch_up(Completion& completion, DraftStep& step);
  void ask_drafter(std::span<Completion* const> completions, int drafts, DraftStep& step) const;

  const Setup& setup_;
  const Speculation& speculation_;
  KvCache& cache_;
  DraftPolicy policy_;
  int longest_;  ///< Of a sequence with its drafts.
  std::int64_t steps_ = 0;
  std::deque<Launched> launched_;
  std::chrono::steady_clock::time_point last_finish_;
};

}  // namespace fulmen::engine
