#include "checkpoint/peft.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <regex>
#include <utility>

#include "core/floats.h"

namespace fulmen::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMerge =
    "Merge it into the weights with PEFT's merge_and_unload(), and load those";

/// Settings that are followed, that only matter in training, or that choose modules, which the
/// tensors then tell. Any other must be off, so that one that PEFT adds later is never passed over.
constexpr std::string_view kHarmless[] = {"alpha_pattern",
                                          "auto_mapping",
                                          "base_model_name_or_path",
                                          "bias",
                                          "corda_config",
                                          "ensure_weight_tying",
                                          "eva_config",
                                          "exclude_modules",
                                          "fan_in_fan_out",
                                          "inference_mode",
                                          "init_lora_weights",
                                          "layers_pattern",
                                          "layers_to_transform",
                                          "loftq_config",
                                          "lora_alpha",
                                          "lora_dropout",
                                          "lora_ga_config",
                                          "megatron_config",
                                          "megatron_core",
                                          "peft_type",
                                          "peft_version",
                                          "qalora_group_size",
                                          "r",
                                          "rank_pattern",
                                          "revision",
                                          "runtime_config",
                                          "target_modules",
                                          "task_type",
                                          "use_rslora"};

void check_settings(const Json& settings) {
  settings.at("peft_type").one_of({"LORA"});
  if (const auto task = settings.find("task_type")) task->one_of({"CAUSAL_LM"});
  if (const auto bias = settings.find("bias"); bias && bias->text() != "none") {
    bias->reject(R"("none". )", kMerge);
  }
  if (const auto start = settings.find("init_lora_weights"); start && start->is_text()) {
    const std::array kKeepBase{"gaussian", "eva", "orthogonal"};
    if (std::ranges::count(kKeepBase, start->text()) == 0) {
      start->reject(R"("gaussian", "eva" or "orthogonal", as others may change the base weights. )",
                    "Save it with PEFT's path_initial_model_for_weight_conversion, or merge it");
    }
  }
  for (const auto& [key, value] : settings.members()) {
    if (std::ranges::count(kHarmless, key) == 0 && !value.is_off()) {
      value.reject("none, as only plain LoRA on linear layers is supported. ", kMerge);
    }
  }
}

Json read_settings(const fs::path& folder) {
  const fs::path path = folder / "adapter_config.json";
  if (!is_file(path)) {
    refuse(folder.string(), " has no adapter_config.json; expected an adapter as PEFT saves it");
  }
  Json settings = Json::read(path);
  check_settings(settings);
  return settings;
}

fs::path weights_file(const fs::path& folder) {
  fs::path path = folder / "adapter_model.safetensors";
  if (is_file(path)) return path;
  refuse(folder.string(), " has no adapter_model.safetensors",
         is_file(folder / "adapter_model.bin")
             ? ", only pickled weights, which can run code when read. If you trust them, load "
               "them with PEFT and call save_pretrained"
             : "; expected an adapter as PEFT saves it");
}

}  // namespace

/// A key of rank_pattern or alpha_pattern matches the end of a name, from a dot on.
struct PeftConfig::Pattern {
  std::regex names;
  Json value;

  static std::vector<Pattern> read(const std::optional<Json>& given) {
    std::vector<Pattern> patterns;
    if (!given) return patterns;
    for (const auto& [key, value] : given->members()) {
      try {
        patterns.push_back({std::regex(concat(R"((.*\.)?()", key, ")")), value});
      } catch (const std::regex_error&) {
        value.reject("a key that is a regular expression without Python's extensions");
      }
    }
    return patterns;
  }

  /// PEFT saves the keys sorted, and takes the first that matches.
  static Json find(const std::vector<Pattern>& patterns, const std::string& module,
                   const Json& otherwise) {
    const auto match = std::ranges::find_if(
        patterns, [&](const Pattern& each) { return std::regex_match(module, each.names); });
    return match != patterns.end() ? match->value : otherwise;
  }
};

PeftConfig::PeftConfig(const fs::path& folder)
    : settings_(read_settings(folder)),
      ranks_(Pattern::read(settings_.find("rank_pattern"))),
      alphas_(Pattern::read(settings_.find("alpha_pattern"))) {}

PeftConfig::~PeftConfig() = default;

int PeftConfig::rank_of(const std::string& module) const {
  return static_cast<int>(
      Pattern::find(ranks_, module, settings_.at("r")).integer(1, kLargestSize));
}

float PeftConfig::scale_of(const std::string& module) const {
  const double rank = rank_of(module);
  const double alpha = Pattern::find(alphas_, module, settings_.at("lora_alpha")).number();
  return static_cast<float>(alpha /
                            (settings_.boolean_or("use_rslora", false) ? std::sqrt(rank) : rank));
}

PeftWeights::PeftWeights(const fs::path& folder, const NamePrefixes& skipped)
    : file_(weights_file(folder)) {
  constexpr std::string_view kWrapper = "base_model.model.";
  constexpr std::string_view kA = ".lora_A.weight";
  constexpr std::string_view kB = ".lora_B.weight";
  constexpr std::size_t kLongestName = 1 << 10;  // Matching a pattern takes stack for each byte.
  const std::string file = weights_file(folder).string();
  const StoredTensors tensors = parse_safetensors(file_.bytes(), file);
  for (const auto& [name, tensor] : tensors) {
    const std::string whole = name.starts_with(kWrapper) ? name.substr(kWrapper.size()) : name;
    if (is_in_tower(whole) || skipped.matches(whole)) continue;
    if ((!whole.ends_with(kA) && !whole.ends_with(kB)) || name.size() > kLongestName) {
      refuse(file, " has the tensor ", name,
             "; expected only lora_A and lora_B of linear layers, and no embedding or head. ",
             kMerge);
    }
    if (!is_float(tensor.dtype)) {
      refuse(file, ": tensor ", name, " has dtype ", tensor.dtype_name,
             "; expected F32, F16 or BF16");
    }
    const std::string other =
        concat(name.substr(0, name.size() - kA.size()), whole.ends_with(kA) ? kB : kA);
    if (!tensors.contains(other)) refuse(file, ": tensor ", other, " is missing");
    if (whole.ends_with(kA)) {
      modules_.push_back({whole.substr(0, whole.size() - kA.size()), tensor, tensors.at(other)});
    }
  }
  if (modules_.empty()) refuse(file, " has nothing for the language model; expected LoRA weights");
}

}  // namespace fulmen::checkpoint
