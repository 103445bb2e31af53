// Loads a checkpoint, and settles what the options leave open: device, dtype, context and cache.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "engine/kv_cache/layout.h"
#include "engine/lora/adapter.h"
#include "engine/requests/generation_config.h"
#include "engine/requests/request.h"
#include "engine/runner/model_memory.h"
#include "engine/speculative/speculation.h"
#include "fulmen/engine.h"
#include "models/model.h"
#include "runtime/queue.h"

namespace fulmen::engine {

struct Setup {
  std::shared_ptr<Ranks> ranks;  ///< Null for a single one.
  std::unique_ptr<distributed::Collectives> collectives;
  std::unique_ptr<checkpoint::Parameters> parameters;
  std::optional<Speculation> speculation;
  std::unique_ptr<runtime::Queue> queue;  ///< After those, so that it ends before them.
  models::ModelPtr model;
  /// Builds the model again, for parameters that have moved or have new constants.
  std::function<void(Setup&)> rebuild;
  /// Throws if the config.json in a folder of new weights describes another computation.
  std::function<void(const std::filesystem::path&)> check_config;
  std::shared_ptr<const LoraPlan> lora;  ///< Null without `enable_lora`.
  GenerationConfig defaults;
  layers::PassOptions pass;
  int max_tokens = 0;  ///< In one step.
  int max_tokens_beside_decodes = 0;
  int max_sequences = 0;   ///< In one step.
  int max_logit_rows = 0;  ///< In one call of the head.
  MemoryPlan memory;
  CacheLayout cache;
  RequestLimits limits;
  EngineInfo info;
  bool runs_ahead = false;

  /// Null if there is no drafter with weights.
  [[nodiscard]] checkpoint::Parameters* drafter_parameters() const {
    return speculation ? speculation->parameters.get() : nullptr;
  }
};

Setup set_up(const std::filesystem::path& folder, EngineOptions options);

}  // namespace fulmen::engine
