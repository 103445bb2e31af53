#include "engine/requests/generation_config.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "checkpoint/mapped_file.h"
#include "engine/requests/logit_rules.h"

namespace fulmen::engine {
namespace {

using checkpoint::Json;
using TokenList = std::vector<std::int32_t>;

constexpr std::int32_t kLargest = std::numeric_limits<std::int32_t>::max();

/// Settings of transformers that the engine lacks, with the number that turns each off, if any.
constexpr auto kUnsupported = std::to_array<std::pair<const char*, std::optional<double>>>({
    {"num_beams", 1},
    {"num_return_sequences", 1},
    {"penalty_alpha", 0},
    {"guidance_scale", 1},
    {"typical_p", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"encoder_repetition_penalty", 1},
    {"encoder_no_repeat_ngram_size", 0},
    {"top_h", {}},
    {"forced_bos_token_id", {}},
    {"forced_eos_token_id", {}},
    {"exponential_decay_length_penalty", {}},
    {"force_words_ids", {}},
    {"constraints", {}},
    {"dola_layers", {}},
    {"watermarking_config", {}},
    {"stop_strings", {}},
    {"max_time", {}},
});

std::optional<int> count_of(const Json& settings, const char* key, int least = 0) {
  const std::optional<Json> given = settings.find(key);
  if (!given) return std::nullopt;
  return static_cast<int>(given->integer(least, kLargest));
}

float share_of(const Json& settings, const char* key, float fallback) {
  const std::optional<Json> given = settings.find(key);
  if (!given) return fallback;
  if (given->number() < 0 || given->number() > 1) given->reject("a number from 0 to 1");
  return static_cast<float>(given->number());
}

std::vector<Json> items_of(const Json& settings, const char* key) {
  const std::optional<Json> given = settings.find(key);
  return given ? given->items() : std::vector<Json>();
}

void refuse_unsupported(const Json& settings) {
  const auto reject = [](const Json& given, const auto& off) {
    given.reject(off, R"(, as it is not supported: set that in override_generation_config, )",
                 R"(or ignore all these settings with generation_config="vllm")");
  };
  for (const auto& [key, off] : kUnsupported) {
    const std::optional<Json> given = settings.find(key);
    if (given && !off) reject(*given, "null");
    if (given && off && given->number() != *off) reject(*given, *off);
  }
  if (const auto heals = settings.find("token_healing"); heals && heals->boolean()) {
    reject(*heals, "false");
  }
}

/// One token or a list. -1 stands for none, and a token that the model lacks can never come.
void add_tokens(const std::optional<Json>& given, int vocabulary, TokenList& tokens) {
  if (!given) return;
  for (const Json& item : given->is_list() ? given->items() : std::vector{*given}) {
    const auto token = static_cast<std::int32_t>(item.integer(-1, kLargest));
    if (token >= 0 && token < vocabulary) tokens.push_back(token);
  }
}

TokenList sequence_of(const Json& given, int vocabulary) {
  TokenList tokens;
  for (const Json& item : given.items()) {
    tokens.push_back(static_cast<std::int32_t>(item.integer(0, vocabulary - 1)));
  }
  if (tokens.empty()) given.reject("at least one token");
  return tokens;
}

void read_sampling(const Json& settings, const Json& overrides, GenerationConfig& result) {
  if (const std::optional<Json> temperature = settings.find("temperature")) {
    result.temperature = static_cast<float>(temperature->number());
    if (result.temperature < 0) temperature->reject("0 or more");
  }
  // The user's temperature outranks the checkpoint's do_sample.
  const Json& decides = overrides.find("temperature") ? overrides : settings;
  if (!decides.boolean_or("do_sample", true)) result.temperature = 0;
  result.top_k = count_of(settings, "top_k", -1).value_or(0);
  result.top_p = share_of(settings, "top_p", 1);
  result.min_p = share_of(settings, "min_p", 0);
  result.repetition_penalty = static_cast<float>(settings.positive_or("repetition_penalty", 1));
}

void read_bans(const Json& settings, int vocabulary, GenerationConfig& result) {
  result.no_repeat_ngram_size = count_of(settings, "no_repeat_ngram_size").value_or(0);
  for (const Json& entry : items_of(settings, "sequence_bias")) {
    const std::vector<Json> pair = entry.items();
    if (pair.size() != 2) entry.reject("a list of tokens and a bias");
    result.sequence_bias[sequence_of(pair[0], vocabulary)] = static_cast<float>(pair[1].number());
  }
  for (const Json& entry : items_of(settings, "bad_words_ids")) {
    const TokenList word = sequence_of(entry, vocabulary);
    const bool is_end = word.size() == 1 && std::ranges::count(result.eos_tokens, word[0]) > 0;
    if (!is_end) result.sequence_bias[word] = kBan;
  }
  TokenList suppressed;
  add_tokens(settings.find("suppress_tokens"), vocabulary, suppressed);
  for (const std::int32_t token : suppressed) result.sequence_bias[{token}] = kBan;
  add_tokens(settings.find("begin_suppress_tokens"), vocabulary, result.begin_suppress_tokens);
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& folder, const Json& config,
                                        int vocabulary, const EngineOptions& options) {
  const std::filesystem::path path = folder / "generation_config.json";
  const std::string& text = options.override_generation_config;
  const Json overrides = Json::parse(text.empty() ? "{}" : text, "override_generation_config");
  const Json all =
      (checkpoint::is_file(path) ? Json::read(path) : config).with_overrides(overrides);

  TokenList ends;
  add_tokens(config.find("eos_token_id"), vocabulary, ends);
  add_tokens(all.find("eos_token_id"), vocabulary, ends);
  ends.insert(ends.end(), options.eos_token_ids.begin(), options.eos_token_ids.end());
  GenerationConfig result;
  for (const std::int32_t token : ends) {
    if (token < 0 || token >= vocabulary || std::ranges::count(result.eos_tokens, token) > 0)
      continue;
    result.eos_tokens.push_back(token);
  }

  const Json& settings = options.generation_config ? all : overrides;
  refuse_unsupported(settings);
  read_sampling(settings, overrides, result);
  read_bans(settings, vocabulary, result);
  result.max_new_tokens = count_of(settings, "max_new_tokens", 1);
  result.max_length = count_of(settings, "max_length");
  result.min_new_tokens = count_of(settings, "min_new_tokens");
  result.min_length = count_of(settings, "min_length");
  return result;
}

}  // namespace fulmen::engine
