#include "layers/linear.h"

#include <algorithm>

#include "core/views.h"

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

void fp8_product(const Weight& x, const Weight& weight, const TensorView& out,
                 const LinearOptions& options, const Context& context) {
  GemmOptions product;
  product.c = options.residual;
  product.beta = options.residual ? 1 : 0;
  product.bias = options.bias;
  product.activation = options.activation;
  if (x.scales) product.a_scale = *x.scales;
  if (weight.scales) {
    product.b_scale = weight.scales->rank == 2 ? swap_axes(*weight.scales) : *weight.scales;
  }
  product.batch_invariant = options.batch_invariant;
  gemm(x.values, swap_axes(weight.values), out, product, context);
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
  return declare(builder, parts, {0, parts[0].inputs()}, true, false);
}

Linear Linear::sharded(Builder& builder, const std::vector<StoredLinear>& parts, Range inputs) {
  return declare(builder, parts, inputs, builder.shard.rank == 0, false);
}

Linear Linear::exact(Builder& builder, const std::vector<StoredLinear>& parts) {
  return declare(builder, parts, {0, parts[0].inputs()}, true, true);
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

void Linear::write(Pass& pass, const Input& x, const TensorView& out, LinearOptions options) const {
  options.bias = bias;
  options.batch_invariant = pass.options().batch_invariant;
  const std::int64_t inputs = x.values.shape[1];
  // `gemm` would copy a weight whose rows aren't whole chunks of 16 bytes.
  if (!pass.options().fp8_activations || is_exact || weight.format != WeightFormat::kFp8 ||
      inputs % 16 != 0) {
    return pass.launch(
        [&](const Context& context) { linear(x.values, weight, out, options, context); });
  }
  const Weight rounded = x.fp8 ? *x.fp8 : pass.fp8_rows(inputs);
  pass.launch([&](const Context& context) {
    if (!x.fp8) quantize(x.values, rounded, context);
    fp8_product(rounded, weight, out, options, context);
  });
}

}  // namespace fulmen::layers
