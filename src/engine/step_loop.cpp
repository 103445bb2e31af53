#include "engine/step_loop.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/text.h"
#include "runtime/trace.h"

namespace fulmen::engine {

StepLoop::StepLoop(const Setup& setup, Runner& runner, const EngineOptions& options)
    : setup_(setup),
      runner_(runner),
      cache_({setup_.cache, setup_.info.pages, options.block_size, options.enable_prefix_caching,
              setup_.memory.state_slots, setup_.memory.draft_sequences}),
      scheduler_(cache_, {options.max_num_seqs, setup_.max_tokens,
                          setup_.lora ? setup_.lora->slots : 0, setup_.max_tokens_beside_decodes}) {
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

void StepLoop::allow(RequestId request, int index, std::vector<Mask> masks) {
  if (Completion* completion = find_masked({request, index})) {
    if (masks.empty()) refuse("allowed_tokens is empty; expected a mask");
    completion->allow(std::move(masks));
    completion->is_paused = false;
  }
}

void StepLoop::pause(RequestId request, int index) {
  if (Completion* completion = find_masked({request, index})) completion->is_paused = true;
}

std::vector<Update> StepLoop::step(Lock& lock) {
  if (launched_.empty()) launch(lock);
  if (launched_.empty()) return {};
  if (setup_.runs_ahead) run_ahead(lock);
  const bool awaits_drafter = launched_.front().awaits_drafter;
  lock.unlock();
  const Answers drafted = awaits_drafter ? runner_.collect() : Answers();
  Answers answers = runner_.collect();
  lock.lock();
  Step step = std::move(launched_.front());
  launched_.pop_front();
  std::vector<Update> updates = record(step, std::move(answers), drafted.queries);
  if (speculator_) speculator_->finish();
  for (Asked& asked : step.asked) {
    if (asked.completion != nullptr && ended_.contains(key_of(*asked.completion)))
      asked.completion = nullptr;
  }
  drop_ended();
  if (!speculator_ || !launched_.empty()) return updates;
  if (step.has_masks) {
    propose_for_masks(step, updates, lock);
  } else if (setup_.runs_ahead) {
    launch(lock);
  }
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
  if (entry->second.awaits_masks()) return &entry->second;
  if (entry->second.request().first_mask != nullptr)
    refuse("mask_updates was kNever when the request was added; expected another");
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
  is_launching_ = true;
  const bool may_draft = speculator_ && launched_.empty() && !speculator_->has_proposed();
  launch(chunks, may_draft && propose(chunks, false, lock), lock);
}

void StepLoop::launch(std::span<Chunk> chunks, bool awaits_drafter, Lock& lock) {
  Step& step = launched_.emplace_back();
  step.awaits_drafter = awaits_drafter;
  step.is_round = speculator_ && speculator_->plan(chunks);
  step.asked.reserve(chunks.size());
  std::vector<Query> queries;
  queries.reserve(chunks.size());
  for (int tokens = 0; const Chunk& chunk : chunks) {
    auto* completion = static_cast<Completion*>(chunk.sequence);
    step.asked.push_back({completion, completion->ask(chunk, tokens, queries),
                          chunk.drafts() > 0 ? -1 - completion->drafts.front() : -1});
    tokens += chunk.end - chunk.begin;
    step.has_masks = step.has_masks || completion->awaits_masks();
  }
  lock.unlock();
  runner_.launch(chunks, queries);
  lock.lock();
  for (const Chunk& chunk : chunks) chunk.sequence->drafts.clear();
  is_launching_ = false;
  drop_ended();
}

void StepLoop::run_ahead(Lock& lock) {
  const Step& running = launched_.front();
  if (running.is_round) return follow_round(running, lock);
  const auto is_in_prompt = [](const Asked& asked) {
    return asked.completion != nullptr && asked.positions.end < asked.completion->size();
  };
  if (speculator_ && std::ranges::none_of(running.asked, is_in_prompt) &&
      speculator_->would_draft(next_chunks(running))) {
    return;
  }
  if (expect_tokens(running)) launch(lock);
}

std::vector<Chunk> StepLoop::next_chunks(const Step& step) {
  std::vector<Chunk> chunks;
  for (const Asked& asked : step.asked) {
    if (Completion* completion = asked.completion)
      chunks.push_back({completion, completion->size() - 1, completion->size()});
  }
  return chunks;
}

bool StepLoop::is_settled(std::size_t sequences) {
  return std::cmp_equal(sequences, scheduler_.running()) &&
         (sequences == completions_.size() || scheduler_.is_full());
}

void StepLoop::follow_round(const Step& running, Lock& lock) {
  const runtime::TraceRange range("fulmen launch");
  std::vector<Chunk> chunks;
  for (int place = 0; place < std::ssize(running.asked); ++place) {
    Completion* completion = running.asked[place].completion;
    if (completion == nullptr) continue;
    const int drafts = running.asked[place].positions.size() - 1;
    const int next = completion->size();
    if (!completion->may_run_ahead(drafts, setup_.speculation->drafts) ||
        !cache_.reserve_ahead(*completion, next + 1 + drafts, 0)) {
      return;
    }
    chunks.push_back({completion, next, next + 1, {place, drafts}});
  }
  if (!is_settled(chunks.size())) return;
  for (int row = 0; const Asked& asked : running.asked) {
    if (asked.completion != nullptr) asked.completion->expect(row);
    row += asked.positions.size();
  }
  is_launching_ = true;
  const bool awaits_drafter = propose(chunks, false, lock);
  if (speculator_->has_proposed()) return launch(chunks, awaits_drafter, lock);
  for (const Chunk& chunk : chunks) chunk.sequence->generated.pop_back();
  is_launching_ = false;
  drop_ended();
}

bool StepLoop::propose(std::span<const Chunk> chunks, bool needs_drafts_known, Lock& lock) {
  DrafterWork work = speculator_->propose(chunks);
  if (work.catch_up.chunks.empty() && work.drafts.chunks.empty()) return false;
  const bool waits = !work.drafts.chunks.empty() && (needs_drafts_known || work.needs_drafts_known);
  work.drafts.is_collected = work.drafts.is_collected || waits;
  lock.unlock();
  for (const DraftStep* each : {&work.catch_up, &work.drafts}) {
    if (!each->chunks.empty()) runner_.launch(*each);
  }
  const Answers drafted = waits ? runner_.collect() : Answers();
  lock.lock();
  if (!waits) return work.drafts.is_collected;
  for (const Chunk& chunk : work.drafts.chunks)
    static_cast<Completion*>(chunk.sequence)->resolve_drafts(drafted.queries);
  return false;
}

/// Masks must cover the drafts, so these go out with the updates that the masks follow.
void StepLoop::propose_for_masks(const Step& step, std::span<Update> updates, Lock& lock) {
  const std::vector<Chunk> chunks = next_chunks(step);
  const auto is_computed = [](const Chunk& chunk) {
    return chunk.begin == chunk.sequence->allocation.computed;
  };
  if (!is_settled(chunks.size()) || !std::ranges::all_of(chunks, is_computed)) return;
  is_launching_ = true;
  propose(chunks, true, lock);
  for (auto update = updates.rbegin(); update != updates.rend(); ++update) {
    const Key key{update->request, update->index};
    const bool is_last =
        update == updates.rbegin() || key != Key{update[-1].request, update[-1].index};
    const auto entry = completions_.find(key);
    if (is_last && entry != completions_.end() && entry->second.awaits_masks())
      update->next_drafts = entry->second.drafts;
  }
  is_launching_ = false;
  drop_ended();
}

/// Gives stand-ins to all the sequences that go on after this step, or else to none.
bool StepLoop::expect_tokens(const Step& step) {
  const auto goes_on = [](const Asked& asked) {
    return asked.completion != nullptr && asked.completion->goes_on_after(asked.positions);
  };
  int rows = 0;
  for (const Asked& asked : step.asked) {
    rows += asked.positions.size();
    if (goes_on(asked) && asked.completion->needs_tokens(1)) return false;
  }
  if (rows > runner_.forwarded_rows()) return false;
  rows = 0;
  for (const Asked& asked : step.asked) {
    rows += asked.positions.size();
    if (goes_on(asked)) asked.completion->expect(rows - 1);
  }
  return true;
}

std::vector<Update> StepLoop::record(const Step& step, Answers answers,
                                     std::span<const TokenLogprobs> drafted) {
  const runtime::TraceRange range("fulmen record");
  std::vector<Update> updates;
  updates.reserve(answers.queries.size());
  int rows = 0;
  for (int place = 0; place < std::ssize(step.asked); ++place) {
    const auto& [completion, positions, first_draft] = step.asked[place];
    const int row = std::exchange(rows, rows + positions.size());
    if (completion == nullptr) continue;
    std::span own = std::span(answers.queries).subspan(row, positions.size());
    const Tokens drafts =
        step.is_round ? Tokens(answers.tokens).subspan(row + 1, own.size() - 1) : Tokens();
    const int accepted = step.is_round ? speculator_->verify(place, drafts, own) : 0;
    if (!drafts.empty()) {
      own = own.first(1 + accepted);
      totals_.draft_tokens += std::ssize(drafts);
      totals_.accepted_tokens += accepted;
      completion->note_drafts(drafts, drafted.empty() ? drafted : drafted.subspan(first_draft));
    }
    if (std::ranges::count(own, kernels::kNoToken, &TokenLogprobs::token) > 0) {
      cache_.discard(*completion);
      if (retry(*completion, positions.begin, !drafts.empty())) continue;
    }
    const bool scored_prompt = completion->scores_prompt();
    const std::size_t earlier = updates.size();
    completion->record(positions.begin, own, updates);
    if (step.is_round) speculator_->settle(place, *completion, positions.begin, accepted);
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
  if (!step.is_round || launched_.empty()) return updates;
  // The device has moved the next round on in the same way.
  for (auto& [completion, positions, first_draft] : launched_.front().asked) {
    if (completion != nullptr)
      positions = {completion->size() - 1, completion->size() - 1 + positions.size()};
  }
  return updates;
}

/// A value that overflows makes NaN of the earlier tokens of its chunk too, since attention
/// multiplies it by 0. So a failure may be the fault of a draft, or of whoever filled a
/// borrowed page, and counts only if it recurs without either.
bool StepLoop::retry(Completion& completion, int position, bool had_drafts) {
  if (!completion.has_borrowed && !had_drafts) return false;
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
