// The public interface: checks requests, and lets threads take turns at the step loop and the
// upkeep.
#include "fulmen/engine.h"

#include <exception>
#include <mutex>
#include <random>

#include "core/text.h"
#include "engine/setup.h"
#include "engine/step_loop.h"
#include "engine/upkeep.h"

namespace fulmen {

class Engine::State {
 public:
  State(const std::filesystem::path& folder, const EngineOptions& options)
      : setup_(engine::set_up(folder, options)),
        logprobs_mode_(options.logprobs_mode),
        runner_(setup_, !options.enforce_eager),
        upkeep_(setup_, runner_),
        loop_(setup_, runner_, options) {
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
    loop_.add(request, params.n);
    return request->id;
  }

  void cancel(RequestId request, std::optional<int> index) {
    const std::lock_guard lock(mutex_);
    loop_.cancel(request, index);
  }

  void allow(RequestId request, int index, std::span<const std::uint32_t> words) {
    std::vector<engine::Mask> masks = engine::check_masks(words, setup_.limits);
    const std::lock_guard lock(mutex_);
    loop_.allow(request, index, std::move(masks));
  }

  void pause(RequestId request, int index) {
    const std::lock_guard lock(mutex_);
    loop_.pause(request, index);
  }

  void reset_prefix_cache() {
    const std::lock_guard lock(mutex_);
    loop_.reset_prefix_cache();
  }

  /// Calls `work` with the Upkeep, while no request is open and none can be added.
  template <typename Work>
  void change(const char* operation, const Work& work) {
    if (follows()) refuse(operation, " came to rank ", setup_.ranks->rank(), "; expected rank 0");
    std::unique_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (is_changing_) throw Error(Error::Kind::kDevice, concat(operation, ": ", obstacle_));
    if (const std::size_t open = loop_.open_completions(); open > 0) {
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
    loop_.reset_prefix_cache();
    if (fault) std::rethrow_exception(fault);
  }

  [[nodiscard]] bool is_sleeping() const { return upkeep_.is_sleeping(); }

  std::vector<Update> step() {
    const std::lock_guard one_at_a_time(step_mutex_);
    std::unique_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    try {
      return loop_.step(lock);
    } catch (...) {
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
    return loop_.stats();
  }

  [[nodiscard]] const EngineInfo& info() const { return setup_.info; }
  [[nodiscard]] const std::shared_ptr<const engine::LoraPlan>& lora() const { return setup_.lora; }

 private:
  [[nodiscard]] bool follows() const { return setup_.ranks && setup_.ranks->rank() > 0; }

  /// Without a seed of the engine's, each is drawn anew, so that forked processes differ.
  std::uint64_t next_seed() {
    return seeds_ ? (*seeds_)() : std::uniform_int_distribution<std::uint64_t>()(entropy_);
  }

  engine::Setup setup_;
  const LogprobsMode logprobs_mode_;

  std::mutex step_mutex_;
  engine::Runner runner_;
  engine::Upkeep upkeep_;

  std::mutex mutex_;  ///< Guards all below.
  engine::StepLoop loop_;
  std::exception_ptr failure_;
  bool is_changing_ = false;
  std::string obstacle_;  ///< Why no request can be added for now, if that is so.
  RequestId last_id_ = 0;
  std::optional<std::mt19937_64> seeds_;
  std::random_device entropy_;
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
