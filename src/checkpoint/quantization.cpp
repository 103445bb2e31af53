#include "checkpoint/quantization.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <vector>

#include "checkpoint/mapped_file.h"
#include "kernels/integers.h"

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
  if (const auto format = settings.find("fmt")) format->one_of({"e4m3", "float8_e4m3fn"});
  const std::optional<Json> block = settings.find("weight_block_size");
  if (block) check_block(*block);
  return block ? kBlockFp8 : kFp8;
}

/// Adds another group of layers to what is known of a checkpoint.
void add_group(const Quantization& group, std::optional<Quantization>& all) {
  if (!all) all = group;
  all->block = std::max(all->block, group.block);
  all->has_fp8 |= group.has_fp8;
  all->weights_only |= group.weights_only;
  all->has_zeros &= group.has_zeros;
  all->has_group_indices &= group.has_group_indices;
}

/// Of all the quantised layers, or of one in a mix.
Quantization read_modelopt_group(const Json& settings) {
  const std::string method = settings.at("quant_algo")
                                 .one_of({"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16",
                                          "NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4"});
  if (method == "W8A16") return {WeightFormat::kInt8};
  if (method.starts_with("FP8") && method != "FP8_PB_WO") return kFp8;
  Quantization found = method.ends_with("NVFP4")   ? kNvfp4
                       : method.ends_with("MXFP4") ? kMxfp4
                                                   : kBlockFp8;
  if (const auto group = settings.find("group_size")) check_number(*group, found.block);
  found.weights_only = found.has_fp8;
  return found;
}

std::optional<Quantization> read_modelopt(const Json& settings) {
  if (settings.at("quant_algo").text() != "MIXED_PRECISION") return read_modelopt_group(settings);
  std::optional<Quantization> found;
  for (const auto& layer : settings.at("quantized_layers").members())
    add_group(read_modelopt_group(layer.second), found);
  return found;
}

/// 8-bit groups are reported as int8. A rank may take any whole number of the least groups.
Quantization integer_groups(const Json& bits, const std::optional<Json>& group) {
  using kernels::integers::kLeastGroup;
  if (bits.number() != 4 && bits.number() != 8) bits.reject("4 or 8");
  const auto size = static_cast<int>(group ? group->integer(-1, kLargestSize) : -1);
  if (group && size != -1 && (size == 0 || size % kLeastGroup != 0)) {
    group->reject("-1 or a multiple of ", kLeastGroup);
  }
  return {.format = bits.number() == 4 ? WeightFormat::kInt4 : WeightFormat::kInt8,
          .block = kLeastGroup,
          .group_size = std::max(size, 0)};
}

/// Their writers spell one setting in several ways, and in either case.
Quantization read_awq_or_gptq(const Json& settings, bool is_awq) {
  const Json bits = settings.at(settings.find("w_bit") ? "w_bit" : "bits");
  if (is_awq) check_number(bits, 4);
  Quantization found = integer_groups(
      bits, settings.at(settings.find("q_group_size") ? "q_group_size" : "group_size"));
  found.method = is_awq ? Quantization::Method::kAwq : Quantization::Method::kGptq;
  found.has_zeros = true;
  found.has_group_indices = settings.boolean_or("desc_act", false) && !is_awq &&
                            !settings.boolean_or("static_groups", false);
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    const std::optional<Json> format = settings.find(key);
    if (!format || (!is_awq && key == std::string_view("version"))) continue;
    std::string name = format->text();
    for (char& letter : name) letter = static_cast<char>(std::tolower(letter & 0xFF));
    if (is_awq ? name != "gemm" : name != "gptq" && name != "gptq_v2") {
      format->reject(is_awq ? R"("gemm")" : R"("gptq" or "gptq_v2")");
    }
    if (name == "gptq_v2") found.method = Quantization::Method::kGptqV2;
  }
  if (const auto backend = settings.find("backend"); backend && backend->text() == "llm-awq") {
    backend->reject("AutoAWQ's layout");
  }
  if (settings.boolean_or("is_marlin_format", false))
    settings.at("is_marlin_format").reject("false");
  if (const auto words = settings.find("pack_dtype")) words->one_of({"int32"});
  // These need more at run time than the weights.
  for (const char* key : {"rotation", "adapter"}) {
    if (const auto extra = settings.find(key)) extra->reject("none");
  }
  return found;
}

