// Settles a checkpoint's weight format between its files and the `quantization` option.
#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/json.h"
#include "checkpoint/parameters.h"

namespace fulmen::engine {

/// Sets how the weights are stored or rounded, and gives the format that they will have. Random
/// weights of a quantised checkpoint's shape are rounded to its format.
inline std::optional<WeightFormat> choose_quantization(const std::filesystem::path& folder,
                                                       const checkpoint::Json& config,
                                                       std::optional<WeightFormat> asked,
                                                       bool dummy_weights,
                                                       checkpoint::Parameters::Options& loading) {
  const std::optional<checkpoint::Quantization> stored =
      checkpoint::read_quantization(folder, config);
  if (stored && asked && stored->format != *asked) {
    refuse("quantization is \"", name_of(*asked), "\"; expected none or \"",
           name_of(stored->format), "\", which the checkpoint is in");
  }
  const std::optional<WeightFormat> format = stored ? stored->format : asked;
  loading.stored = dummy_weights ? std::nullopt : stored;
  loading.round_to = loading.stored ? std::nullopt : format;
  return format;
}

/// For new weights. GPTQ's two formats, for one, have tensors of the same names and shapes.
inline void check_same_quantization(const checkpoint::Quantization& own,
                                    const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "config.json";
  const auto other = checkpoint::read_quantization(folder, checkpoint::Json::read(file));
  if (!other || (other->method == own.method && other->group_size == own.group_size)) return;
  refuse(file.string(),
         ": quantization_config has another quant_method, checkpoint_format or "
         "group_size; expected those of the engine's checkpoint");
}

}  // namespace fulmen::engine
