// The step loop: schedule, launch, collect, record. The lock is not held while the model runs.
//
// To run ahead, a step is launched before the one before it is collected. Its sequences then end in
// stand-ins for the tokens that are still being chosen, which the device replaces by itself. A
// sequence that turns out to have stopped has cost one token too many. A step with drafts can't be
// run ahead of, as its lengths are open, so the next is launched as soon as it has been recorded.
#include "fulmen/engine.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <limits>
#include <mutex>
#include <random>
#include <set>

#include "engine/completion.h"
#include "engine/runner.h"
#include "engine/scheduler.h"
#include "engine/setup.h"
#include "engine/speculative/speculator.h"
#include "engine/upkeep.h"
#include "runtime/trace.h"

namespace fulmen {

using engine::Chunk;
using engine::Completion;

class Engine::State {
 public:
  State(const std::filesystem::path& folder, const EngineOptions& options)
      : setup_(engine::set_up(folder, options)),
        logprobs_mode_(options.logprobs_mode),
        runner_(setup_, !options.enforce_eager),
        upkeep_(setup_, runner_),
        cache_({setup_.cache, setup_.info.pages, options.block_size, options.enable_prefix_caching,
                setup_.memory.state_slots}),
        scheduler_(cache_, {options.max_num_seqs, options.max_num_batched_tokens,
                            setup_.lora ? setup_.lora->slots : 0}) {
    if (setup_.speculation) speculator_.emplace(setup_, cache_);
    if (options.seed) seeds_.emplace(*options.seed);
  }

  RequestId add(engine::Tokens prompt, const SamplingParams& params) {
    if (follows())
      refuse("a request came to rank ", setup_.ranks->rank(), "; expected it at rank 0");
    const auto request = std::make_shared<engine::Request>(
        engine::check_request(prompt, params, setup_.defaults, setup_.limits));
    request->sampling.scores_processed = logprobs_mode_ == LogprobsMode::kProcessed ? 1 : 0;
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (!obstacle_.empty()) throw Error(Error::Kind::kDevice, obstacle_);
    const std::uint64_t seed = params.seed ? *params.seed : next_seed();
    request->sampling.seed_low = static_cast<std::uint32_t>(seed);
    request->sampling.seed_high = static_cast<std::uint32_t>(seed >> 32);
    request->id = ++last_id_;
    for (int i = 0; i < params.n; ++i) {
      completions_.try_emplace({request->id, i}, request, i, ++arrivals_);
    }
    start({request->id, 0}, params.prompt_logprobs.has_value());
    return request->id;
  }

  void cancel(RequestId request, std::optional<int> index) {
    const std::lock_guard lock(mutex_);
    const Key last{request, index.value_or(std::numeric_limits<int>::max())};
    for (auto entry = completions_.lower_bound({request, index.value_or(0)});
         entry != completions_.end() && entry->first <= last; ++entry) {
      ended_.insert(entry->first);
    }
    if (!is_launching_) drop_ended();
  }

  void allow(RequestId request, int index, std::span<const std::uint32_t> words) {
    engine::Mask mask = engine::check_mask(words, setup_.limits);
    const std::lock_guard lock(mutex_);
    if (Completion* completion = find_masked({request, index})) {
      if (mask == nullptr) refuse("allowed_tokens is empty; expected a mask");
      completion->allow(std::move(mask));
      completion->is_paused = false;
    }
  }

  void pause(RequestId request, int index) {
    const std::lock_guard lock(mutex_);
    if (Completion* completion = find_masked({request, index})) completion->is_paused = true;
  }

  void reset_prefix_cache() {
    const std::lock_guard lock(mutex_);
    cache_.forget_prefixes();
  }

  /// Calls `work` with the Upkeep, while no request is open and none can be added.
  template <typename Work>
  void change(const char* operation, const Work& work) {
    if (follows()) refuse(operation, " came to rank ", setup_.ranks->rank(), "; expected rank 0");
    std::unique_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (is_changing_) throw Error(Error::Kind::kDevice, concat(operation, ": ", obstacle_));
    if (const std::size_t open = completions_.size() - ended_.size(); open > 0) {
      throw Error(Error::Kind::kDevice,
                  concat(operation, " came while ", open,
                         " completions are open; finish or cancel them first"));
    }
    is_changing_ = true;
    obstacle_ = concat("the engine is busy with ", operation);
    lock.unlock();
    const std::lock_guard one_at_a_time(step_mutex_);
    std::exception_ptr fault;
    try {
      work(upkeep_);
    } catch (...) {
      fault = std::current_exception();
    }
    lock.lock();
    is_changing_ = false;
    obstacle_ = upkeep_.obstacle();
    cache_.forget_prefixes();
    if (fault) std::rethrow_exception(fault);
  }

