// The step loop: schedule, run, record. The lock is not held while the model runs.
#include "fulmen/engine.h"

#include <exception>
#include <limits>
#include <mutex>
#include <random>
#include <set>

#include "engine/completion.h"
#include "engine/runner.h"
#include "engine/scheduler.h"
#include "engine/setup.h"

namespace fulmen {

using engine::Chunk;
using engine::Completion;

class Engine::State {
 public:
  State(const std::filesystem::path& folder, const EngineOptions& options)
      : setup_(engine::set_up(folder, options)),
        runner_(setup_.model, setup_.decoder, options.max_num_seqs, setup_.limits.max_logprobs,
                setup_.context),
        scheduler_(setup_.scheduler),
        seeds_(options.seed ? *options.seed : std::random_device()()) {}

  RequestId add(engine::Tokens prompt, const SamplingParams& params) {
    const auto request = std::make_shared<engine::Request>(
        engine::check_request(prompt, params, setup_.defaults, setup_.limits));
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    scheduler_.check_fits(request->cache_tokens());
    const std::uint64_t seed = params.seed ? *params.seed : seeds_();
    request->sampling.seed_low = static_cast<std::uint32_t>(seed);
    request->sampling.seed_high = static_cast<std::uint32_t>(seed >> 32);
    request->id = ++last_id_;
    for (int i = 0; i < params.n; ++i) {
      scheduler_.add(completions_.try_emplace({request->id, i}, request, i, prompt).first->second);
    }
    return request->id;
  }

  void cancel(RequestId request, std::optional<int> index) {
    const std::lock_guard lock(mutex_);
    const Key last{request, index.value_or(std::numeric_limits<int>::max())};
    for (auto entry = completions_.lower_bound({request, index.value_or(0)});
         entry != completions_.end() && entry->first <= last; ++entry) {
      ended_.insert(entry->first);
    }
    if (!is_running_) drop_ended();
  }

  std::vector<Update> step() {
    const std::lock_guard one_at_a_time(step_mutex_);
    std::unique_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    try {
      const std::vector<Chunk> chunks = scheduler_.schedule();
      if (chunks.empty()) return {};
      is_running_ = true;
      lock.unlock();
      std::vector<TokenLogprobs> answers = runner_.run(chunks, queries_of(chunks));
      lock.lock();
      is_running_ = false;
      return record(chunks, answers);
    } catch (...) {
      // The scheduler now counts on pages that were never filled.
      if (!lock.owns_lock()) lock.lock();
      failure_ = std::current_exception();
      throw;
    }
  }

  EngineStats stats() {
    const std::lock_guard lock(mutex_);
    EngineStats stats = totals_;
    stats.running = scheduler_.running();
    stats.waiting = scheduler_.waiting();
    stats.pages_in_use = scheduler_.pool().held();
    stats.preemptions = scheduler_.preemptions();
    return stats;
  }

  [[nodiscard]] const EngineInfo& info() const { return setup_.info; }

 private:
  using Key = std::pair<RequestId, int>;

  static Completion& owner_of(const Chunk& chunk) {
    return static_cast<Completion&>(*chunk.sequence);
  }

  static std::vector<engine::Query> queries_of(const std::vector<Chunk>& chunks) {
    std::vector<engine::Query> queries;
    int offset = 0;
    for (const Chunk& chunk : chunks) {
      owner_of(chunk).ask(chunk, offset, queries);
      offset += chunk.end - chunk.begin;
    }
    return queries;
  }

  std::vector<Update> record(const std::vector<Chunk>& chunks, std::span<TokenLogprobs> answers) {
    std::vector<Update> updates;
    for (const Chunk& chunk : chunks) {
      Completion& completion = owner_of(chunk);
      const bool is_first = completion.generated() == 0;
      const int count = completion.wanted_in(chunk);
      std::optional<Update> update = completion.record(answers.first(count));
      answers = answers.subspan(count);
      if (!update || ended_.contains({update->request, update->index})) continue;
      if (is_first) {
        totals_.prompt_tokens += completion.request().prompt_length;
        totals_.cached_tokens += update->cached_tokens;
      }
      if (update->token) ++totals_.generated_tokens;
      if (update->finish_reason) ended_.emplace(update->request, update->index);
      updates.push_back(*std::move(update));
    }
    drop_ended();
    ++totals_.steps;
    return updates;
  }

  void drop_ended() {
    for (const Key& key : ended_) {
      scheduler_.remove(completions_.at(key));
      completions_.erase(key);
    }
    ended_.clear();
  }

  const engine::Setup setup_;

  std::mutex step_mutex_;
  engine::Runner runner_;

  std::mutex mutex_;  ///< Guards all below.
  engine::Scheduler scheduler_;
  std::map<Key, Completion> completions_;
  std::set<Key> ended_;  ///< Finished or cancelled, but perhaps part of the running step.
  bool is_running_ = false;
  std::exception_ptr failure_;
  RequestId last_id_ = 0;
  std::mt19937_64 seeds_;
  EngineStats totals_;
};

Engine::Engine(const std::filesystem::path& folder, const EngineOptions& options)
    : state_(std::make_unique<State>(folder, options)) {}

Engine::~Engine() = default;

RequestId Engine::add(std::span<const std::int32_t> prompt, const SamplingParams& params) {
  return state_->add(prompt, params);
}

void Engine::cancel(RequestId request, std::optional<int> index) { state_->cancel(request, index); }

std::vector<Update> Engine::step() { return state_->step(); }

bool Engine::has_work() const {
  const EngineStats now = stats();
  return now.running + now.waiting > 0;
}

EngineStats Engine::stats() const { return state_->stats(); }

const EngineInfo& Engine::info() const { return state_->info(); }

}  // namespace fulmen
