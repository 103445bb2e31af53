// One of a request's n sequences: what it asks of each step, and what it makes of the answers.
//
// All that sampling needs follows from its tokens, so preemption changes nothing here.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/request.h"
#include "engine/runner.h"
#include "engine/scheduler.h"

namespace fulmen::engine {

class Completion : public Sequence {
 public:
  Completion(std::shared_ptr<const Request> request, int index, Tokens prompt);

  [[nodiscard]] const Request& request() const { return *request_; }
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int generated() const {
    return static_cast<int>(tokens.size()) - request_->prompt_length;
  }

  /// For the tokens that later steps choose.
  void allow(Mask mask) { mask_ = std::move(mask); }

  /// Appends the chunk's queries, and gives their positions. `offset` tokens of the step come
  /// before the chunk.
  kernels::Range ask(const Chunk& chunk, int offset, std::vector<Query>& queries);

  /// Whether these positions end in the choice of a token that is not known to be the last.
  [[nodiscard]] bool goes_on_after(kernels::Range asked) const;
  /// Whether the next token's query can be made only when this one is known.
  [[nodiscard]] bool needs_token_to_go_on() const;
  /// Appends a stand-in for the token that the running step's query `row` chooses.
  void expect(int row) { tokens.push_back(-1 - row); }

  /// Takes the answers for the positions from `first` on. There is no update until the whole prompt
  /// has been computed.
  std::optional<Update> record(int first, std::span<TokenLogprobs> answers);

 private:
  [[nodiscard]] bool has_penalties() const;
  kernels::TokenAdjustment& adjustment_of(std::int32_t token);
  /// Sets the biases, which ban the stop tokens until min_tokens are made.
  void set_biases();
  std::optional<FinishReason> append(std::int32_t token);

  std::shared_ptr<const Request> request_;
  int index_;
  Mask mask_;
  std::vector<TokenLogprobs> prompt_logprobs_;
  std::vector<kernels::TokenAdjustment> adjustments_;
  std::unordered_map<std::int32_t, std::size_t> adjustment_places_;
};

}  // namespace fulmen::engine