  [[nodiscard]] bool is_sleeping() const { return upkeep_.is_sleeping(); }

  std::vector<Update> step() {
    const std::lock_guard one_at_a_time(step_mutex_);
    std::unique_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    try {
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
    } catch (...) {
      // The scheduler now counts on pages that were never filled.
      if (!lock.owns_lock()) lock.lock();
      failure_ = std::current_exception();
      throw;
    }
  }

  void follow() {
    if (!follows()) refuse("follow was called on rank 0; expected it on the others");
    const std::lock_guard one_at_a_time(step_mutex_);
    while (runner_.follow()) upkeep_.follow();
  }

  EngineStats stats() {
    const std::lock_guard lock(mutex_);
    EngineStats stats = totals_;
    stats.running = scheduler_.running();
    stats.waiting = static_cast<int>(completions_.size()) - stats.running;
    stats.pages_in_use = kernels::ceil_div(cache_.held_pages(), setup_.cache.tables());
    stats.preemptions = scheduler_.preemptions();
    return stats;
  }

  [[nodiscard]] const EngineInfo& info() const { return setup_.info; }
  [[nodiscard]] const std::shared_ptr<const engine::LoraPlan>& lora() const { return setup_.lora; }

 private:
  using Key = std::pair<RequestId, int>;

  /// What a step asks for one completion.
  struct Asked {
    Completion* completion;  ///< Null if it no longer wants the answers.
    kernels::Range positions;
  };
  struct Step {
    std::vector<Asked> asked;
    int tokens = 0;
    bool has_masks = false;  ///< Their next ones come after its updates.
    bool has_drafts = false;
    bool awaits_drafter = false;
  };

  [[nodiscard]] bool follows() const { return setup_.ranks && setup_.ranks->rank() > 0; }

  static Key key_of(const Completion& completion, int after = 0) {
    return {completion.request().id, completion.index() + after};
  }

  /// Null if it has finished.
  Completion* find_masked(const Key& key) {
    const auto entry = completions_.find(key);
    if (entry == completions_.end()) return nullptr;
    if (entry->second.request().first_mask != nullptr) return &entry->second;
    refuse("allowed_tokens was empty when the request was added; expected a mask");
  }

  /// Without a seed of the engine's, each is drawn anew, so that forked processes differ.
  std::uint64_t next_seed() {
    return seeds_ ? (*seeds_)() : std::uniform_int_distribution<std::uint64_t>()(entropy_);
  }

  /// Queues a request's completions from `first` on. If the prompt is still to be scored, one does
  /// that alone. The others follow its first update, and find the prompt in the cache.
  void start(const Key& first, bool scores_prompt) {
    for (auto entry = completions_.lower_bound(first);
         entry != completions_.end() && entry->first.first == first.first; ++entry) {
      scheduler_.add(entry->second);
      if (scores_prompt) return entry->second.score_prompt();
    }
  }

