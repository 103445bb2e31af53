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

  /// For the tokens that later steps choose.
  void allow(Mask mask) { mask_ = std::move(mask); }

  [[nodiscard]] bool has_mask() const { return mask_ != nullptr; }

  /// Appends the chunk's queries, and gives their positions. `offset` tokens of the step come
  /// before the chunk, and `turn` is that of history_place.
  kernels::Range ask(const Chunk& chunk, int offset, int turn, std::vector<Query>& queries);

  /// Whether these positions end in the choice of a token that is not known to be the last.
  [[nodiscard]] bool goes_on_after(kernels::Range asked) const;
  /// Whether the next token's query can be made only when this one is known.
  [[nodiscard]] bool needs_token_to_go_on() const;
  /// Appends a stand-in for the token that the running step's query `row` chooses.
  void expect(int row) { generated.push_back(-1 - row); }

  /// Whether it may have use for drafts. A mask is known for one token at a time.
  [[nodiscard]] bool takes_drafts() const;
  /// Whether the queries that verify drafts can be made only when those are known.
  [[nodiscard]] bool needs_drafts_known() const;
  /// How a drafter should choose the draft that comes after `earlier` others.
  [[nodiscard]] Query draft_query(int earlier) const;

  /// Takes the answers for the positions from `first` on, and appends an update for each new token.
  /// There is none until the whole prompt has been computed.
  void record(int first, std::span<TokenLogprobs> answers, std::vector<Update>& updates);
  /// Forgets that the positions from `first` on were asked about.
  void rewind(int first);

  /// The Speculator's notes.
  struct Drafting {
    bool is_allowed = true;
    int kind = 0;
    /// The last step that computed any of its tokens, and where in that step the last one lay.
    std::int64_t step = -1;
    int row = 0;
    std::vector<TokenLogprobs> answers;  ///< The drafter's, if the request asks for them.
  } drafting;

 private:
  [[nodiscard]] int tokens_generated() const { return static_cast<int>(generated.size()); }
  /// For the token that follows all that it has.
  void ask_for_next(int token, int turn, std::vector<Query>& queries) const;
  void ask_about_drafts(int turn, std::vector<Query>& queries);
  std::optional<FinishReason> append(std::int32_t token);

  std::shared_ptr<const Request> request_;
  int index_;
  bool scores_prompt_ = false;
  std::optional<double> queue_seconds_;
  Mask mask_;
  std::optional<Thinking> thinking_;
  std::vector<TokenLogprobs> prompt_logprobs_;
  /// Of the known generated tokens. Empty only if there are no penalties.
  Adjustments counts_;
};

}  // namespace fulmen::engine
