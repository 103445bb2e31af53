#include "engine/requests/completion.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <tuple>
#include <utility>

namespace fulmen::engine {
namespace {

bool allows(const Mask& mask, std::int32_t token) {
  return mask == nullptr || ((*mask)[token / 32] >> (token % 32) & 1U) != 0;
}

}  // namespace

Completion::Completion(std::shared_ptr<const Request> request, int index,
                       std::uint64_t arrival_number)
    : request_(std::move(request)), index_(index) {
  prompt = request_->prompt;
  salt = request_->cache_salt;
  adapter = request_->adapter.get();
  priority = request_->priority;
  arrival = arrival_number;
  longest = request_->prompt_length() + request_->max_tokens;
  first_wanted = request_->prompt_length() - 1;
  if (request_->first_mask != nullptr) masks_.push_back(request_->first_mask);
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

void Completion::keep_masked_drafts() {
  if (awaits_masks() && drafts.size() >= masks_.size()) drafts.resize(masks_.size() - 1);
}

kernels::Range Completion::ask(const Chunk& chunk, int offset, std::vector<Query>& queries) {
  if (!queue_seconds_) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - request_->added;
    queue_seconds_ = waited.count();
  }
  const kernels::Range asked{first_wanted, chunk.end};
  first_wanted = std::max(first_wanted, chunk.end - chunk.drafts());
  for (int position = asked.begin; position < std::min(asked.end, size()); ++position) {
    const int token = offset + position - chunk.begin;
    if (position + 1 >= request_->prompt_length()) {
      queries.push_back(next_query(token));
      continue;
    }
    Query& query = queries.emplace_back();
    query.token = token;
    query.settings.given = prompt[position + 1];
    query.settings.top_logprobs = request_->prompt_logprobs;
  }
  if (!drafts.empty()) ask_about_drafts(queries);
  return asked;
}

kernels::SamplingRow Completion::next_settings(int drafted) const {
  kernels::SamplingRow settings = request_->sampling;
  settings.stream = index_;
  settings.draw = tokens_generated();
  if (const int last = token(size() - 1 - drafted); last < 0) settings.uncounted_at = -1 - last;
  if (drafted > 0 && drafts.front() < 0) {
    settings.drafts_at = -1 - drafts.front();
    settings.drafts = drafted;
  }
  return settings;
}

Query Completion::next_query(int token, int drafted) const {
  Query query{token, next_settings(drafted), {}, nullptr};
  kernels::SamplingRow& row = query.settings;
  // The device counts drafts that the host doesn't know.
  query.keeps_adjustments = row.drafts > 0 && !request_->rules.ends_ban(tokens_generated() - 1, 1);
  if (!query.keeps_adjustments) query.adjustments = request_->rules.adjustments(*this, counts_);
  if (!masks_.empty()) query.mask = masks_[awaits_masks() ? drafted : 0];
  if (const auto end = thinking_ ? thinking_->forced(*this) : std::nullopt) {
    // A grammar can put off the end of the reasoning, as it does inside a character.
    if (!awaits_masks() || allows(query.mask, *end)) row.given = *end;
  }
  // Where the options change nothing, both modes give the same bits.
  if (row.temperature == 1 && row.top_k <= 0 && row.top_p >= 1 && row.min_p <= 0 &&
      query.adjustments.empty() && query.mask == nullptr) {
    row.scores_processed = 0;
  }
  return query;
}

/// Each is the very query that it would make if it had chosen those drafts, random number and all.
/// So drafts change no token.
void Completion::ask_about_drafts(std::vector<Query>& queries) {
  const bool are_known = drafts.front() >= 0;
  const auto before = are_known ? std::optional(std::tuple(counts_, thinking_)) : std::nullopt;
  for (int drafted = 0; const std::int32_t draft : drafts) {
    if (are_known) {
      append(draft);
    } else {
      generated.push_back(draft);
    }
    Query next = next_query(queries.back().token + 1, ++drafted);
    if (next.keeps_adjustments)
      next.settings.scores_processed = queries.back().settings.scores_processed;
    queries.push_back(std::move(next));
  }
  generated.resize(generated.size() - drafts.size());
  if (before) std::tie(counts_, thinking_) = *before;
}

bool Completion::goes_on_after(kernels::Range asked) const {
  return !asked.empty() && asked.end >= request_->prompt_length() &&
         tokens_generated() + 1 < request_->max_tokens;
}

bool Completion::needs_tokens(int count) const {
  return awaits_masks() || request_->rules.reads_last_token() ||
         (thinking_ && thinking_->may_force_after(count));
}

bool Completion::may_run_ahead(int running, int next) const {
  const int count = running + 1 + next;
  return tokens_generated() + running + 1 < request_->max_tokens && !needs_tokens(count) &&
         !request_->rules.ends_ban(tokens_generated(), count);
}

bool Completion::takes_drafts() const {
  return drafting.is_allowed && tokens_generated() + 1 < request_->max_tokens &&
         (!awaits_masks() || request_->mask_updates == MaskUpdates::kWithDrafts);
}

/// With the random numbers that the model will use, so that like distributions give the same token.
/// Penalties leave out the earlier drafts, and a mask that will change is left out too.
void Completion::ask_for_drafts(int count, std::vector<Query>& queries) const {
  Query query{0, next_settings(), {}, masks_.empty() || awaits_masks() ? nullptr : masks_[0], true};
  query.settings.top_logprobs = request_->draft_logprobs;
  query.settings.scores_processed = 0;
  for (int i = 0; i < count; ++i, ++query.settings.draw) queries.push_back(query);
  Query& first = *(queries.end() - count);
  first.adjustments = request_->rules.adjustments(*this, counts_);
  first.keeps_adjustments = false;
}

void Completion::resolve_drafts(std::span<const TokenLogprobs> drafted) {
  drafting.answers.clear();
  for (std::int32_t& draft : drafts) {
    const TokenLogprobs& answer = drafted[-1 - draft];
    draft = std::max(answer.token, 0);  // Where there was none to choose, the device reads 0 too.
    if (request_->draft_logprobs >= 0) drafting.answers.push_back(answer);
  }
}

void Completion::note_drafts(Tokens verified, std::span<const TokenLogprobs> drafted) {
  if (request_->draft_logprobs < 0) return;
  for (std::size_t i = drafting.answers.size(); i < verified.size(); ++i)
    drafting.answers.push_back(drafted.empty() ? TokenLogprobs{verified[i], 0, {}} : drafted[i]);
  drafting.answers.resize(verified.size());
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
    if (request_->sampling.scores_processed != 0 && thinking_ &&
        thinking_->forced(*this) == answer.token) {
      answer.logprob = 0;
      if (!answer.top.empty()) answer.top = {{answer.token, 0.0F}};
    }
    update.finish_reason = append(answer.token);
    if (request_->sampling.top_logprobs >= 0) update.logprobs = std::move(answer);
    if (update.finish_reason) break;
  }
  if (masks_.size() > 1) masks_.resize(1);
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
