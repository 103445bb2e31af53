// The formats of weights, and rounding to them.
#include "fulmen/weight.h"

#include <cstddef>
#include <string>

#include "kernels/cpu/cpu.h"
#include "kernels/cuda/quant/quantize.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gemm/checked_weight.h"
#include "ops/gemm/problem.h"
#include "ops/gpu_call.h"

namespace fulmen {
namespace {

using kernels::kFormats;

kernels::QuantizeParams quantize_params(const ops::Checks& check, ops::Argument weight,
                                        const Weight& to) {
  check.input(weight);
  check.floating(weight);
  check.rank(weight, 2, "[N, K]");
  check.output({"values", to.values});
  if (!format_of(to) && !to.block_scales) {
    check.fail(Error::Kind::kType, "values has dtype ", to.values.dtype,
               "; expected float8_e4m3fn, int8, or uint8 with block_scales");
  }
  if (to.order) check.bad_value("order is given; expected none, as columns stay where they are");
  if (!to.scales) check.bad_value("scales is absent; expected one for each row of weight");
  const ops::CheckedWeight checked(check, "values", to, 2);
  check.same_shape(checked.elements(), weight);
  const int rows = static_cast<int>(weight.view.shape[0]);
  const ops::Argument scales{"scales", *to.scales};
  check.shape(scales, {rows}, "one for each row of weight");
  if (rows > 1 && scales.view.strides[0] != 1) {
    check.bad_value("scales has stride ", scales.view.strides[0], "; expected 1");
  }
  if (to.block_scales) check.output({"block_scales", *to.block_scales});
  return {.rows = rows,
          .columns = static_cast<int>(weight.view.shape[1]),
          .source = ops::matrix_of(weight.view),
          .target = ops::matrix_of(to.values),
          .scales = static_cast<float*>(scales.view.data),
          .format = checked.format(),
          .block_scales = to.block_scales ? ops::matrix_of(*to.block_scales) : kernels::Matrix{}};
}

}  // namespace

WeightFormat weight_format_named(std::string_view name) {
  std::string names;
  for (std::size_t i = 0; i < std::size(kFormats); ++i) {
    if (name == kFormats[i].name) return static_cast<WeightFormat>(i);
    names += concat(i == 0                        ? "\""
                    : i + 1 < std::size(kFormats) ? ", \""
                                                  : " or \"",
                    kFormats[i].name, "\"");
  }
  refuse("format is \"", name, "\"; expected ", names);
}

const char* name_of(WeightFormat format) { return kernels::traits_of(format).name; }

std::optional<WeightFormat> format_of(const Weight& weight) {
  if (weight.format) return weight.format;
  for (std::size_t i = 0; i < std::size(kFormats); ++i) {
    const kernels::FormatTraits& traits = kFormats[i];
    // Only the two integer formats have block scales of one dtype.
    if (traits.element == kernels::WeightElement::kInteger &&
        (traits.storage == DType::kInt8) != (weight.values.dtype == DType::kInt8)) {
      continue;
    }
    if (weight.block_scales ? traits.group > 0 && traits.scale_type == weight.block_scales->dtype
                            : traits.group == 0 && traits.storage == weight.values.dtype) {
      return static_cast<WeightFormat>(i);
    }
  }
  return std::nullopt;
}

void quantize(const TensorView& weight, const Weight& to, const Context& context) {
  const ops::Checks check("quantize", {"weight", weight});
  const kernels::QuantizeParams params = quantize_params(check, {"weight", weight}, to);
  const bool on_gpu = ops::runs_on_gpu(check);
  if (params.rows == 0) return;

  if (!on_gpu) {
    kernels::cpu::quantize(params, ops::cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    const ops::GpuCall call(check, context);

    kernels::cuda::quantize(params, call.launch());
  }
}

}  // namespace fulmen
