// One of a request's n sequences: what it asks of each step, and what it makes of the answers.
//
// All that sampling needs follows from its tokens, so preemption changes nothing here.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/requests/logit_rules.h"
#include "engine/requests/request.h"
#include "engine/requests/thinking.h"
#include "engine/step.h"

namespace fulmen::engine {

class Completion : public Sequence {
 public:
  Completion(std::shared_ptr<const Request> request, int index, std::uint64_t arrival_number);

  [[nodiscard]] const Request& request() const { return *request_; }
  [[nodiscard]] int index() const { return index_; }

  /// Makes it the one that computes the request's prompt_logprobs, for its first update.
  void score_prompt();
  [[nodiscard]] bool scores_prompt() const { return scores_prompt_; }

  /// For its next token, and then for those after as many of its drafts as they reach.
  void allow(std::vector<Mask> masks) { masks_ = std::move(masks); }
  /// Whether its caller gives it a new mask after each step.
  [[nodiscard]] bool awaits_masks() const {
    return !masks_.empty() && request_->mask_updates != MaskUpdates::kNever;
  }
  /// Drops the drafts that have no mask after them.
  void keep_masked_drafts();

  /// Appends the chunk's queries, and gives their positions. `offset` tokens of the step come
  /// before the chunk.
  kernels::Range ask(const Chunk& chunk, int offset, std::vector<Query>& queries);

  /// Whether these positions end in the choice of a token that is not known to be the last.
  [[nodiscard]] bool goes_on_after(kernels::Range asked) const;
  /// Whether the queries that follow up to `count` more tokens can be made only when those are
  /// known.
  [[nodiscard]] bool needs_tokens(int count) const;
  /// Whether a round with up to `next` drafts can be laid out while one with `running` drafts runs.
  [[nodiscard]] bool may_run_ahead(int running, int next) const;
  /// Appends a stand-in for the token that the running step's query `row` chooses.
  void expect(int row) { generated.push_back(-1 - row); }

  /// Whether it may have use for drafts.
  [[nodiscard]] bool takes_drafts() const;
  /// Appends the queries by which a drafter should choose `count` drafts.
  void ask_for_drafts(int count, std::vector<Query>& queries) const;

  /// Puts the drafter's answers in the place of its drafts' stand-ins.
  void resolve_drafts(std::span<const TokenLogprobs> drafted);
  /// For its next update, if the request asks. `drafted` may start with the drafter's answers.
  void note_drafts(Tokens verified, std::span<const TokenLogprobs> drafted);

  /// Takes the answers for the positions from `first` on, and appends an update for each new token.
  /// There is none until the whole prompt has been computed.
  void record(int first, std::span<TokenLogprobs> answers, std::vector<Update>& updates);
  /// Forgets that the positions from `first` on were asked about.
  void rewind(int first);

  /// The Speculator's notes.
  struct Drafting {
    bool is_allowed = true;
    int kind = 0;                  ///< Of its drafts.
    std::int64_t drafts_for = -1;  ///< The step that may verify them.
    /// The last step that computed any of its tokens, and where in that step the last one lay.
    std::int64_t step = -1;
    int row = 0;
    std::vector<TokenLogprobs> answers;  ///< The drafter's, if the request asks for them.
  } drafting;

 private:
  [[nodiscard]] int tokens_generated() const { return static_cast<int>(generated.size()); }
  /// For the token that follows all that it has, of which the last `drafted` are drafts.
  [[nodiscard]] kernels::SamplingRow next_settings(int drafted = 0) const;
  [[nodiscard]] Query next_query(int token, int drafted = 0) const;
  void ask_about_drafts(std::vector<Query>& queries);
  std::optional<FinishReason> append(std::int32_t token);

  std::shared_ptr<const Request> request_;
  int index_;
  bool scores_prompt_ = false;
  std::optional<double> queue_seconds_;
  std::vector<Mask> masks_;
  std::optional<Thinking> thinking_;
  std::vector<TokenLogprobs> prompt_logprobs_;
  /// Of the known generated tokens. Empty only if there are no penalties.
  Adjustments counts_;
};

}  // namespace fulmen::engine
