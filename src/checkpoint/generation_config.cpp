#include "checkpoint/generation_config.h"

#include <algorithm>
#include <limits>

#include "checkpoint/mapped_file.h"

namespace fulmen::checkpoint {
namespace {

constexpr std::int32_t kLargest = std::numeric_limits<std::int32_t>::max();

void add_eos_tokens(const Json& settings, std::vector<std::int32_t>& tokens) {
  const std::optional<Json> given = settings.find("eos_token_id");
  if (!given) return;
  for (const Json& item : given->is_list() ? given->items() : std::vector{*given}) {
    const auto token =
        static_cast<std::int32_t>(item.integer(-1, kLargest));  // -1 stands for none.
    if (token >= 0 && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  }
}

void read_share(const Json& settings, const char* key, float& share) {
  const std::optional<Json> given = settings.find(key);
  if (!given) return;
  share = static_cast<float>(given->number());
  if (share < 0 || share > 1) given->reject("a number from 0 to 1");
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& folder, const Json& config) {
  GenerationConfig result;
  add_eos_tokens(config, result.eos_tokens);
  const std::filesystem::path path = folder / "generation_config.json";
  if (!is_file(path)) return result;

  const Json settings = Json::read(path);
  add_eos_tokens(settings, result.eos_tokens);
  if (const std::optional<Json> temperature = settings.find("temperature")) {
    result.temperature = static_cast<float>(temperature->number());
    if (result.temperature < 0) temperature->reject("0 or more");
  }
  if (!settings.boolean_or("do_sample", true)) result.temperature = 0;
  if (const std::optional<Json> top_k = settings.find("top_k")) {
    result.top_k = static_cast<int>(top_k->integer(-1, kLargest));
  }
  read_share(settings, "top_p", result.top_p);
  read_share(settings, "min_p", result.min_p);
  result.repetition_penalty = static_cast<float>(settings.positive_or("repetition_penalty", 1));
  return result;
}

}  // namespace fulmen::checkpoint
