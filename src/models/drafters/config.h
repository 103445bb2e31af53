// Reads a drafter's config.json, and builds the drafter.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "models/drafters/drafter.h"
#include "models/registry.h"

namespace fulmen::models {

/// "eagle3" or "dflash", as the folder's config.json shows, and none for a plain language model.
/// Throws for a drafter of another kind.
std::optional<std::string> drafter_method(const std::filesystem::path& folder);

class DrafterConfig {
 public:
  /// `method` is "mtp", "eagle3" or "dflash". Throws if the folder holds something else.
  DrafterConfig(std::string_view method, const std::filesystem::path& folder,
                const ModelConfig& target);

  /// As in ModelConfig.
  [[nodiscard]] const Json& settings() const { return settings_; }

  /// Declares the drafter's parameters, and its caches after those that `builder` has. Throws if it
  /// doesn't fit the target, or has no place for a stored weight. It may borrow the target's
  /// memory.
  [[nodiscard]] DrafterPtr build(Builder& builder, const Model& target) const;

 private:
  Json settings_;
  Json layers_;  ///< What `build_` reads.
  DrafterPtr (*build_)(const Json& config, Builder& builder, const Model& target) = nullptr;
  bool is_standalone_;
};

}  // namespace fulmen::models
