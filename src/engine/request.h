// A request's options, checked and with every default filled in.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "checkpoint/generation_config.h"
#include "engine/page_pool.h"
#include "fulmen/engine.h"
#include "kernels/params/sampling.h"

namespace fulmen::engine {

struct RequestLimits {
  int vocabulary = 0;
  int context = 0;
  std::int64_t cache_tokens = 0;
  int max_logprobs = 0;
};

/// A bit for each token that may be chosen. Null allows all.
using Mask = std::shared_ptr<const std::vector<std::uint32_t>>;

/// Throws unless it is empty or has the vocabulary's size.
Mask check_mask(std::span<const std::uint32_t> words, const RequestLimits& limits);

struct Request {
  RequestId id = 0;
  int prompt_length = 0;
  int max_tokens = 0;
  int min_tokens = 0;
  int prompt_logprobs = -1;  ///< As SamplingRow::top_logprobs.
  kernels::SamplingRow sampling;
  std::map<std::int32_t, float> logit_bias;
  Mask first_mask;
  std::vector<std::int32_t> stop_tokens;  ///< Sorted, with the model's end tokens.

  /// The last token that is generated never enters the cache.
  [[nodiscard]] int cache_tokens() const {
    return prompt_length + (max_tokens > 0 ? max_tokens - 1 : 0);
  }
};

/// Throws an Error that names the option at fault. Leaves the id and the seed to the caller.
Request check_request(Tokens prompt, const SamplingParams& params,
                      const checkpoint::GenerationConfig& defaults, const RequestLimits& limits);

}  // namespace fulmen::engine
