#include "models/registry.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <string>

#include "checkpoint/mapped_file.h"
#include "core/warning.h"

namespace fulmen::models {
namespace {

namespace fs = std::filesystem;

/// A checkpoint that holds a text model beside others.
struct Multimodal {
  std::string_view model_type;
  std::string_view text_type;  ///< If `text_config` names none.
  bool is_tied;                ///< If config.json doesn't say.
};

constexpr auto kMultimodal = std::to_array<Multimodal>({
    {"gemma3", "gemma3_text", true},
    {"gemma4", "gemma4_text", true},
    {"gemma4_unified", "gemma4_unified_text", true},
    {"mistral3", "mistral", true},
    {"qwen3_5", "qwen3_5_text", false},
    {"qwen3_5_moe", "qwen3_5_moe_text", false},
});

Family family_of(const Json& type) {
  std::map<std::string_view, Family> known;
  for (const auto list :
       {deepseek_families, gemma_families, gemma4_families, gpt_families, gpt_oss_families,
        llama_families, mistral_families, olmo_families, qwen_families, qwen3_5_families}) {
    for (const Family& family : list()) known.emplace(family.model_type, family);
  }
  if (const auto found = known.find(type.text()); found != known.end()) return found->second;
  for (const Multimodal& whole : kMultimodal) known.try_emplace(whole.model_type);
  std::string names;
  for (const auto& entry : known) names += concat(names.empty() ? "" : ", ", entry.first);
  type.reject("one of ", names);
}

Json members(std::string_view text) {
  return Json::parse(concat("{", text, "}"), "transformers' defaults");
}

Json read_config(const fs::path& folder) {
  if (const fs::path adapter = folder / "adapter_config.json"; checkpoint::is_file(adapter)) {
    refuse(
        adapter.string(),
        " describes an adapter, which would be left out; expected a folder without one. Merge it "
        "into the weights with PEFT's merge_and_unload(), and save those in another folder");
  }
  return Json::read(folder / "config.json");
}

Json overridden(const Json& config, const Json& overrides) {
  // The older key would hide the newer.
  const Json cleared = members(overrides.find("rope_parameters") ? R"("rope_scaling": null)" : "");
  return config.with_overrides(cleared).with_overrides(overrides);
}

Json text_config(const Multimodal& whole, const Json& config, const Json& overrides) {
  const Json usual = members(concat(R"("model_type": ")", whole.text_type, "\""));
  return overridden(config.find("text_config").value_or(usual).with_defaults(usual),
                    overrides.find("text_config").value_or(members("")));
}

/// Settings that transformers follows in any family, and that make something else of a model.
void check_generates_text(const Json& config, const Family& family) {
  if (!config.boolean_or("is_causal", true)) config.at("is_causal").reject("true");
  if (const auto both_ways = config.find("use_bidirectional_attention")) {
    if (both_ways->is_text() ? both_ways->text() != "vision" : both_ways->boolean())
      both_ways->reject(R"(false or "vision")");
  }
  for (const char* key : {"add_cross_attention", "is_encoder_decoder"}) {
    if (config.boolean_or(key, false)) config.at(key).reject("false");
  }
  if (const auto layers = config.find("per_layer_config");
      layers && !layers->members().empty() && !family.reads_per_layer_config) {
    layers->reject("none");
  }
  if (const auto file = config.find("transformers_weights")) {
    file->one_of({"model.safetensors", "model.safetensors.index.json"});
  }
}

void check_architecture(const Json& config) {
  const std::optional<Json> list = config.find("architectures");
  const std::vector<Json> names = list ? list->items() : std::vector<Json>();
  const auto generates = [](const Json& name) {
    return std::ranges::any_of(std::array{"ForCausalLM", "LMHeadModel", "ForConditionalGeneration"},
                               [&](const char* end) { return name.text().ends_with(end); });
  };
  if (names.empty() || std::ranges::any_of(names, generates)) return;
  names[0].reject("a model that generates text, such as one whose name ends in ForCausalLM");
}

/// The head for multi-token prediction has a name of its own, or is stored as further layers.
void skip_mtp(checkpoint::Parameters& parameters, const Json& config, const ModelShape& shape) {
  parameters.skip("mtp.");
  const int count =
      config.count_or("num_nextn_predict_layers", config.count_or("num_mtp_layers", 0));
  for (int i = 0; i < std::min(count, kMostLayers); ++i)
    parameters.skip(concat("layers.", shape.layers + i, "."));
}

/// The first number in a tensor's name, or -1.
std::int64_t layer_of(const std::string& name) {
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    if (name[dot + 1] >= '0' && name[dot + 1] <= '9')
      return std::strtoll(&name[dot + 1], nullptr, 10);
  }
  return -1;
}

}  // namespace

ModelConfig::ModelConfig(const fs::path& folder, std::string_view overrides)
    : ModelConfig(folder, read_config(folder), overrides) {}

