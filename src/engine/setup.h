// Loads a checkpoint, and settles what the options leave open: device, dtype, context and cache.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/generation_config.h"
#include "engine/request.h"
#include "engine/scheduler.h"
#include "fulmen/engine.h"
#include "models/decoder.h"
#include "models/model.h"
#include "models/weights.h"

namespace fulmen::engine {

struct Setup {
  std::unique_ptr<models::Weights> weights;
  models::Model model;
  checkpoint::GenerationConfig defaults;
  Context context;
  models::DecoderOptions decoder;
  SchedulerOptions scheduler;
  RequestLimits limits;
  EngineInfo info;
};

Setup set_up(const std::filesystem::path& folder, const EngineOptions& options);

}  // namespace fulmen::engine
