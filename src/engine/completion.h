// One of a request's n sequences: what it asks of each step, and what it makes of the answers.
//
// All that sampling needs follows from its tokens, so preemption changes nothing here.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/request.h"
#include "engine/runner.h"
#include "engine/scheduler.h"

namespace fulmen::engine {

class Completion : public Sequence {
 public:
  Completion(std::shared_ptr<const Request> request, int index, Tokens prompt);

  [[nodiscard]] const Request& request() const { return *request_; }
  [[nodiscard]] int generated() const {
    return static_cast<int>(tokens.size()) - request_->prompt_length;
  }

  /// How many of the chunk's last tokens are asked for their logits.
  [[nodiscard]] int wanted_in(const Chunk& chunk) const;
  /// Appends those queries. `offset` tokens of the step come before the chunk.
  void ask(const Chunk& chunk, int offset, std::vector<Query>& queries) const;
  /// Takes their answers. There is no update until the whole prompt has been computed.
  std::optional<Update> record(std::span<TokenLogprobs> answers);

 private:
  [[nodiscard]] bool has_penalties() const;
  kernels::TokenAdjustment& adjustment_of(std::int32_t token);
  /// Sets the biases, which ban the stop tokens until min_tokens are made.
  void set_biases();
  std::optional<FinishReason> append(std::int32_t token);

  std::shared_ptr<const Request> request_;
  int index_;
  std::vector<TokenLogprobs> prompt_logprobs_;
  std::vector<kernels::TokenAdjustment> adjustments_;
  std::unordered_map<std::int32_t, std::size_t> adjustment_places_;
};

}  // namespace fulmen::engine
