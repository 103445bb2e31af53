// The published forms of a quantised layer:
//
//   tensors                                           written by           format
//   weight, weight_scale_inv                          block FP8            8 bits
//   weight, weight_scale                              compressed-tensors,  8 bits
//                                                     ModelOpt
//   weight, weight_scale, weight_scale_2              ModelOpt             NVFP4
//   weight_packed, weight_scale, weight_global_scale  compressed-tensors   NVFP4; the last divides
//   weight_packed, weight_scale                       compressed-tensors   MXFP4
#include "models/stored_weight.h"

#include <algorithm>
#include <cmath>

#include "core/views.h"
#include "kernels/fp4.h"
#include "kernels/params/gemm.h"
#include "ops/layers/copy.h"

namespace fulmen::models {
namespace {

using kernels::ceil_div;
using kernels::kScaleBlock;
using kernels::fp4::block_size;

/// Spreads a scale for the tensor, each row or each block of 128 x 128 over the rows.
std::vector<float> scales_by_row(Weights& weights, const std::string& name, int rows, int inputs) {
  std::vector<float> given = weights.numbers(name);
  const checkpoint::StoredTensor& tensor = *weights.find(name);
  if (!std::ranges::all_of(given, [](float scale) { return std::isfinite(scale); })) {
    refuse(tensor.file, ": tensor ", name, " has a scale that is not finite");
  }
  if (given.size() == 1) given.resize(rows, float{given[0]});
  if (tensor.shape == Shape{rows} || tensor.shape == Shape{rows, 1} ||
      std::ranges::count(tensor.shape, 1) == std::ssize(tensor.shape)) {
    return given;
  }
  const Shape blocks{ceil_div(rows, kScaleBlock), ceil_div(inputs, kScaleBlock)};
  if (tensor.shape != blocks) {
    refuse(tensor.file, ": tensor ", name, " has shape ", Extents(tensor.shape),
           "; expected one scale, one for each of ", rows, " rows, or ", Extents(blocks));
  }
  std::vector<float> scales;
  for (int row = 0; row < rows; ++row) {
    const auto first = given.begin() + row / kScaleBlock * blocks[1];
    scales.insert(scales.end(), first, first + blocks[1]);
  }
  return scales;
}

StoredWeight find_4_bits(Weights& weights, const std::string& name, const std::string& values,
                         int outputs, int inputs) {
  const checkpoint::StoredTensor* blocks = weights.find(name + ".weight_scale");
  const bool is_mx = blocks != nullptr && blocks->dtype == DType::kUInt8;
  const DType format = is_mx ? DType::kUInt8 : DType::kFloat8E4M3;
  const int count = count_blocks(name, inputs, format);
  StoredWeight found{name, weights.stored(values, {outputs, inputs / 2}, DType::kUInt8),
                     weights.stored(name + ".weight_scale", {outputs, count}, format),
                     std::vector<float>(outputs, 1)};
  if (is_mx) return found;
  const bool divides = values.ends_with("_packed");
  found.scales = scales_by_row(
      weights, name + (divides ? ".weight_global_scale" : ".weight_scale_2"), outputs, 1);
  for (float& scale : found.scales) scale = divides ? 1 / scale : scale;
  return found;
}

int scales_in_row(const StoredWeight& part) {
  return static_cast<int>(std::ssize(part.scales) / part.values.shape[0]);
}

/// The blocks that `columns` has, which must be whole but for the row's last.
Range blocks_in(const StoredWeight& part, Range columns, int block) {
  if (columns.begin % block != 0 || (columns.end % block != 0 && columns.end != part.inputs())) {
    refuse("tensor_parallel_size gives a rank ", columns.size(), " inputs of ", part.name,
           "; expected a size that leaves whole blocks of ", block);
  }
  return {columns.begin / block, ceil_div(columns.end, block)};
}

TensorView columns_of(const TensorView& view, Range columns) {
  return slice(view, 1, columns.begin, columns.size());
}

TensorView load_scales(Weights& weights, const std::vector<StoredWeight>& parts, Range columns) {
  const int stride = scales_in_row(parts.front());
  const Range kept = stride == 1 ? Range{0, 1} : blocks_in(parts.front(), columns, kScaleBlock);
  std::vector<float> all;
  for (const StoredWeight& part : parts)
    all.insert(all.end(), part.scales.begin(), part.scales.end());
  const std::int64_t rows = std::ssize(all) / stride;
  const TensorView loaded = weights.allocate(DType::kFloat32, rows, kept.size());
  ops::copy(columns_of(TensorView::contiguous(all.data(), DType::kFloat32, {rows, stride}), kept),
            loaded, weights.options().context);
  return kept.size() > 1 ? loaded : select(swap_axes(loaded), 0);
}

/// Room for a weight, from `allocate(dtype, columns)`.
template <typename Allocate>
Weight new_weight(WeightFormat format, int inputs, const Allocate& allocate) {
  const TensorView scales = select(swap_axes(allocate(DType::kFloat32, 1)), 0);
  if (format == WeightFormat::kFp8) return {allocate(DType::kFloat8E4M3, inputs), scales};
  if (format == WeightFormat::kInt8) return {allocate(DType::kInt8, inputs), scales};
  const DType blocks = format == WeightFormat::kMxfp4 ? DType::kUInt8 : DType::kFloat8E4M3;
  return {allocate(DType::kUInt8, inputs / 2), scales,
          allocate(blocks, inputs / block_size(blocks))};
}

Weight rows_of(Weight weight, std::int64_t first, std::int64_t count) {
  weight.values = slice(weight.values, 0, first, count);
  if (weight.scales) weight.scales = slice(*weight.scales, 0, first, count);
  if (weight.block_scales) weight.block_scales = slice(*weight.block_scales, 0, first, count);
  return weight;
}

int block_of(WeightFormat format) {
  if (format == WeightFormat::kMxfp4) return block_size(DType::kUInt8);
  return format == WeightFormat::kNvfp4 ? block_size(DType::kFloat8E4M3) : 1;
}

/// Rounds whole rows and keeps some columns, so that the ranks together hold what one would.
void round_columns(const TensorView& rows, Range columns, WeightFormat format, const Weight& to,
                   const Context& context) {
  if (columns.size() == rows.shape[1]) return quantize(rows, to, context);
  std::vector<runtime::Tensor> memory;
  Weight whole = new_weight(format, static_cast<int>(rows.shape[1]), [&](DType dtype, int width) {
    return memory.emplace_back(runtime::Tensor(dtype, {rows.shape[0], width}, rows.device)).view();
  });
  whole.scales = to.scales;
  quantize(rows, whole, context);
  const auto keep = [&](const TensorView& from, const TensorView& into) {
    const std::int64_t first = columns.begin * from.shape[1] / rows.shape[1];
    ops::copy(slice(from, 1, first, into.shape[1]), into, context);
  };
  keep(whole.values, to.values);
  if (whole.block_scales && to.block_scales) keep(*whole.block_scales, *to.block_scales);
}

Weight load_rounded(Weights& weights, const std::vector<StoredWeight>& parts, Range columns,
                    WeightFormat format) {
  const StoredWeight& lead = parts.front();
  if (lead.inputs() % block_of(format) != 0) {
    refuse("quantization is \"", name_of(format), "\", but ", lead.name, " has ", lead.inputs(),
           " inputs; expected a multiple of ", block_of(format));
  }
  blocks_in(lead, columns, block_of(format));
  std::int64_t count = 0;
  for (const StoredWeight& part : parts) count += part.values.shape[0];
  const Weight weight = new_weight(format, columns.size(), [&](DType dtype, int width) {
    return weights.allocate(dtype, count, width);
  });
  std::int64_t row = 0;
  for (const StoredWeight& part : parts) {
    weights.read(part.values, [&](const TensorView& rows, std::int64_t first) {
      round_columns(rows, columns, format, rows_of(weight, row + first, rows.shape[0]),
                    weights.options().context);
    });
    row += part.values.shape[0];
  }
  return weight;
}

}  // namespace

StoredWeight StoredWeight::rows(Range range, int first, int step) const {
  const auto pick = [&](const TensorView& view) {
    return slice(every_nth(view, first, step), 0, range.begin, range.size());
  };
  StoredWeight part{name, pick(values)};
  if (block_scales) part.block_scales = pick(*block_scales);
  const std::int64_t width = scales_in_row(*this);
  for (std::int64_t row = range.begin; width > 0 && row < range.end; ++row) {
    const auto start = scales.begin() + (first + row * step) * width;
    part.scales.insert(part.scales.end(), start, start + width);
  }
  part.keeps_layout = keeps_layout;
  return part;
}

int count_blocks(const std::string& name, int inputs, DType scales) {
  const int block = block_size(scales);
  if (inputs % block != 0) {
    refuse(name, " has ", inputs, " inputs; expected a multiple of ", block, " in 4 bits");
  }
  return inputs / block;
}

StoredWeight find_weight(Weights& weights, const std::string& name, int outputs, int inputs) {
  const std::string values = name + ".weight";
  if (weights.options().stored) {
    const checkpoint::StoredTensor* tensor = weights.find(values);
    const DType dtype =
        tensor != nullptr ? tensor->dtype.value_or(DType::kFloat32) : DType::kFloat32;
    if (dtype == DType::kUInt8) return find_4_bits(weights, name, values, outputs, inputs);
    if (weights.find(values + "_packed") != nullptr) {
      return find_4_bits(weights, name, values + "_packed", outputs, inputs);
    }
    if (size_of(dtype) == 1) {
      const char* scales = weights.find(values + "_scale_inv") != nullptr ? "_scale_inv" : "_scale";
      return {name, weights.stored(values, {outputs, inputs}, dtype), std::nullopt,
              scales_by_row(weights, values + scales, outputs, inputs)};
    }
  }
  return {name, weights.stored(values, {outputs, inputs})};
}

Weight load_weight(Weights& weights, const std::vector<StoredWeight>& parts, Range columns,
                   std::optional<WeightFormat> round_to) {
  const StoredWeight& lead = parts.front();
  const auto format = [](const StoredWeight& part) {
    return format_of({part.values, std::nullopt, part.block_scales});
  };
  std::vector<TensorView> values;
  std::vector<TensorView> block_scales;
  for (const StoredWeight& part : parts) {
    if (format(part) != format(lead) || scales_in_row(part) != scales_in_row(lead)) {
      refuse(lead.name, " and ", part.name,
             " are quantised in different ways; expected one, as they are joined");
    }
    if (part.block_scales) {
      const Range blocks = blocks_in(part, columns, block_size(part.block_scales->dtype));
      block_scales.push_back(columns_of(*part.block_scales, blocks));
    }
    values.push_back(
        columns_of(part.values, part.block_scales ? blocks_in(part, columns, 2) : columns));
  }
  if (!format(lead) && round_to) return load_rounded(weights, parts, columns, *round_to);
  if (const auto runs = merge_neighbours(values); lead.keeps_layout && runs.size() == 1) {
    return {swap_axes(weights.join({swap_axes(runs[0])}))};
  }

  Weight weight{weights.join(values)};
  if (format(lead)) weight.scales = load_scales(weights, parts, columns);
  if (lead.block_scales) weight.block_scales = weights.join(block_scales);
  return weight;
}

int column_unit(const Weights& weights) {
  const Weights::Options& options = weights.options();
  const int block = options.stored     ? options.stored->block
                    : options.round_to ? block_of(*options.round_to)
                                       : 1;
  // Quantised rows too are then multiples of 16 bytes.
  return options.stored || options.round_to ? std::max(block, 32) : Share::kUnit;
}

}  // namespace fulmen::models
