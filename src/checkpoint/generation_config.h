// How a checkpoint's authors mean it to be sampled.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "checkpoint/json.h"

namespace fulmen::checkpoint {

struct GenerationConfig {
  std::vector<std::int32_t> eos_tokens;
  float temperature = 1.0F;  ///< 0 where do_sample is false.
  int top_k = 0;
  float top_p = 1.0F;
  float min_p = 0.0F;
  float repetition_penalty = 1.0F;
};

/// From the folder's generation_config.json, if it has one. The end tokens of `config`, which is
/// its config.json, count too.
GenerationConfig read_generation_config(const std::filesystem::path& folder, const Json& config);

}  // namespace fulmen::checkpoint
