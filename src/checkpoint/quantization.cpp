#include "checkpoint/quantization.h"

#include <algorithm>
#include <string>
#include <vector>

#include "checkpoint/mapped_file.h"

namespace fulmen::checkpoint {
namespace {

constexpr Quantization kFp8{WeightFormat::kFp8};
constexpr Quantization kBlockFp8{WeightFormat::kFp8, 128};
constexpr Quantization kMxfp4{WeightFormat::kMxfp4, 32};
constexpr Quantization kNvfp4{WeightFormat::kNvfp4, 16};

void check_number(const Json& setting, int expected) {
  if (setting.number() != expected) setting.reject(expected);
}

void check_block(const Json& sides) {
  if (sides.items().size() != 2) sides.reject("[128, 128]");
  for (const Json& side : sides.items()) check_number(side, kBlockFp8.block);
}

Quantization read_fp8(const Json& settings) {
  if (const auto format = settings.find("fmt")) format->one_of({"e4m3"});
  const std::optional<Json> block = settings.find("weight_block_size");
  if (block) check_block(*block);
  return block ? kBlockFp8 : kFp8;
}

Quantization read_modelopt(const Json& settings) {
  const std::string method =
      settings.at("quant_algo").one_of({"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4"});
  if (method != "NVFP4") return kFp8;
  if (const auto group = settings.find("group_size")) check_number(*group, kNvfp4.block);
  return kNvfp4;
}

/// The weights of one of compressed-tensors' groups.
Quantization read_group(const Json& weights) {
  if (!weights.boolean_or("symmetric", true)) weights.at("symmetric").reject("true");
  if (const auto order = weights.find("actorder")) order->one_of({"weight", "static"});
  const Json bits = weights.at("num_bits");
  const bool is_float = weights.at("type").one_of({"float", "int"}) == "float";
  if (is_float && bits.number() == 4) {
    const bool has_global = weights.at("strategy").one_of({"group", "tensor_group"}) != "group";
    const Quantization found = has_global ? kNvfp4 : kMxfp4;
    check_number(weights.at("group_size"), found.block);
    return found;
  }
  if (bits.number() != 8) bits.reject(is_float ? "4 or 8" : "8 for integers");
  const bool has_blocks = weights.at("strategy").one_of({"tensor", "channel", "block"}) == "block";
  if (has_blocks) check_block(weights.at("block_structure"));
  return {is_float ? WeightFormat::kFp8 : WeightFormat::kInt8, has_blocks ? kBlockFp8.block : 1};
}

std::optional<Quantization> read_compressed_tensors(const Json& settings) {
  const auto check_format = [](const Json& owner) {
    const std::optional<Json> format = owner.find("format");
    if (!format) return;
    format->one_of({"float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized",
                    "mxfp4-pack-quantized", "mixed-precision", "dense"});
  };
  check_format(settings);
  if (const auto sparsity = settings.find("sparsity_config");
      sparsity && sparsity->find("format")) {
    sparsity->at("format").one_of({"dense"});
  }
  if (const auto rotations = settings.find("transform_config");
      rotations && !rotations->members().empty()) {
    rotations->reject("none");
  }
  std::optional<Quantization> found;
  const std::optional<Json> groups = settings.find("config_groups");
  if (!groups) return found;
  for (const auto& [name, group] : groups->members()) {
    check_format(group);
    const std::optional<Json> weights = group.find("weights");
    if (!weights) continue;
    const Quantization own = read_group(*weights);
    if (!found) found = own;
    found->block = std::max(found->block, own.block);
    if (own.format == WeightFormat::kFp8 && !group.find("input_activations")) {
      found->weights_only = true;
    }
  }
  return found;
}

}  // namespace

std::optional<Quantization> read_quantization(const std::filesystem::path& folder,
                                              const Json& config) {
  std::optional<Json> settings = config.find("quantization_config");
  if (!settings) settings = config.find("compression_config");
  if (!settings || !settings->find("quant_method")) {
    const std::filesystem::path beside = folder / "hf_quant_config.json";
    if (checkpoint::is_file(beside)) return read_modelopt(Json::read(beside).at("quantization"));
    if (!settings) return std::nullopt;
  }
  const std::string method =
      settings->at("quant_method").one_of({"fp8", "mxfp4", "compressed-tensors", "modelopt"});
  if (method == "fp8") return read_fp8(*settings);
  if (method == "modelopt")
    return read_modelopt(settings->find("quantization").value_or(*settings));
  return method == "mxfp4" ? kMxfp4 : read_compressed_tensors(*settings);
}

}  // namespace fulmen::checkpoint
