#include "engine/step_loop.h"

#include <algorithm>
#include <limits>

#include "core/text.h"
#include "runtime/trace.h"

namespace fulmen::engine {

StepLoop::StepLoop(const Setup& setup, Runner& runner, const EngineOptions& options)
    : setup_(setup),
      runner_(runner),
      cache_({setup_.cache, setup_.info.pages, options.block_size, options.enable_prefix_caching,
              setup_.memory.state_slots}),
      scheduler_(cache_, {options.max_num_seqs, options.max_num_batched_tokens,
                          setup_.lora ? setup_.lora->slots : 0}) {
  if (setup_.speculation) speculator_.emplace(setup_, cache_);
}

void StepLoop::add(const std::shared_ptr<const Request>& request, int completions) {
  for (int i = 0; i < completions; ++i) {
    completions_.try_emplace({request->id, i}, request, i, ++arrivals_);
  }
  start({request->id, 0}, request->prompt_logprobs >= 0);
}

void StepLoop::cancel(RequestId request, std::optional<int> index) {
  const Key last{request, index.value_or(std::numeric_limits<int>::max())};
  for (auto entry = completions_.lower_bound({request, index.value_or(0)});
       entry != completions_.end() && entry->first <= last; ++entry) {
    ended_.insert(entry->first);
  }
  if (!is_launching_) drop_ended();
}

void StepLoop::allow(RequestId request, int index, Mask mask) {
  if (Completion* completion = find_masked({request, index})) {
    if (mask == nullptr) refuse("allowed_tokens is empty; expected a mask");
    completion->allow(std::move(mask));
    completion->is_paused = false;
  }
}

void StepLoop::pause(RequestId request, int index) {
  if (Completion* completion = find_masked({request, index})) completion->is_paused = true;
}

std::vector<Update> StepLoop::step(Lock& lock) {
  if (launched_.empty()) launch(lock);
  if (launched_.empty()) return {};
  if (setup_.runs_ahead && !waits_to_draft() && expect_tokens(launched_.front())) launch(lock);
  collect_drafts(launched_.front(), lock);
  lock.unlock();
  std::vector<TokenLogprobs> answers = runner_.collect();
  lock.lock();
  const Step step = std::move(launched_.front());
  launched_.pop_front();
  std::vector<Update> updates = record(step, answers);
  if (speculator_) finish_round(step, lock);
  drop_ended();
  if (speculator_ && setup_.runs_ahead && launched_.empty() && !step.has_masks) launch(lock);
  return updates;
}

EngineStats StepLoop::stats() const {
  EngineStats stats = totals_;
  stats.running = scheduler_.running();
  stats.waiting = static_cast<int>(completions_.size()) - stats.running;
  stats.pages_in_use = kernels::ceil_div(cache_.held_pages(), setup_.cache.tables());
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

/// Null if it has finished.
Completion* StepLoop::find_masked(const Key& key) {
  const auto entry = completions_.find(key);
  if (entry == completions_.end()) return nullptr;
  if (entry->second.request().first_mask != nullptr) return &entry->second;
  refuse("allowed_tokens was empty when the request was added; expected a mask");
}

/// Queues a request's completions from `first` on. If the prompt is still to be scored, one does
/// that alone. The others follow its first update, and find the prompt in the cache.
void StepLoop::start(const Key& first, bool scores_prompt) {
  for (auto entry = completions_.lower_bound(first);
       entry != completions_.end() && entry->first.first == first.first; ++entry) {
    scheduler_.add(entry->second);
    if (scores_prompt) return entry->second.score_prompt();
  }
}

void StepLoop::launch(Lock& lock) {
  const runtime::TraceRange range("fulmen launch");
  std::vector<Chunk> chunks = scheduler_.schedule();
  if (chunks.empty()) return;
  Step& step = launched_.emplace_back();
  step.asked.reserve(chunks.size());
  for (const Chunk& chunk : chunks)
    step.asked.push_back({static_cast<Completion*>(chunk.sequence), {}});
  is_launching_ = true;
  if (speculator_) launch_drafter(step, speculator_->plan(chunks, launched_.size() == 1), lock);

  std::vector<Query> queries;
  queries.reserve(chunks.size());
  const auto turn = static_cast<int>(launches_++ % 2);
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    auto& [completion, positions] = step.asked[i];
    positions = completion->ask(chunks[i], step.tokens, turn, queries);
    step.tokens += chunks[i].end - chunks[i].begin;
    step.has_masks = step.has_masks || completion->has_mask();
    step.has_drafts = step.has_drafts || chunks[i].drafts() > 0;
  }
  lock.unlock();
  runner_.launch(chunks, queries);
  lock.lock();
  is_launching_ = false;
  drop_ended();
}

std::vector<Completion*> StepLoop::completions_of(const Step& step) {
  std::vector<Completion*> completions;
  for (const Asked& asked : step.asked) {
    if (asked.completion != nullptr) completions.push_back(asked.completion);
  }
  return completions;
}

bool StepLoop::waits_to_draft() const {
  const Step& step = launched_.front();
  return speculator_ && (step.has_drafts || speculator_->would_draft(completions_of(step)));
}

void StepLoop::launch_drafter(Step& step, const DrafterWork& work, Lock& lock) {
  lock.unlock();
  for (const DraftStep* each : {&work.catch_up, &work.drafts}) {
    if (!each->chunks.empty()) runner_.launch(*each);
  }
  lock.lock();
  step.awaits_drafter = !work.drafts.chunks.empty();
  if (work.needs_drafts_known) collect_drafts(step, lock);
}

void StepLoop::collect_drafts(Step& step, Lock& lock) {
  if (!std::exchange(step.awaits_drafter, false)) return;
  lock.unlock();
  const std::vector<TokenLogprobs> drafted = runner_.collect();
  lock.lock();
  for (Completion* completion : completions_of(step)) Speculator::resolve(*completion, drafted);
}

void StepLoop::finish_round(const Step& step, Lock& lock) {
  std::vector<Completion*> verified = completions_of(step);
  std::erase_if(verified, [](const Completion* completion) { return completion->drafts.empty(); });
  const std::vector<std::vector<Replay>> passes = speculator_->finish(verified);
  lock.unlock();
  for (const std::vector<Replay>& pass : passes) runner_.launch(pass, step.tokens);
  lock.lock();
}

/// Gives stand-ins to all the sequences that go on after this step, or else to none.
bool StepLoop::expect_tokens(const Step& step) {
  const auto goes_on = [](const Asked& asked) {
    return asked.completion != nullptr && asked.completion->goes_on_after(asked.positions);
  };
  int rows = 0;
  for (const Asked& asked : step.asked) {
    rows += asked.positions.size();
    if (goes_on(asked) && asked.completion->needs_token_to_go_on()) return false;
  }
  if (rows > runner_.forwarded_rows()) return false;
  rows = 0;
  for (const Asked& asked : step.asked) {
    rows += asked.positions.size();
    if (goes_on(asked)) asked.completion->expect(rows - 1);
  }
  return true;
}

std::vector<Update> StepLoop::record(const Step& step, std::span<TokenLogprobs> answers) {
  const runtime::TraceRange range("fulmen record");
  std::vector<Update> updates;
  updates.reserve(answers.size());
  for (const auto& [completion, positions] : step.asked) {
    std::span<TokenLogprobs> own = answers.first(positions.size());
    answers = answers.subspan(own.size());
    if (completion == nullptr) continue;
    if (speculator_ && !completion->drafts.empty()) {
      const int accepted = speculator_->verify(*completion, own);
      own = own.first(1 + accepted);
      totals_.draft_tokens += std::ssize(completion->drafts);
      totals_.accepted_tokens += accepted;
    }
    if (std::ranges::count(own, kernels::kNoToken, &TokenLogprobs::token) > 0) {
      cache_.discard(*completion);
      if (retry(*completion, positions.begin)) continue;
    }
    const bool scored_prompt = completion->scores_prompt();
    const std::size_t earlier = updates.size();
    completion->record(positions.begin, own, updates);
    if (updates.size() == earlier) continue;
    const Update& last = updates.back();
    if (scored_prompt) start(key_of(*completion, 1), false);
    if (positions.end <= completion->request().prompt_length()) {
      totals_.prompt_tokens += completion->request().prompt_length();
      totals_.cached_tokens += last.cached_tokens;
    }
    if (last.token) totals_.generated_tokens += static_cast<int>(updates.size() - earlier);
    if (last.finish_reason) ended_.insert(key_of(*completion));
  }
  ++totals_.steps;
  return updates;
}

/// A value that overflows makes NaN of the earlier tokens of its chunk too, since attention
/// multiplies it by 0. So a failure may be the fault of a draft, or of whoever filled a
/// borrowed page, and counts only if it recurs without either.
bool StepLoop::retry(Completion& completion, int position) {
  if (!completion.has_borrowed && completion.drafts.empty()) return false;
  stop(completion);
  completion.drafts.clear();
  completion.drafting = {};
  completion.drafting.is_allowed = false;
  completion.has_borrowed = completion.may_borrow = false;
  completion.rewind(position);
  if (completion.generated.empty()) completion.reused = 0;
  scheduler_.add(completion);
  return true;
}

/// Takes a completion out of the scheduler, and out of the steps that are running.
void StepLoop::stop(Completion& completion) {
  if (!completion.drafts.empty()) cache_.abandon_state(completion);
  scheduler_.remove(completion);
  if (completion.reused < 0) return;  // It was never admitted.
  for (Step& step : launched_) {
    const auto asked = std::ranges::find(step.asked, &completion, &Asked::completion);
    if (asked != step.asked.end()) asked->completion = nullptr;
  }
}

void StepLoop::drop_ended() {
  for (const Key& key : ended_) {
    Completion& completion = completions_.at(key);
    if (completion.scores_prompt()) start(key_of(completion, 1), true);
    stop(completion);
    completions_.erase(key);
  }
  ended_.clear();
}

}  // namespace fulmen::engine
