#include "layers/linear.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/views.h"
#include "ops/gemm/plan.h"

namespace fulmen::layers {
namespace {

Linear declare(Builder& builder, const std::vector<StoredLinear>& parts, Range inputs,
               bool takes_bias, bool is_exact) {
  checkpoint::Parameters& parameters = builder.parameters;
  std::vector<checkpoint::Slice> biases;
  for (const StoredLinear& part : parts) {
    if (part.bias && takes_bias) biases.push_back(*part.bias);
  }
  return {join_weights(parameters, parts, inputs,
                       is_exact ? std::nullopt : parameters.options().round_to),
          biases.empty() ? std::nullopt : std::optional(parameters.vector(biases)), is_exact};
}

Linear adaptable(Linear layer, Builder& builder, const std::vector<StoredLinear>& parts,
                 Range inputs) {
  LoraSpec spec{.segments = {}, .inputs = inputs};
  for (const StoredLinear& part : parts) {
    if (spec.segments.empty() || spec.segments.back().module != part.name) {
      spec.segments.push_back({part.name, part.all_outputs, part.inputs(), {}});
    }
    spec.segments.back().rows.push_back(part.values);
  }
  layer.lora = builder.declare(spec);
  return layer;
}

/// A weight with blocks may need a copy of x in its order, and on a GPU one of itself in 16 bits.
/// The queue's workspace grows by powers of two.
std::int64_t borrowed_bytes(const Weight& weight, const PassOptions& options, const TensorView& x) {
  if (!weight.block_scales) return 0;
  const std::int64_t row =
      weight.values.shape[1] * (weight.values.dtype == DType::kUInt8 ? 2 : 1) * size_of(x.dtype);
  const std::int64_t dequantized = weight.values.shape[0] * row;
  const bool may_dequantize = options.device != Device::cpu() && !options.batch_invariant &&
                              std::cmp_less_equal(dequantized, ops::kMostDequantizedBytes);
  return (weight.order ? x.shape[0] * row : 0) +
         (may_dequantize ? static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(dequantized))
                         : 0);
}

void fp8_gemm(const Weight& x, const Weight& weight, const TensorView& out,
              const LinearOptions& options, const Context& context) {
  GemmOptions gemm_options;
  gemm_options.c = options.residual;
  gemm_options.beta = options.residual ? 1 : 0;
  gemm_options.bias = options.bias;
  gemm_options.activation = options.activation;
  if (x.scales) gemm_options.a_scale = *x.scales;
  if (weight.scales) {
    const TensorView scales =
        every_nth(*weight.scales, 0, weight.has_square_blocks ? kernels::kScaleBlock : 1);
    gemm_options.b_scale = scales.rank == 2 ? swap_axes(scales) : scales;
  }
  gemm_options.batch_invariant = options.batch_invariant;
  gemm(x.values, swap_axes(weight.values), out, gemm_options, context);
}

}  // namespace

void take_rows(const std::vector<StoredLinear>& runs, Range wanted,
               std::vector<StoredLinear>& parts) {
  for (const StoredLinear& run : runs) {
    const Range within{std::max(wanted.begin, 0), std::min(wanted.end, run.values.row_count)};
    if (!within.empty()) parts.push_back(run.rows(within));
    wanted = wanted + -run.values.row_count;
  }
}

Linear Linear::joined(Builder& builder, const std::vector<StoredLinear>& parts) {
  const Range all{0, parts[0].inputs()};
  return adaptable(declare(builder, parts, all, true, false), builder, parts, all);
}

Linear Linear::sharded(Builder& builder, const std::vector<StoredLinear>& parts, Range inputs) {
  return adaptable(declare(builder, parts, inputs, builder.shard.rank == 0, false), builder, parts,
                   inputs);
}

Linear Linear::exact(Builder& builder, const std::vector<StoredLinear>& parts) {
  return declare(builder, parts, {0, parts[0].inputs()}, true, true);
}

Linear Linear::gate(Builder& builder, const std::vector<StoredLinear>& parts) {
  return adaptable(exact(builder, parts), builder, parts, {0, parts[0].inputs()});
}

TensorView Linear::operator()(Pass& pass, const Input& x, Activation activation) const {
  const TensorView out = pass.activations(outputs() / (is_gated(activation) ? 2 : 1));
  LinearOptions options;
  options.activation = activation;
  write(pass, x, out, options);
  return out;
}

Partial Linear::partial(Pass& pass, const Input& x, const std::optional<Partial>& sum) const {
  const Partial out = sum ? *sum : pass.partial(outputs());
  LinearOptions options;
  if (sum) options.residual = out.values;
  write(pass, x, out.values, options);
  return out;
}

/// An adapter's term comes before the activation, which therefore moves from the GEMM to add_lora.
/// From sums in fp32, that gives a token without an adapter the GEMM's own bits.
void Linear::write(Pass& pass, const Input& x, const TensorView& out, LinearOptions options) const {
  const std::optional<LoraBatch>& batch = pass.batch().lora;
  if (!batch || !lora || batch->layers[*lora].rank == 0) return write_base(pass, x, out, options);
  const ops::LoraWeights& weights = batch->layers[*lora];
  const Activation activation = std::exchange(options.activation, Activation::kNone);
  const std::int64_t mark = pass.mark();
  const DType dtype = pass.options().batch_invariant ? DType::kFloat32 : out.dtype;
  const TensorView sums =
      activation == Activation::kNone ? out : pass.allocate(dtype, {pass.tokens(), outputs()});
  const TensorView scratch =
      pass.allocate(DType::kFloat32, {ops::lora_scratch(weights, pass.tokens())});
  write_base(pass, x, sums, options);
  pass.launch([&](const Context& context) {
    ops::add_lora(x.values, weights, batch->tiles, sums, activation, out, scratch, context);
  });
  pass.release(mark);
}

void Linear::write_base(Pass& pass, const Input& x, const TensorView& out,
                        LinearOptions options) const {
  options.bias = bias;
  options.batch_invariant = pass.options().batch_invariant;
  const std::int64_t inputs = x.values.shape[1];
  pass.count_workspace(borrowed_bytes(weight, pass.options(), x.values));
  if (!takes_fp8(pass)) {
    return pass.launch(
        [&](const Context& context) { linear(x.values, weight, out, options, context); });
  }
  const Weight rounded = x.fp8 ? *x.fp8 : pass.fp8_rows(inputs);
  pass.launch([&](const Context& context) {
    if (!x.fp8) quantize(x.values, rounded, context);
    fp8_gemm(rounded, weight, out, options, context);
  });
}

}  // namespace fulmen::layers
