// Finds a checkpoint's family by its `model_type`, and builds its model.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/drafters/drafter.h"
#include "models/model.h"

namespace fulmen::models {

struct Family {
  std::string_view model_type;
  ModelPtr (*build)(const Json& config, Builder& builder);
  /// Members of a JSON object: what transformers assumes for the settings that config.json leaves
  /// out.
  std::string defaults = {};
  bool reads_per_layer_config = false;
  /// Builds the head for multi-token prediction, if its checkpoints have one.
  DrafterPtr (*build_mtp)(const Json& config, Builder& builder, const Model& target) = nullptr;
};

/// Each file of families has one of these.
std::vector<Family> deepseek_families();
std::vector<Family> gemma_families();
std::vector<Family> gemma4_families();
std::vector<Family> gpt_families();
std::vector<Family> gpt_oss_families();
std::vector<Family> llama_families();
std::vector<Family> mistral_families();
std::vector<Family> olmo_families();
std::vector<Family> qwen_families();
std::vector<Family> qwen3_5_families();

/// What a folder's small files say of its model.
class ModelConfig {
 public:
  /// `overrides` is empty, or a JSON object whose members replace those of config.json. Throws for
  /// a model that no family runs.
  ModelConfig(const std::filesystem::path& folder, std::string_view overrides);

  /// The settings of the checkpoint as a whole: its type, dtype, quantisation and end tokens.
  [[nodiscard]] const Json& settings() const { return settings_; }
  /// Those of the text model, with its family's defaults.
  [[nodiscard]] const Json& text() const { return text_; }
  [[nodiscard]] const Family& family() const { return family_; }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// Declares the model's parameters. Throws if it has no place for a weight that is stored in it.
  [[nodiscard]] ModelPtr build(Builder& builder) const;

  /// Throws, and names the setting, if the config.json in `folder` describes another computation.
  /// The same overrides apply to it.
  void check_same_model(const std::filesystem::path& folder,
                        std::optional<int> max_model_len) const;

 private:
  ModelConfig(const std::filesystem::path& folder, const Json& file, std::string_view overrides);
  /// What the family derives from the settings, a line for each value and each tensor's shape.
  [[nodiscard]] std::vector<std::string> describe(std::optional<int> max_model_len) const;
  /// The first thing in which `other` differs, as an error's text. Empty if there is none.
  [[nodiscard]] std::string difference(const ModelConfig& other,
                                       std::optional<int> max_model_len) const;
  void check_leftovers(const Builder& builder, const ModelShape& shape) const;

  std::filesystem::path folder_;
  std::string overrides_;
  Json file_;
  Json settings_;
  Json text_;
  bool is_multimodal_ = false;
  Family family_{};
};

}  // namespace fulmen::models
