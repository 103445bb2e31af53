#include "engine/completion.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace fulmen::engine {

Completion::Completion(std::shared_ptr<const Request> request, int index, Tokens prompt)
    : request_(std::move(request)), index_(index), mask_(request_->first_mask) {
  tokens.assign(prompt.begin(), prompt.end());
  first_wanted = request_->prompt_logprobs >= 0 ? 0 : request_->prompt_length - 1;
  if (request_->sampling.repetition_penalty != 1) {
    for (const std::int32_t token : prompt) adjustment_of(token).in_prompt = 1;
  }
  set_biases();
}

kernels::Range Completion::ask(const Chunk& chunk, int offset, std::vector<Query>& queries) {
  const kernels::Range asked{first_wanted, chunk.end};
  first_wanted = std::max(first_wanted, chunk.end);
  for (int position = asked.begin; position < asked.end; ++position) {
    Query& query = queries.emplace_back();
    query.token = offset + position - chunk.begin;
    if (position + 1 < request_->prompt_length) {
      query.settings.given = tokens[position + 1];
      query.settings.top_logprobs = request_->prompt_logprobs;
    } else {
      query.settings = request_->sampling;
      query.settings.stream = index_;
      query.settings.draw = generated();
      query.adjustments = adjustments_;
      query.mask = mask_;
    }
  }
  return asked;
}

bool Completion::goes_on_after(kernels::Range asked) const {
  return !asked.empty() && asked.end >= request_->prompt_length &&
         generated() + 1 < request_->max_tokens;
}

bool Completion::needs_token_to_go_on() const {
  return has_penalties() || mask_ != nullptr || generated() + 1 == request_->min_tokens;
}

std::optional<Update> Completion::record(int first, std::span<TokenLogprobs> answers) {
  int place = first;  // Of the token that an answer is about.
  for (TokenLogprobs& answer : answers) {
    const bool failed = answer.token == kernels::kNoToken;
    if (++place < request_->prompt_length && !failed) {
      prompt_logprobs_.push_back(std::move(answer));
      continue;
    }
    Update update;
    update.request = request_->id;
    update.index = index_;
    update.prompt_logprobs = std::exchange(prompt_logprobs_, {});
    update.cached_tokens = reused;
    if (failed || request_->max_tokens == 0) {
      update.finish_reason = failed ? FinishReason::kError : FinishReason::kLength;
      return update;
    }
    update.token = answer.token;
    tokens.resize(place);  // Drops its stand-in.
    update.finish_reason = append(answer.token);
    if (request_->sampling.top_logprobs >= 0) update.logprobs = std::move(answer);
    return update;
  }
  return std::nullopt;
}

bool Completion::has_penalties() const {
  const kernels::SamplingRow& sampling = request_->sampling;
  return sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 ||
         sampling.presence_penalty != 0;
}

kernels::TokenAdjustment& Completion::adjustment_of(std::int32_t token) {
  const auto [place, is_new] = adjustment_places_.try_emplace(token, adjustments_.size());
  if (is_new) adjustments_.push_back({.token = token});
  return adjustments_[place->second];
}

void Completion::set_biases() {
  for (kernels::TokenAdjustment& adjustment : adjustments_) adjustment.bias = 0;
  for (const auto& [token, bias] : request_->logit_bias) adjustment_of(token).bias = bias;
  if (generated() >= request_->min_tokens) return;
  for (const std::int32_t token : request_->stop_tokens) {
    adjustment_of(token).bias = -std::numeric_limits<float>::infinity();
  }
}

std::optional<FinishReason> Completion::append(std::int32_t token) {
  tokens.push_back(token);
  if (has_penalties()) ++adjustment_of(token).times_generated;
  if (generated() == request_->min_tokens) set_biases();
  if (std::ranges::binary_search(request_->stop_tokens, token)) return FinishReason::kStop;
  if (generated() == request_->max_tokens) return FinishReason::kLength;
  return std::nullopt;
}

}  // namespace fulmen::engine
