// Loads a checkpoint, and settles what the options leave open: device, dtype, context and cache.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/generation_config.h"
#include "engine/kv_cache/layout.h"
#include "engine/request.h"
#include "fulmen/engine.h"
#include "models/decoder.h"
#include "models/model.h"
#include "models/weights.h"
#include "runtime/queue.h"

namespace fulmen::engine {

struct Setup {
  std::shared_ptr<Ranks> ranks;  ///< Null for a single one.
  std::unique_ptr<distributed::Collectives> collectives;
  std::unique_ptr<models::Weights> weights;
  std::unique_ptr<runtime::Queue> queue;  ///< After those, so that it ends before them.
  models::Model model;
  checkpoint::GenerationConfig defaults;
  models::DecoderOptions decoder;
  CacheLayout cache;
  RequestLimits limits;
  EngineInfo info;
  bool runs_ahead = false;
};

Setup set_up(const std::filesystem::path& folder, const EngineOptions& options);

}  // namespace fulmen::engine