  void launch(std::unique_lock<std::mutex>& lock) {
    const runtime::TraceRange range("fulmen launch");
    std::vector<Chunk> chunks = scheduler_.schedule();
    if (chunks.empty()) return;
    Step& step = launched_.emplace_back();
    step.asked.reserve(chunks.size());
    for (const Chunk& chunk : chunks)
      step.asked.push_back({static_cast<Completion*>(chunk.sequence), {}});
    is_launching_ = true;
    if (speculator_) launch_drafter(step, speculator_->plan(chunks, launched_.size() == 1), lock);

    std::vector<engine::Query> queries;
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

  static std::vector<Completion*> completions_of(const Step& step) {
    std::vector<Completion*> completions;
    for (const Asked& asked : step.asked) {
      if (asked.completion != nullptr) completions.push_back(asked.completion);
    }
    return completions;
  }

  [[nodiscard]] bool waits_to_draft() const {
    const Step& step = launched_.front();
    return speculator_ && (step.has_drafts || speculator_->would_draft(completions_of(step)));
  }

  void launch_drafter(Step& step, const engine::DrafterWork& work,
                      std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    for (const engine::DraftStep* each : {&work.catch_up, &work.drafts}) {
      if (!each->chunks.empty()) runner_.launch(*each);
    }
    lock.lock();
    step.awaits_drafter = !work.drafts.chunks.empty();
    if (work.needs_drafts_known) collect_drafts(step, lock);
  }

  void collect_drafts(Step& step, std::unique_lock<std::mutex>& lock) {
    if (!std::exchange(step.awaits_drafter, false)) return;
    lock.unlock();
    const std::vector<TokenLogprobs> drafted = runner_.collect();
    lock.lock();
    for (Completion* completion : completions_of(step))
      engine::Speculator::resolve(*completion, drafted);
  }

  void finish_round(const Step& step, std::unique_lock<std::mutex>& lock) {
    std::vector<Completion*> verified = completions_of(step);
    std::erase_if(verified,
                  [](const Completion* completion) { return completion->drafts.empty(); });
    const std::vector<std::vector<engine::Replay>> passes = speculator_->finish(verified);
    lock.unlock();
    for (const std::vector<engine::Replay>& pass : passes) runner_.launch(pass, step.tokens);
    lock.lock();
  }

  /// Gives stand-ins to all the sequences that go on after this step, or else to none.
  bool expect_tokens(const Step& step) {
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

  std::vector<Update> record(const Step& step, std::span<TokenLogprobs> answers) {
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
  bool retry(Completion& completion, int position) {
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
  void stop(Completion& completion) {
    if (!completion.drafts.empty()) cache_.abandon_state(completion);
    scheduler_.remove(completion);
    if (completion.reused < 0) return;  // It was never admitted.
    for (Step& step : launched_) {
      const auto asked = std::ranges::find(step.asked, &completion, &Asked::completion);
      if (asked != step.asked.end()) asked->completion = nullptr;
    }
  }

  void drop_ended() {
    for (const Key& key : ended_) {
      Completion& completion = completions_.at(key);
      if (completion.scores_prompt()) start(key_of(completion, 1), true);
      stop(completion);
      completions_.erase(key);
    }
    ended_.clear();
  }

  engine::Setup setup_;
  const LogprobsMode logprobs_mode_;

  std::mutex step_mutex_;
  engine::Runner runner_;
  engine::Upkeep upkeep_;
  std::deque<Step> launched_;  ///< And not yet collected.

  std::mutex mutex_;  ///< Guards all below.
  engine::KvCache cache_;
  engine::Scheduler scheduler_;
  std::optional<engine::Speculator> speculator_;
  std::map<Key, Completion> completions_;
  std::set<Key> ended_;  ///< Finished or cancelled, but perhaps still being read by a launch.
  std::int64_t launches_ = 0;
  bool is_launching_ = false;
  std::exception_ptr failure_;
  bool is_changing_ = false;
  std::string obstacle_;  ///< Why no request can be added for now, if that is so.
  RequestId last_id_ = 0;
  std::uint64_t arrivals_ = 0;
  std::optional<std::mt19937_64> seeds_;
  std::random_device entropy_;
  EngineStats totals_;
};

Engine::Engine(const std::filesystem::path& folder, const EngineOptions& options)
    : state_(std::make_unique<State>(folder, options)) {}

Engine::~Engine() = default;

std::shared_ptr<const LoraAdapter> Engine::load_lora(
    const std::filesystem::path& folder, const std::shared_ptr<const LoraAdapter>& known) const {
  return engine::read_adapter(folder, state_->lora(), known);
}

RequestId Engine::add(std::span<const std::int32_t> prompt, const SamplingParams& params) {
  return state_->add(prompt, params);
}

void Engine::cancel(RequestId request, std::optional<int> index) { state_->cancel(request, index); }

void Engine::allow(RequestId request, int index, std::span<const std::uint32_t> allowed_tokens) {
  state_->allow(request, index, allowed_tokens);
}

void Engine::pause(RequestId request, int index) { state_->pause(request, index); }

void Engine::reset_prefix_cache() { state_->reset_prefix_cache(); }

void Engine::update_weights(std::span<const NamedTensor> weights) {
  state_->change("update_weights", [&](engine::Upkeep& upkeep) { upkeep.update(weights); });
}

void Engine::update_weights(const std::filesystem::path& folder) {
  state_->change("update_weights", [&](engine::Upkeep& upkeep) { upkeep.update(folder); });
}

void Engine::update_weights(const WeightSource& source) {
  state_->change("update_weights", [&](engine::Upkeep& upkeep) { upkeep.update(source); });
}

void Engine::sleep(int level) {
  if (level != 1 && level != 2) refuse("level is ", level, "; expected 1 or 2");
  state_->change("sleep", [&](engine::Upkeep& upkeep) { upkeep.sleep(level == 1); });
}

void Engine::wake_up(MemoryParts parts) {
  if (!is_sleeping()) return;
  state_->change("wake_up", [&](engine::Upkeep& upkeep) { upkeep.wake_up(parts); });
}

bool Engine::is_sleeping() const { return state_->is_sleeping(); }

std::vector<Update> Engine::step() { return state_->step(); }

void Engine::follow() { state_->follow(); }

bool Engine::has_work() const {
  const EngineStats now = stats();
  return now.running + now.waiting > 0;
}

EngineStats Engine::stats() const { return state_->stats(); }

const EngineInfo& Engine::info() const { return state_->info(); }

}  // namespace fulmen
