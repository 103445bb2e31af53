// A request's options, checked and with every default filled in. Its completions share it.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/requests/generation_config.h"
#include "engine/requests/logit_rules.h"
#include "engine/step.h"
#include "fulmen/engine.h"
#include "kernels/params/sampling.h"

namespace fulmen::engine {

struct LoraPlan;

struct RequestLimits {
  int vocabulary = 0;
  int context = 0;
  std::int64_t cache_tokens = 0;  ///< Of one sequence.
  int max_logprobs = 0;
  const LoraPlan* lora = nullptr;
};

/// Throws unless it is empty or has the vocabulary's size.
Mask check_mask(std::span<const std::uint32_t> words, const RequestLimits& limits);
/// The same for any number of them.
std::vector<Mask> check_masks(std::span<const std::uint32_t> words, const RequestLimits& limits);

struct Request {
  RequestId id = 0;
  std::chrono::steady_clock::time_point added;
  std::vector<std::int32_t> prompt;
  std::shared_ptr<const LoraAdapter> adapter;
  std::string cache_salt;  ///< With the adapter's id.
  int priority = 0;

  int max_tokens = 0;
  std::vector<std::int32_t> stop_tokens;  ///< Sorted, with the model's end tokens.
  int prompt_logprobs = -1;               ///< As SamplingRow::top_logprobs.
  int draft_logprobs = -1;
  kernels::SamplingRow sampling;
  LogitRules rules;
  Mask first_mask;
  MaskUpdates mask_updates = MaskUpdates::kEachStep;
  std::optional<ThinkingBudget> thinking;

  [[nodiscard]] int prompt_length() const { return static_cast<int>(prompt.size()); }
};

/// Throws an Error that names the option at fault. Leaves the id and the seed to the caller.
Request check_request(Tokens prompt, const SamplingParams& params, const GenerationConfig& defaults,
                      const RequestLimits& limits);

}  // namespace fulmen::engine