/// Whether compressed-tensors' `actorder` scatters each group over the row.
bool scatters_groups(const Json& weights) {
  const std::optional<Json> order = weights.find("actorder");
  if (!order || !order->is_text()) return false;
  const std::string name = order->one_of({"weight", "static", "group", "dynamic"});
  return name == "group" || name == "dynamic";
}

Quantization read_packed_group(const Json& weights) {
  weights.at("type").one_of({"int"});
  const bool has_groups = weights.at("strategy").one_of({"group", "channel"}) == "group";
  Quantization found = integer_groups(
      weights.at("num_bits"), has_groups ? std::optional(weights.at("group_size")) : std::nullopt);
  found.has_zeros = !weights.boolean_or("symmetric", true);
  found.has_group_indices = scatters_groups(weights);
  return found;
}

/// The weights of one of compressed-tensors' groups, in any other format.
Quantization read_group(const Json& weights) {
  if (!weights.boolean_or("symmetric", true)) weights.at("symmetric").reject("true");
  if (scatters_groups(weights)) weights.at("actorder").reject(R"("weight" or "static")");
  const Json bits = weights.at("num_bits");
  const bool is_float = weights.at("type").one_of({"float", "int"}) == "float";
  if (is_float && bits.number() == 4) {
    const bool has_global = weights.at("strategy").one_of({"group", "tensor_group"}) != "group";
    const Quantization found = has_global ? kNvfp4 : kMxfp4;
    check_number(weights.at("group_size"), found.block);
    return found;
  }
  if (bits.number() != 8)
    bits.reject(is_float ? "4 or 8" : "8 for integers, unless the format is pack-quantized");
  const bool has_blocks = weights.at("strategy").one_of({"tensor", "channel", "block"}) == "block";
  if (has_blocks) check_block(weights.at("block_structure"));
  return {is_float ? WeightFormat::kFp8 : WeightFormat::kInt8, has_blocks ? kBlockFp8.block : 1};
}

std::optional<Quantization> read_compressed_tensors(const Json& settings) {
  const auto check_format = [](const Json& owner) {
    const std::optional<Json> format = owner.find("format");
    if (!format) return std::string();
    return format->one_of({"float-quantized", "int-quantized", "naive-quantized", "pack-quantized",
                           "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision",
                           "dense"});
  };
  const std::string usual_format = check_format(settings);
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
    const std::string format = check_format(group);
    const std::optional<Json> weights = group.find("weights");
    if (!weights) continue;
    Quantization own = (format.empty() ? usual_format : format) == "pack-quantized"
                           ? read_packed_group(*weights)
                           : read_group(*weights);
    own.weights_only = own.has_fp8 && !group.find("input_activations");
    add_group(own, found);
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
    for (const char* name : {"quantize_config.json", "quant_config.json"}) {
      if (settings || !checkpoint::is_file(folder / name)) continue;
      const Json older = Json::read(folder / name);
      if (!older.find("quant_method"))
        return read_awq_or_gptq(older, older.find("w_bit").has_value());
      settings = older;
    }
    if (!settings) return std::nullopt;
  }
  const std::string method =
      settings->at("quant_method")
          .one_of({"fp8", "mxfp4", "compressed-tensors", "modelopt", "awq", "gptq"});
  if (method == "awq" || method == "gptq") return read_awq_or_gptq(*settings, method == "awq");
  if (method == "fp8") return read_fp8(*settings);
  if (method == "modelopt")
    return read_modelopt(settings->find("quantization").value_or(*settings));
  return method == "mxfp4" ? kMxfp4 : read_compressed_tensors(*settings);
}

}  // namespace fulmen::checkpoint
