// A LoRA adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/names.h"
#include "checkpoint/safetensors.h"

namespace fulmen::checkpoint {

class PeftConfig {
 public:
  /// Throws for every setting that makes the adapter anything but scale B A added to linear layers.
  explicit PeftConfig(const std::filesystem::path& folder);
  ~PeftConfig();
  PeftConfig(const PeftConfig&) = delete;
  PeftConfig& operator=(const PeftConfig&) = delete;

  /// `module` is its whole name in transformers' model.
  [[nodiscard]] int rank_of(const std::string& module) const;
  [[nodiscard]] float scale_of(const std::string& module) const;

 private:
  struct Pattern;

  Json settings_;
  std::vector<Pattern> ranks_, alphas_;
};

class PeftWeights {
 public:
  struct Module {
    std::string name;
    StoredTensor a, b;  ///< Floats, and valid while the PeftWeights live.
  };

  /// Throws for any tensor that is no A or B. Those of vision and audio towers and of `skipped`
  /// layers are left out, as the model leaves those out.
  PeftWeights(const std::filesystem::path& folder, const NamePrefixes& skipped);

  /// At least one.
  [[nodiscard]] const std::vector<Module>& modules() const { return modules_; }

 private:
  MappedFile file_;
  std::vector<Module> modules_;
};

}  // namespace fulmen::checkpoint
