// What a checkpoint's settings say of its quantisation.
//
// They only decide whether Fulmen knows the scheme. Which layers are quantised, and in which of the
// known ways, shows in their tensors.
#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/json.h"
#include "fulmen/weight.h"

namespace fulmen::checkpoint {

struct Quantization {
  /// Of the first group of layers, if there are several.
  WeightFormat format = WeightFormat::kFp8;
  /// The longest run of a row that has one scale, unless that is the whole row.
  int block = 1;
  /// Its authors left the inputs of some FP8 layers unrounded.
  bool weights_only = false;
};

/// From `quantization_config`, the older `compression_config`, or ModelOpt's hf_quant_config.json.
/// Throws for an unknown scheme.
std::optional<Quantization> read_quantization(const std::filesystem::path& folder,
                                              const Json& config);

}  // namespace fulmen::checkpoint
