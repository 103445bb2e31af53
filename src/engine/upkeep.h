// What is done to a model between its requests: weight updates, sleep and waking.
//
// Sleep frees memory, and waking takes it again at other addresses. So the model is then built
// again over the new memory, and the graphs are dropped. An update leaves both as they are, unless
// it changes a number that launches take by value.
//
// With several ranks, the first tells the others each thing that it does, and sends them the
// tensors. A fault of any rank is a fault of all.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "checkpoint/updater.h"
#include "engine/runner/runner.h"
#include "engine/setup.h"
#include "fulmen/engine.h"

namespace fulmen::engine {

class Upkeep {
 public:
  /// Both must outlive it.
  Upkeep(Setup& setup, Runner& runner) : setup_(setup), runner_(runner) {}

  /// As the Engine's methods, on the first rank and while no step is being launched.
  void update(std::span<const NamedTensor> weights);
  void update(const std::filesystem::path& folder);
  void update(const WeightSource& source);
  void sleep(bool keeps_weights);
  void wake_up(MemoryParts parts);

  /// On another rank, after an interruption of its Runner: does one thing with the first.
  void follow();

  /// Why the model can't run. Empty if it can.
  [[nodiscard]] std::string obstacle() const;
  /// Any thread may call it.
  [[nodiscard]] bool is_sleeping() const { return weights_sleep_ || cache_sleeps_; }

 private:
  enum class Action : std::uint8_t {
    kWrite,
    kFinish,
    kAbandon,
    kOffload,
    kDiscard,
    kWakeWeights,
    kWakeCache,
  };

  /// For kWrite, the name and then the tensor's bytes follow it.
  struct Order {
    Action action;
    std::size_t name_size = 0;
    TensorView tensor = {};
  };

  checkpoint::Updater& updater();
  void check(const NamedTensor& weight);
  /// Ends the update that `write_all` makes, whether that throws or not.
  void run_update(const std::function<void()>& write_all);
  void rebuild();

  void lead(Action action, const NamedTensor& weight = {});
  void carry_out(const Order& order, std::string name);
  void write(std::string name, TensorView tensor);
  void release(bool keeps_weights);
  /// Runs `work` to its end on every rank, and throws on all if it did on any.
  void together(const std::function<void()>& work);

  Setup& setup_;
  Runner& runner_;
  std::optional<checkpoint::Updater> updater_;  ///< Made when it is first needed.
  std::atomic<bool> weights_sleep_ = false;
  std::atomic<bool> cache_sleeps_ = false;
};

}  // namespace fulmen::engine
