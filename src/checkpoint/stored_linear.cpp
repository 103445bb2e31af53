// The published forms of a quantised layer:
//
//   tensors                                           written by           format
//   weight, weight_scale_inv                          block FP8            8 bits
//   weight, weight_scale                              compressed-tensors,  8 bits
//                                                     ModelOpt
//   weight, weight_scale, weight_scale_2              ModelOpt             NVFP4
//   weight, weight_scale                              ModelOpt             MXFP4
//   weight_packed, weight_scale, weight_global_scale  compressed-tensors   NVFP4; the last divides
//   weight_packed, weight_scale                       compressed-tensors   MXFP4
//
// Integers in groups have stored_integers.cpp.
#include "checkpoint/stored_linear.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/stored_integers.h"
#include "core/views.h"
#include "kernels/params/gemm.h"
#include "kernels/weight_format.h"
#include "ops/layers/copy.h"

namespace fulmen::checkpoint {
namespace {

using kernels::ceil_div;
using kernels::kScaleBlock;
using kernels::traits_of;

bool is_integer(WeightFormat format) {
  return traits_of(format).element == kernels::WeightElement::kInteger;
}

/// What a row, and a rank's part of it, must be a multiple of.
int block_of(WeightFormat format) {
  return is_integer(format) ? kernels::integers::kLeastGroup : std::max(traits_of(format).group, 1);
}

/// The largest group, up to the format's own, in which both are whole.
int group_of(WeightFormat format, int inputs, Range columns = {}) {
  return std::gcd(std::gcd(traits_of(format).group, inputs), std::gcd(columns.begin, columns.end));
}

/// A scale for the tensor, each row or each block of 128 x 128, spread over the rows.
Slice declare_scales(Parameters& parameters, const std::string& name, int rows, int inputs,
                     bool divides = false) {
  const StoredTensor* tensor = parameters.find(name);
  if (tensor == nullptr) refuse("tensor ", name, " is missing from the weights");
  const Shape& shape = tensor->shape;
  const Shape blocks{ceil_div(rows, kScaleBlock), ceil_div(inputs, kScaleBlock)};
  const bool is_single = std::ranges::count(shape, 1) == std::ssize(shape);
  const bool is_by_row = shape == Shape{rows} || shape == Shape{rows, 1};
  const bool is_by_block = shape == blocks || shape == Shape{blocks[0], 1, blocks[1], 1};
  if (!is_single && !is_by_row && !is_by_block) {
    refuse(tensor->file, ": tensor ", name, " has shape ", Extents(shape),
           "; expected one scale, one for each of ", rows, " rows, or ", Extents(blocks));
  }
  const int rows_alike = is_single ? rows : is_by_row ? 1 : kScaleBlock;
  const std::int64_t width = is_single || is_by_row ? 1 : blocks[1];
  const auto spread = [=](std::vector<float> given) {
    for (float& scale : given) {
      if (divides) scale = 1 / scale;
      if (!std::isfinite(scale)) refuse("tensor ", name, " has a scale that is not finite");
    }
    std::vector<float> scales;
    for (int row = 0; row < rows; ++row) {
      const auto first = given.begin() + row / rows_alike * width;
      scales.insert(scales.end(), first, first + width);
    }
    return scales;
  };
  const bool has_exponents = tensor->dtype == DType::kUInt8;
  return parameters.declare(name, shape,
                            {.dtype = has_exponents ? tensor->dtype : std::nullopt,
                             .transform = Transform{{rows, width}, spread}});
}

StoredLinear declare_4_bits(Parameters& parameters, const std::string& name,
                            const std::string& values, int outputs, int inputs) {
  const StoredTensor* blocks = parameters.find(name + ".weight_scale");
  const bool is_mx = blocks != nullptr && blocks->dtype == DType::kUInt8;
  const WeightFormat format = is_mx ? WeightFormat::kMxfp4 : WeightFormat::kNvfp4;
  const int count = count_blocks(name, inputs, format);
  StoredLinear layer{.name = name,
                     .values = parameters.declare(values, {outputs, inputs / 2}, {DType::kUInt8}),
                     .format = format,
                     .block_scales = parameters.declare(name + ".weight_scale", {outputs, count},
                                                        {traits_of(format).scale_type})};
  if (is_mx) return layer;
  const bool divides = values.ends_with("_packed");
  layer.scales =
      declare_scales(parameters, name + (divides ? ".weight_global_scale" : ".weight_scale_2"),
                     outputs, 1, divides);
  return layer;
}

StoredLinear declare_weight(Parameters& parameters, const std::string& name, int outputs,
                            int inputs) {
  if (auto layer = declare_integers(parameters, name, outputs, inputs)) return *std::move(layer);
  const std::string values = name + ".weight";
  if (parameters.options().stored) {
    parameters.skip(values + "_zero_point");  // Older writers stored them in symmetric schemes too.
    const StoredTensor* tensor = parameters.find(values);
    const DType dtype =
        tensor != nullptr ? tensor->dtype.value_or(DType::kFloat32) : DType::kFloat32;
    if (dtype == DType::kUInt8) return declare_4_bits(parameters, name, values, outputs, inputs);
    if (parameters.find(values + "_packed") != nullptr) {
      return declare_4_bits(parameters, name, values + "_packed", outputs, inputs);
    }
    if (size_of(dtype) == 1) {
      const bool is_inv = parameters.find(values + "_scale_inv") != nullptr;
      return {.name = name,
              .values = parameters.declare(values, {outputs, inputs}, {dtype}),
              .format = dtype == DType::kInt8 ? WeightFormat::kInt8 : WeightFormat::kFp8,
              .scales = declare_scales(parameters, values + (is_inv ? "_scale_inv" : "_scale"),
                                       outputs, inputs)};
    }
  }
  return {name, parameters.declare(values, {outputs, inputs})};
}

int scales_in_row(const StoredLinear& part) {
  return part.scales ? part.scales->column_range.size() : 0;
}

/// Whether the part's rows are whole blocks of its scales.
bool has_square_blocks(const StoredLinear& part) {
  return scales_in_row(part) > 1 && part.scales->row_step == 1 &&
         (part.scales->first_row | part.scales->row_count) % kScaleBlock == 0;
}

/// The blocks that `columns` has, which must be whole but for the row's last.
Range blocks_in(const StoredLinear& part, Range columns, int block) {
  if (columns.begin % block != 0 || (columns.end % block != 0 && columns.end != part.inputs())) {
    refuse("tensor_parallel_size gives a rank ", columns.size(), " inputs of ", part.name,
           "; expected a size that leaves whole blocks of ", block);
  }
  return {columns.begin / block, ceil_div(columns.end, block)};
}

/// Room for a weight, from `allocate(dtype, columns)`.
template <typename Allocate>
Weight new_weight(WeightFormat format, int inputs, int group, const Allocate& allocate) {
  const kernels::FormatTraits& traits = traits_of(format);
  return {
      allocate(traits.storage, inputs / traits.packing),
      select(swap_axes(allocate(DType::kFloat32, 1)), 0),
      traits.group > 0 ? std::optional(allocate(traits.scale_type, inputs / group)) : std::nullopt,
      format};
}

Weight rows_of(Weight weight, std::int64_t first, std::int64_t count) {
  weight.values = slice(weight.values, 0, first, count);
  if (weight.scales) weight.scales = slice(*weight.scales, 0, first, count);
  if (weight.block_scales) weight.block_scales = slice(*weight.block_scales, 0, first, count);
  return weight;
}

/// Rounds whole rows and keeps some columns, so that the ranks together hold what one would.
void round_columns(const TensorView& rows, Range columns, WeightFormat format, const Weight& to,
                   const Context& context) {
  if (columns.size() == rows.shape[1]) return quantize(rows, to, context);
  std::vector<runtime::Tensor> memory;
  const auto inputs = static_cast<int>(rows.shape[1]);
  const int group = group_of(format, inputs);
  Weight whole = new_weight(format, inputs, group, [&](DType dtype, int width) {
    return memory.emplace_back(runtime::Tensor(dtype, {rows.shape[0], width}, rows.device)).view();
  });
  whole.scales = to.scales;
  quantize(rows, whole, context);
  const auto keep = [&](const TensorView& from, const TensorView& into) {
    const std::int64_t first = columns.begin * from.shape[1] / rows.shape[1];
    ops::copy(slice(from, 1, first, into.shape[1]), into, context);
  };
  keep(whole.values, to.values);
  if (!whole.block_scales || !to.block_scales) return;
  const int own = group_of(format, inputs, columns);
  if (own == group) return keep(*whole.block_scales, *to.block_scales);
  // The shard cuts a group, so it has smaller ones that repeat a scale.
  for (int k = 0; k < columns.size(); k += own) {
    ops::copy(slice(*whole.block_scales, 1, (columns.begin + k) / group, 1),
              slice(*to.block_scales, 1, k / own, 1), context);
  }
}

Weight join_rounded(Parameters& parameters, const std::vector<StoredLinear>& parts,
                    std::int64_t outputs, Range columns, WeightFormat format) {
  const StoredLinear& lead = parts.front();
  if (lead.inputs() % block_of(format) != 0) {
    refuse("quantization is \"", name_of(format), "\", but ", lead.name, " has ", lead.inputs(),
           " inputs; expected a multiple of ", block_of(format));
  }
  blocks_in(lead, columns, block_of(format));
  const int group = group_of(format, lead.inputs(), columns);
  const Weight weight = new_weight(format, columns.size(), group, [&](DType dtype, int width) {
    return parameters.allocate(dtype, outputs, width);
  });
  const Context* context = &parameters.options().context;
  std::int64_t row = 0;
  for (const StoredLinear& part : parts) {
    parameters.convert(part.values, [=](const TensorView& rows, std::int64_t first) {
      round_columns(rows, columns, format, rows_of(weight, row + first, rows.shape[0]), *context);
    });
    row += part.values.row_count;
  }
  return weight;
}

}  // namespace

StoredLinear StoredLinear::rows(Range range, int first, int step) const {
  StoredLinear part = *this;
  part.values = values.rows(range, first, step);
  for (std::optional<Slice>* other : {&part.bias, &part.scales, &part.block_scales}) {
    if (*other) *other = (*other)->rows(range, first, step);
  }
  return part;
}

std::vector<StoredLinear> StoredLinear::runs(Range range, int period) const {
  std::vector<StoredLinear> parts;
  for (int first = 0; first < values.row_count; first += period)
    parts.push_back(rows(range, first));
  return parts;
}

StoredLinear declare_linear(Parameters& parameters, const std::string& name, int outputs,
                            int inputs, bool has_bias) {
  StoredLinear layer = declare_weight(parameters, name, outputs, inputs);
  if (has_bias) layer.bias = parameters.declare(name + ".bias", {outputs}, kBias);
  // AutoGPTQ gave every layer one, of zeros where the model has none.
  if (!has_bias && layer.integers && parameters.find(name + ".bias") != nullptr &&
      std::ranges::any_of(parameters.constants(name + ".bias"), [](float x) { return x != 0; })) {
    refuse("tensor ", name, ".bias is not zero; expected no bias, as config.json says");
  }
  return layer;
}

int count_blocks(const std::string& name, int inputs, WeightFormat format) {
  const int block = block_of(format);
  if (inputs % block != 0) {
    refuse(name, " has ", inputs, " inputs; expected a multiple of ", block, " in 4 bits");
  }
  return inputs / block;
}

Weight join_weights(Parameters& parameters, const std::vector<StoredLinear>& parts, Range columns,
                    std::optional<WeightFormat> round_to) {
  const StoredLinear& lead = parts.front();
  std::int64_t outputs = 0;
  std::vector<Slice> values;
  std::vector<Slice> scales;
  std::vector<Slice> block_scales;
  for (const StoredLinear& part : parts) {
    if (part.format != lead.format || scales_in_row(part) != scales_in_row(lead)) {
      refuse(lead.name, " and ", part.name,
             " are quantised in different ways; expected one, as they are joined");
    }
    if (part.integers) continue;
    outputs += part.values.row_count;
    if (part.format && part.block_scales) {
      block_scales.push_back(
          part.block_scales->columns(blocks_in(part, columns, block_of(*part.format))));
    }
    values.push_back(part.values.columns(blocks_in(part, columns, part.packing())));
    if (!part.scales) continue;
    scales.push_back(part.scales->columns(
        scales_in_row(part) == 1 ? Range{0, 1} : blocks_in(part, columns, kScaleBlock)));
  }
  if (lead.integers) return join_integers(parameters, parts, columns);
  if (!lead.format && round_to) return join_rounded(parameters, parts, outputs, columns, *round_to);
  if (lead.keeps_layout) {
    const TensorView weight =
        swap_axes(parameters.allocate(parameters.options().dtype, columns.size(), outputs));
    parameters.place(values, weight);
    return {weight};
  }

  Weight weight{.values = parameters.matrix(values), .format = lead.format};
  if (!lead.format) return weight;
  weight.scales = scales.empty()                       ? parameters.ones(DType::kFloat32, outputs)
                  : scales[0].column_range.size() == 1 ? parameters.vector(scales)
                                                       : parameters.matrix(scales);
  weight.has_square_blocks = std::ranges::all_of(parts, has_square_blocks);
  if (lead.block_scales) weight.block_scales = parameters.matrix(block_scales);
  return weight;
}

Weight rounded_copy(Parameters& parameters, const TensorView& weight, WeightFormat format) {
  const auto inputs = static_cast<int>(weight.shape[1]);
  const Weight copy = new_weight(
      format, inputs, group_of(format, inputs),
      [&](DType dtype, int width) { return parameters.allocate(dtype, weight.shape[0], width); });
  parameters.derive(
      [=, context = parameters.options().context] { quantize(weight, copy, context); });
  return copy;
}

int column_unit(const Parameters& parameters) {
  const Parameters::Options& options = parameters.options();
  const int block = options.stored     ? options.stored->block
                    : options.round_to ? block_of(*options.round_to)
                                       : 1;
  // Rows are then multiples of 16 bytes, which a GPU reads fastest.
  return options.stored || options.round_to ? std::max(block, 32) : 8;
}

}  // namespace fulmen::checkpoint
