// How a checkpoint's authors mean it to be sampled.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "checkpoint/json.h"
#include "fulmen/engine.h"

namespace fulmen::engine {

/// The members mean what they do to transformers. Every token is in the vocabulary.
struct GenerationConfig {
  std::vector<std::int32_t> eos_tokens;
  float temperature = 1.0F;  ///< 0 where do_sample is false.
  int top_k = 0;
  float top_p = 1.0F;
  float min_p = 0.0F;
  float repetition_penalty = 1.0F;
  int no_repeat_ngram_size = 0;

  std::optional<int> max_new_tokens;
  std::optional<int> max_length;
  std::optional<int> min_new_tokens;
  std::optional<int> min_length;

  /// With bad_words_ids and suppress_tokens, as biases of -inf.
  std::map<std::vector<std::int32_t>, float> sequence_bias;
  std::vector<std::int32_t> begin_suppress_tokens;
};

/// From the folder's generation_config.json, or without one from `config`, its config.json, whose
/// end tokens always count. Throws for a setting that would change the result and is not followed.
GenerationConfig read_generation_config(const std::filesystem::path& folder,
                                        const checkpoint::Json& config, int vocabulary,
                                        const EngineOptions& options);

}  // namespace fulmen::engine
