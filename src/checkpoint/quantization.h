// What a checkpoint's settings say of its quantisation.
//
// They only decide whether Fulmen knows the scheme. Which layers are quantised, and in which of the
// known ways, shows in their tensors.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "checkpoint/json.h"
#include "fulmen/weight.h"

namespace fulmen::checkpoint {

struct Quantization {
  /// Of the first group of layers, if there are several.
  WeightFormat format = WeightFormat::kFp8;
  /// The longest run of a row that must stay on one rank.
  int block = 1;
  bool has_fp8 = format == WeightFormat::kFp8;  ///< In any group.
  /// Its authors left the inputs of some FP8 layers unrounded.
  bool weights_only = false;

  // For integers in groups, what their tensors don't show.
  enum class Method : std::uint8_t { kOther, kAwq, kGptq, kGptqV2 };
  Method method = Method::kOther;
  int group_size = 0;  ///< Of most layers; 0 is a whole row.
  /// Whether every such layer must have these tensors.
  bool has_zeros = false;
  bool has_group_indices = false;
};

/// From `quantization_config`, the older `compression_config`, or the file that ModelOpt,
/// AutoGPTQ or AutoAWQ puts beside config.json.
/// Throws for an unknown scheme.
std::optional<Quantization> read_quantization(const std::filesystem::path& folder,
                                              const Json& config);

}  // namespace fulmen::checkpoint
