#include "engine/request.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/checks.h"

namespace fulmen::engine {
namespace {

constexpr int kLargestInt = std::numeric_limits<int>::max();
constexpr int kMostCompletions = 1 << 14;

void check_token(const char* name, std::int32_t token, const RequestLimits& limits) {
  if (token >= 0 && token < limits.vocabulary) return;
  refuse(name, " has the token ", token, "; expected 0 to ", limits.vocabulary - 1,
         ", the model's vocabulary");
}

void check_prompt(Tokens prompt, bool generates, const RequestLimits& limits) {
  if (prompt.empty()) refuse("prompt is empty; expected at least one token");
  if (std::ssize(prompt) > limits.context - (generates ? 1 : 0)) {
    refuse("prompt has ", prompt.size(), " tokens; the model's context is ", limits.context,
           generates ? ", and must hold the completion too" : "");
  }
  for (const std::int32_t token : prompt) check_token("prompt", token, limits);
}

int logprob_count(const char* name, std::optional<int> count, const RequestLimits& limits) {
  return count ? checked(name, *count, 0, limits.max_logprobs) : -1;
}

float finite(const char* name, float value, bool is_allowed, const char* allowed) {
  if (!std::isfinite(value) || !is_allowed) refuse(name, " is ", value, "; expected ", allowed);
  return value;
}

kernels::SamplingRow sampling_of(const SamplingParams& params,
                                 const checkpoint::GenerationConfig& defaults,
                                 const RequestLimits& limits) {
  const float temperature = params.temperature.value_or(defaults.temperature);
  const float repetition = params.repetition_penalty.value_or(defaults.repetition_penalty);
  return {
      .top_logprobs = logprob_count("logprobs", params.logprobs, limits),
      .temperature = finite("temperature", temperature, temperature >= 0, "0 or a positive number"),
      .top_k = checked("top_k", params.top_k.value_or(defaults.top_k), -1, kLargestInt),
      .top_p = checked("top_p", params.top_p.value_or(defaults.top_p), 0.0F, 1.0F),
      .min_p = checked("min_p", params.min_p.value_or(defaults.min_p), 0.0F, 1.0F),
      .repetition_penalty =
          finite("repetition_penalty", repetition, repetition > 0, "a positive number"),
      .frequency_penalty = checked("frequency_penalty", params.frequency_penalty, -2.0F, 2.0F),
      .presence_penalty = checked("presence_penalty", params.presence_penalty, -2.0F, 2.0F)};
}

void set_lengths(const SamplingParams& params, const RequestLimits& limits, Request& request) {
  const int room = limits.context - request.prompt_length;
  request.min_tokens =
      checked("min_tokens", params.min_tokens, 0, params.max_tokens.value_or(room));
  const std::int64_t cache_room = limits.cache_tokens - request.prompt_length + 1;
  const auto usual = std::max<std::int64_t>({cache_room, request.min_tokens, 1});
  request.max_tokens = static_cast<int>(
      std::min<std::int64_t>(params.max_tokens ? *params.max_tokens : usual, room));
}

}  // namespace

Mask check_mask(std::span<const std::uint32_t> words, const RequestLimits& limits) {
  if (words.empty()) return nullptr;
  const int expected = kernels::mask_words(limits.vocabulary);
  if (std::ssize(words) != expected) {
    refuse("allowed_tokens has ", words.size(), " words of 32 bits; expected ", expected,
           ", for the model's ", limits.vocabulary, " tokens");
  }
  return std::make_shared<std::vector<std::uint32_t>>(words.begin(), words.end());
}

Request check_request(Tokens prompt, const SamplingParams& params,
                      const checkpoint::GenerationConfig& defaults, const RequestLimits& limits) {
  checked("n", params.n, 1, kMostCompletions);
  check_prompt(prompt, checked("max_tokens", params.max_tokens.value_or(1), 0, kLargestInt) > 0,
               limits);
  Request request;
  request.prompt_length = static_cast<int>(prompt.size());
  set_lengths(params, limits, request);
  request.sampling = sampling_of(params, defaults, limits);
  request.prompt_logprobs = logprob_count("prompt_logprobs", params.prompt_logprobs, limits);

  for (const auto& [token, bias] : params.logit_bias) {
    check_token("logit_bias", token, limits);
    if (std::isnan(bias) || (std::isinf(bias) && bias > 0)) {
      refuse("logit_bias[", token, "] is ", bias, "; expected a finite number or -inf");
    }
  }
  request.logit_bias = params.logit_bias;
  request.first_mask = check_mask(params.allowed_tokens, limits);

  std::vector<std::int32_t>& stops = request.stop_tokens = params.stop_token_ids;
  for (const std::int32_t token : stops) check_token("stop_token_ids", token, limits);
  if (!params.ignore_eos) {
    stops.insert(stops.end(), defaults.eos_tokens.begin(), defaults.eos_tokens.end());
  }
  std::ranges::sort(stops);
  return request;
}

}  // namespace fulmen::engine
