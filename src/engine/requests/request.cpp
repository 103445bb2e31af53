#include "engine/requests/request.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>

#include "engine/checks.h"
#include "engine/lora/adapter.h"

namespace fulmen::engine {
namespace {

constexpr int kLargestInt = std::numeric_limits<int>::max();
constexpr int kMostCompletions = 1 << 14;
/// Each step may have to compare so many tokens, for each completion.
constexpr std::size_t kMostBadTokens = 1 << 14;
constexpr std::size_t kLongestMarker = 64;
/// The prefix cache may keep a salt for each of its pages.
constexpr std::size_t kLongestSalt = 1 << 12;

void check_tokens(const char* name, Tokens tokens, const RequestLimits& limits) {
  for (const std::int32_t token : tokens) {
    if (token >= 0 && token < limits.vocabulary) continue;
    refuse(name, " has the token ", token, "; expected 0 to ", limits.vocabulary - 1,
           ", the model's vocabulary");
  }
}

void check_prompt(Tokens prompt, bool generates, const RequestLimits& limits) {
  if (prompt.empty()) refuse("prompt is empty; expected at least one token");
  if (std::ssize(prompt) > limits.context - (generates ? 1 : 0)) {
    refuse("prompt has ", prompt.size(), " tokens; the model's context is ", limits.context,
           generates ? ", and must hold the completion too" : "");
  }
  check_tokens("prompt", prompt, limits);
}

int logprob_count(const char* name, std::optional<int> count, const RequestLimits& limits) {
  return count ? checked(name, *count, 0, limits.max_logprobs) : -1;
}

float finite(const char* name, float value, bool is_allowed, const char* allowed) {
  if (!std::isfinite(value) || !is_allowed) refuse(name, " is ", value, "; expected ", allowed);
  return value;
}

kernels::SamplingRow sampling_of(const SamplingParams& params, const GenerationConfig& defaults,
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

/// A max_length that the prompt has already reached is no limit, as in vLLM.
int max_tokens_of(int prompt_length, const SamplingParams& params, const GenerationConfig& defaults,
                  const RequestLimits& limits) {
  const int room = limits.context - prompt_length;
  checked("min_tokens", params.min_tokens, 0, params.max_tokens.value_or(room));
  std::int64_t usual = limits.cache_tokens - prompt_length + 1;
  if (defaults.max_new_tokens) {
    usual = std::min<std::int64_t>(usual, *defaults.max_new_tokens);
  } else if (defaults.max_length && *defaults.max_length > prompt_length) {
    usual = std::min<std::int64_t>(usual, *defaults.max_length - prompt_length);
  }
  usual = std::max<std::int64_t>({usual, params.min_tokens, 1});
  const auto most = static_cast<int>(
      std::min<std::int64_t>(params.max_tokens ? *params.max_tokens : usual, room));

  // The last token that is generated never enters the cache.
  if (const int needed = prompt_length + std::max(most - 1, 0); needed > limits.cache_tokens) {
    refuse("the request needs ", needed, " tokens in the key/value cache, which holds ",
           limits.cache_tokens, "; shorten the prompt, lower max_tokens or enlarge the cache");
  }
  return most;
}

std::vector<std::int32_t> stop_tokens_of(const SamplingParams& params,
                                         const GenerationConfig& defaults,
                                         const RequestLimits& limits) {
  check_tokens("stop_token_ids", params.stop_token_ids, limits);
  std::set<std::int32_t> stops(params.stop_token_ids.begin(), params.stop_token_ids.end());
  if (!params.ignore_eos) stops.insert(defaults.eos_tokens.begin(), defaults.eos_tokens.end());
  return {stops.begin(), stops.end()};
}

void add_own_biases(const SamplingParams& params, const RequestLimits& limits, LogitRules& rules) {
  for (const auto& [token, bias] : params.logit_bias) {
    check_tokens("logit_bias", std::array{token}, limits);
    if (std::isnan(bias) || (std::isinf(bias) && bias > 0)) {
      refuse("logit_bias[", token, "] is ", bias, "; expected a finite number or -inf");
    }
    rules.add_bias(std::array{token}, bias);
  }
  std::size_t tokens = 0;
  for (const std::vector<std::int32_t>& word : params.bad_words_ids) {
    if (word.empty()) refuse("bad_words_ids has an empty list; expected a token or more in each");
    tokens += word.size();
    if (tokens > kMostBadTokens) {
      refuse("bad_words_ids has too many tokens; expected at most ", kMostBadTokens, " in all");
    }
    check_tokens("bad_words_ids", word, limits);
    rules.add_bias(word, kBan);
  }
}

LogitRules rules_of(const Request& request, const SamplingParams& params,
                    const GenerationConfig& defaults, const RequestLimits& limits) {
  LogitRules rules;
  add_own_biases(params, limits, rules);
  for (const auto& [tokens, bias] : defaults.sequence_bias) rules.add_bias(tokens, bias);
  rules.ban_repeats(defaults.no_repeat_ngram_size);
  rules.ban_until(1, defaults.begin_suppress_tokens);
  if (params.min_tokens > 0) {
    rules.ban_until(params.min_tokens, request.stop_tokens);
  } else {
    const int to_min_length = defaults.min_length.value_or(0) - request.prompt_length();
    rules.ban_until(defaults.min_new_tokens.value_or(to_min_length), defaults.eos_tokens);
  }
  if (request.sampling.repetition_penalty != 1) rules.mark_prompt(request.prompt);
  rules.finish();
  return rules;
}

void check_thinking(const ThinkingBudget& thinking, const RequestLimits& limits) {
  checked("thinking_token_budget", thinking.tokens, 0, kLargestInt);
  for (const Tokens marker : {Tokens(thinking.start_token_ids), Tokens(thinking.end_token_ids)}) {
    checked<std::size_t>("the length of a thinking marker", marker.size(), 1, kLongestMarker);
    check_tokens("a thinking marker", marker, limits);
  }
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

std::vector<Mask> check_masks(std::span<const std::uint32_t> words, const RequestLimits& limits) {
  const std::size_t each = kernels::mask_words(limits.vocabulary);
  const std::size_t size = words.size() % each == 0 ? each : words.size();
  std::vector<Mask> masks;
  for (; !words.empty(); words = words.subspan(size))
    masks.push_back(check_mask(words.first(size), limits));
  return masks;
}

Request check_request(Tokens prompt, const SamplingParams& params, const GenerationConfig& defaults,
                      const RequestLimits& limits) {
  checked("n", params.n, 1, kMostCompletions);
  check_prompt(prompt, checked("max_tokens", params.max_tokens.value_or(1), 0, kLargestInt) > 0,
               limits);
  checked<std::size_t>("the length of cache_salt", params.cache_salt.size(), 0, kLongestSalt);
  if (params.thinking) check_thinking(*params.thinking, limits);
  if (params.lora != nullptr && params.lora->plan.get() != limits.lora) {
    refuse("lora is another engine's adapter; expected one from this engine's load_lora");
  }
  Request request;
  request.added = std::chrono::steady_clock::now();
  request.prompt.assign(prompt.begin(), prompt.end());
  request.adapter = params.lora;
  request.cache_salt = concat(params.lora != nullptr ? params.lora->id : 0, ":", params.cache_salt);
  request.priority = params.priority;
  request.stop_tokens = stop_tokens_of(params, defaults, limits);
  request.prompt_logprobs = logprob_count("prompt_logprobs", params.prompt_logprobs, limits);
  request.draft_logprobs = logprob_count("draft_logprobs", params.draft_logprobs, limits);
  request.sampling = sampling_of(params, defaults, limits);
  request.rules = rules_of(request, params, defaults, limits);
  request.first_mask = check_mask(params.allowed_tokens, limits);
  request.mask_updates = params.mask_updates;
  request.thinking = params.thinking;
  request.max_tokens = max_tokens_of(request.prompt_length(), params, defaults, limits);
  return request;
}

}  // namespace fulmen::engine
