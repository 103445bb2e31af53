#include "models/drafters/config.h"

#include <algorithm>
#include <cctype>
#include <system_error>

#include "checkpoint/mapped_file.h"
#include "models/drafters/standalone.h"

namespace fulmen::models {
namespace {

namespace fs = std::filesystem;

/// The first of `architectures`, in lower case.
std::string architecture_of(const Json& config) {
  const std::optional<Json> list = config.find("architectures");
  std::string name = list && !list->items().empty() ? list->items()[0].text() : "";
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

std::optional<std::string> method_of(const Json& config) {
  if (const std::optional<Json> type = config.find("speculators_model_type"))
    return type->one_of({"eagle3", "dflash", "dflash2"}) == "eagle3" ? "eagle3" : "dflash";
  const std::string architecture = architecture_of(config);
  const auto names = [&](const char* word) { return architecture.find(word) != std::string::npos; };
  if (names("dspark") || (names("eagle") && !names("eagle3")))
    config.at("architectures").items()[0].reject("an EAGLE-3, DFlash or DFlash2 drafter");
  if (names("dflash") || config.find("dflash_config")) return "dflash";
  if (names("eagle3") || config.find("eagle_config") || config.find("draft_vocab_size"))
    return "eagle3";
  return std::nullopt;
}

/// The settings of either layout, as members of one object.
Json flattened(Json config) {
  if (const std::optional<Json> layers = config.find("transformer_layer_config"))
    config = config.with_overrides(*layers);
  for (const char* key : {"eagle_config", "dflash_config"}) {
    if (const std::optional<Json> own = config.find(key)) config = config.with_overrides(*own);
  }
  if (config.at("model_type").one_of({"llama", "qwen3"}) == "llama") return config;
  return config.with_defaults(Json::parse(R"({"head_dim": 128})", "transformers' defaults"));
}

/// The advice for a language model's pickles would turn a drafter into something else.
void check_no_pickles(const fs::path& folder) {
  if (checkpoint::is_file(folder / "pytorch_model.bin") &&
      !checkpoint::is_file(folder / "model.safetensors")) {
    refuse(folder.string(),
           " has only pickled weights (pytorch_model.bin), which can run code when read. If you "
           "trust them, convert them there: safetensors.torch.save_file("
           "torch.load(\"pytorch_model.bin\", map_location=\"cpu\"), \"model.safetensors\")");
  }
  if (const fs::path mask = folder / "mask_embedding.pt"; checkpoint::is_file(mask)) {
    refuse(mask.string(),
           " would be left out; expected a drafter that takes its mask token from "
           "the embedding");
  }
}

}  // namespace

std::optional<std::string> drafter_method(const fs::path& folder) {
  return method_of(Json::read(folder / "config.json"));
}

DrafterConfig::DrafterConfig(std::string_view method, const fs::path& folder,
                             const ModelConfig& target)
    : settings_(Json::read(folder / "config.json")),
      layers_(settings_),
      is_standalone_(method != "mtp") {
  const std::optional<std::string> found = method_of(settings_);
  if (method != found.value_or("mtp")) {
    refuse("the method is \"", method, "\", but ", folder.string(), " holds ",
           found ? "a drafter of another kind" : "a plain language model", "; expected \"",
           found.value_or(R"(draft_model" or "mtp)"), "\"");
  }
  if (is_standalone_) {
    check_no_pickles(folder);
    layers_ = flattened(settings_);
    build_ = method == "eagle3" ? eagle3 : dflash;
    return;
  }
  std::error_code ignored;
  const ModelConfig own =
      fs::equivalent(folder, target.folder(), ignored) ? target : ModelConfig(folder, "");
  settings_ = own.settings();
  layers_ = own.text();
  build_ = own.family().build_mtp;
  if (build_ == nullptr) {
    settings_.at("model_type")
        .reject(
            "a model with an MTP head, for the method \"mtp\": Qwen3.5, Qwen3-Next, "
            "DeepSeek-V3, or GLM with experts");
  }
}

DrafterPtr DrafterConfig::build(Builder& builder, const Model& target) const {
  DrafterPtr drafter = build_(layers_, builder, target);
  if (is_standalone_) check_all_read(builder);
  return drafter;
}

}  // namespace fulmen::models
