#include "engine/requests/completion.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <tuple>
#include <utility>

namespace fulmen::engine {

Completion::Completion(std::shared_ptr<const Request> request, int index,
                       std::uint64_t arrival_number)
    : request_(std::move(request)), index_(index), mask_(request_->first_mask) {
  prompt = request_->prompt;
  salt = request_->cache_salt;
  adapter = request_->adapter.get();
  priority = request_->priority;
  arrival = arrival_number;
  first_wanted = request_->prompt_length() - 1;
  const kernels::SamplingRow& sampling = request_->sampling;
  if (sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 ||
      sampling.presence_penalty != 0) {
    counts_.emplace_back();  // It changes nothing, but lets the sampler count a stand-in.
  }
  if (request_->thinking) thinking_.emplace(*request_->thinking);
}

void Completion::score_prompt() {
  scores_prompt_ = true;
  first_wanted = 0;
}

kernels::Range Completion::ask(const Chunk& chunk, int offset, int turn,
                               std::vector<Query>& queries) {
  if (!queue_seconds_) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - request_->added;
    queue_seconds_ = waited.count();
  }
  const kernels::Range asked{first_wanted, chunk.end};
  first_wanted = std::max(first_wanted, chunk.end);
  for (int position = asked.begin; position < std::min(asked.end, size()); ++position) {
    const int token = offset + position - chunk.begin;
    if (position + 1 >= request_->prompt_length()) {
      ask_for_next(token, turn, queries);
      continue;
    }
    Query& query = queries.emplace_back();
    query.token = token;
    query.settings.given = prompt[position + 1];
    query.settings.top_logprobs = request_->prompt_logprobs;
  }
  if (!drafts.empty()) ask_about_drafts(turn, queries);
  return asked;
}

void Completion::ask_for_next(int token, int turn, std::vector<Query>& queries) const {
  Query& query = queries.emplace_back();
  query.token = token;
  query.settings = request_->sampling;
  query.settings.stream = index_;
  query.settings.draw = tokens_generated();
  query.settings.keep_at = history_place(static_cast<int>(queries.size()) - 1, turn);
  if (const int last = Sequence::token(size() - 1); last < 0 && drafts.empty()) {
    query.settings.uncounted_at = history_place(-1 - last, 1 - turn);
  }
  if (thinking_) query.settings.given = thinking_->forced(*this).value_or(kernels::kNoToken);
  query.adjustments = request_->rules.adjustments(*this, counts_);
  query.mask = mask_;
  // Where the options change nothing, both modes give the same bits.
  const kernels::SamplingRow& row = query.settings;
  if (row.temperature == 1 && row.top_k <= 0 && row.top_p >= 1 && row.min_p <= 0 &&
      query.adjustments.empty() && mask_ == nullptr) {
    query.settings.scores_processed = 0;
  }
}

/// Each is the very query that it would make if it had chosen those drafts, random number and all.
/// So drafts change no token.
void Completion::ask_about_drafts(int turn, std::vector<Query>& queries) {
  const auto before = std::tuple(counts_, thinking_);
  for (const std::int32_t draft : drafts) {
    append(draft);
    ask_for_next(queries.back().token + 1, turn, queries);
  }
  generated.resize(generated.size() - drafts.size());
  std::tie(counts_, thinking_) = before;
}

bool Completion::goes_on_after(kernels::Range asked) const {
  return !asked.empty() && asked.end >= request_->prompt_length() &&
         tokens_generated() + 1 < request_->max_tokens;
}

bool Completion::needs_token_to_go_on() const {
  return mask_ != nullptr || request_->rules.reads_last_token() ||
         (thinking_ && thinking_->may_force_next());
}

bool Completion::takes_drafts() const {
  return drafting.is_allowed && mask_ == nullptr && !generated.empty() &&
         tokens_generated() + 1 < request_->max_tokens;
}

bool Completion::needs_drafts_known() const {
  return !counts_.empty() || request_->rules.reads_last_token() || thinking_;
}

/// With the random number that the model will use, so that like distributions give the same token.
/// Penalties leave out the earlier drafts.
Query Completion::draft_query(int earlier) const {
  kernels::SamplingRow settings = request_->sampling;
  settings.top_logprobs = request_->draft_logprobs;
  settings.scores_processed = 0;
  settings.stream = index_;
  settings.draw = tokens_generated() + earlier;
  return {0, settings, request_->rules.adjustments(*this, counts_), nullptr};
}

void Completion::record(int first, std::span<TokenLogprobs> answers, std::vector<Update>& updates) {
  int place = first;  // Of the token that an answer is about.
  for (TokenLogprobs& answer : answers) {
    const bool failed = answer.token == kernels::kNoToken;
    if (++place < request_->prompt_length() && !failed) {
      prompt_logprobs_.push_back(std::move(answer));
      continue;
    }
    Update& update = updates.emplace_back();
    update.request = request_->id;
    update.index = index_;
    update.cached_tokens = reused;
    update.drafts = std::exchange(drafting.answers, {});
    if (place <= request_->prompt_length()) {
      update.prompt_logprobs = std::exchange(prompt_logprobs_, {});
      update.queue_seconds = queue_seconds_;
      scores_prompt_ = false;
    }
    if (failed || request_->max_tokens == 0) {
      update.finish_reason = failed ? FinishReason::kError : FinishReason::kLength;
      return;
    }
    update.token = answer.token;
    std::erase_if(answer.top, [](const auto& entry) { return std::isinf(entry.second); });
    generated.resize(place - prompt.size());  // Drops its stand-in.
    if (request_->sampling.scores_processed != 0 && thinking_ && thinking_->forced(*this)) {
      answer.logprob = 0;
      if (!answer.top.empty()) answer.top = {{answer.token, 0.0F}};
    }
    update.finish_reason = append(answer.token);
    if (request_->sampling.top_logprobs >= 0) update.logprobs = std::move(answer);
    if (update.finish_reason) break;
  }
  if (!drafts.empty()) first_wanted = size() - 1;
}

void Completion::rewind(int first) {
  first_wanted = first;
  generated.resize(std::max(first + 1 - request_->prompt_length(), 0));
}

std::optional<FinishReason> Completion::append(std::int32_t token) {
  generated.push_back(token);
  if (!counts_.empty()) count_token(token, counts_);
  if (thinking_) thinking_->advance(*this);
  if (std::ranges::binary_search(request_->stop_tokens, token)) return FinishReason::kStop;
  if (tokens_generated() == request_->max_tokens) return FinishReason::kLength;
  return std::nullopt;
}

}  // namespace fulmen::engine