ModelConfig::ModelConfig(const fs::path& folder, const Json& file, std::string_view overrides)
    : folder_(folder), overrides_(overrides), file_(file), settings_(file), text_(file) {
  const Json given = Json::parse(overrides.empty() ? "{}" : overrides, "hf_overrides");
  text_ = settings_ = overridden(file, given);
  Json type = settings_.at("model_type");
  const auto* whole = std::ranges::find(kMultimodal, type.text(), &Multimodal::model_type);
  if (whole != kMultimodal.end()) {
    const Json own = text_config(*whole, file, given);
    is_multimodal_ = true;
    type = own.at("model_type");
    // The whole ties its embeddings whatever its text model says.
    const bool is_tied = settings_.boolean_or("tie_word_embeddings", whole->is_tied);
    text_ = overridden(own.with_overrides(members(is_tied ? R"("tie_word_embeddings": true)" : "")),
                       given);
    settings_ = settings_.with_defaults(own);
    // Only at the top of config.json does this list turn a Mistral into a Ministral.
    if (type.text() == "mistral") text_ = text_.with_overrides(members(R"("layer_types": null)"));
  }
  family_ = family_of(type);
  const Json defaults = members(family_.defaults);
  text_ = text_.with_defaults(defaults);
  // transformers reads null as the family's RoPE, where a user would mean the plain one.
  if (defaults.find("rope_parameters") && !layers::rope_settings(text_)) {
    refuse((folder / "config.json").string(), ": rope_parameters is null; expected an object, as ",
           family_.model_type, " has no plain RoPE by default");
  }
  check_architecture(settings_);
  check_generates_text(settings_, family_);
}

ModelPtr ModelConfig::build(Builder& builder) const {
  ModelPtr model = family_.build(text_, builder);
  skip_mtp(builder.parameters, text_, model->shape());
  check_leftovers(builder, model->shape());
  return model;
}

std::vector<std::string> ModelConfig::describe(std::optional<int> max_model_len) const {
  checkpoint::Parameters::Options options;
  options.is_dry = true;
  checkpoint::Parameters parameters(std::nullopt, options);
  Builder builder{parameters, {}, max_model_len};
  // The stored tensors decide whether the embeddings are tied, and an update checks those.
  family_.build(text_.with_overrides(members(R"("tie_word_embeddings": true)")), builder);
  for (const auto& [name, shape] : parameters.shapes()) {
    if (!shape.empty()) builder.note("tensor " + name, Extents(shape));
  }
  return std::move(builder.settings);
}

std::string ModelConfig::difference(const ModelConfig& other,
                                    std::optional<int> max_model_len) const {
  if (other.family_.build != family_.build) {
    return concat("model_type = ", other.family_.model_type, "; expected ", family_.model_type);
  }
  const std::vector<std::string> own = describe(max_model_len);
  const std::vector<std::string> others = other.describe(max_model_len);
  const auto [expected, came] = std::ranges::mismatch(own, others);
  if (expected == own.end() && came == others.end()) return {};
  return concat(came != others.end() ? *came : "fewer tensors", "; expected ",
                expected != own.end() ? *expected : "fewer tensors");
}

void ModelConfig::check_same_model(const fs::path& folder, std::optional<int> max_model_len) const {
  const ModelConfig other(folder, overrides_);
  const std::string found = difference(other, max_model_len);
  if (!found.empty() && !overrides_.empty()) {
    // A file that was saved again may spell a setting so that the overrides no longer reach it.
    try {
      const ModelConfig plain(folder_, file_, "");
      if (plain.difference({folder, other.file_, ""}, max_model_len).empty()) return;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a file is valid only with them.
    }
  }
  if (found.empty()) return;
  refuse((folder / "config.json").string(), " describes another model, with ", found,
         ", as the engine has. Only weights can be updated, so open a new engine for it");
}

/// A weight inside the model would change its results. Other heads and towers don't, and
/// config.json decides how many layers there are.
void ModelConfig::check_leftovers(const Builder& builder, const ModelShape& shape) const {
  std::vector<std::string> unread;
  for (const std::string& name : builder.parameters.leftovers()) {
    const bool is_inside = (name.starts_with(shape.root) && !checkpoint::is_in_tower(name)) ||
                           name.find("lm_head.") != std::string::npos;
    if (is_inside && layer_of(name) < shape.layers) {
      refuse("tensor ", name,
             " has no place in the model that config.json describes; expected only "
             "weights that the model uses");
    }
    if (is_inside || !is_multimodal_) unread.push_back(name);
  }
  if (unread.empty() || builder.shard.rank > 0) return;
  warn(concat("the model that config.json describes has no place for ", unread.size(),
              " of the stored tensors, such as ", unread.front()));
}

}  // namespace fulmen::models
