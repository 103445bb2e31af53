// The formats of weights, and rounding to them.
#include "fulmen/weight.h"

#include <array>

#include "kernels/cpu/cpu.h"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/cuda/gemm/weights.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/weight_problem.h"

namespace fulmen {
namespace {

constexpr std::array kFormatNames{"fp8", "int8", "mxfp4", "nvfp4"};

kernels::QuantizeFp4Params quantize_params(const ops::Checks& check, ops::Argument weight,
                                           const Weight& to) {
  check.input(weight);
  check.floating(weight);
  check.rank(weight, 2, "[N, K]");
  check.output({"values", to.values});
  if (!format_of(to)) {
    check.fail(Error::Kind::kType, "values has dtype ", to.values.dtype,
               "; expected float8_e4m3fn, int8, or uint8 with block_scales");
  }
  if (!to.scales) check.bad_value("scales is absent; expected one for each row of weight");
  check.same_shape(ops::CheckedWeight(check, "values", to, 2).elements(), weight);
  const int rows = static_cast<int>(weight.view.shape[0]);
  const ops::Argument scales{"scales", *to.scales};
  check.shape(scales, {rows}, "one for each row of weight");
  if (rows > 1 && scales.view.strides[0] != 1) {
    check.bad_value("scales has stride ", scales.view.strides[0], "; expected 1");
  }
  if (to.block_scales) check.output({"block_scales", *to.block_scales});
  return {{.rows = rows,
           .columns = static_cast<int>(weight.view.shape[1]),
           .source = ops::matrix_of(weight.view),
           .target = ops::matrix_of(to.values),
           .scales = static_cast<float*>(scales.view.data)},
          to.block_scales ? ops::matrix_of(*to.block_scales) : kernels::Matrix{}};
}

}  // namespace

WeightFormat weight_format_named(std::string_view name) {
  for (std::size_t i = 0; i < kFormatNames.size(); ++i) {
    if (name == kFormatNames[i]) return static_cast<WeightFormat>(i);
  }
  refuse("format is \"", name, R"("; expected "fp8", "int8", "mxfp4" or "nvfp4")");
}

const char* name_of(WeightFormat format) {
  return kFormatNames.at(static_cast<std::size_t>(format));
}

std::optional<WeightFormat> format_of(const Weight& weight) {
  if (weight.block_scales) {
    return weight.block_scales->dtype == DType::kUInt8 ? WeightFormat::kMxfp4
                                                       : WeightFormat::kNvfp4;
  }
  if (weight.values.dtype == DType::kInt8) return WeightFormat::kInt8;
  if (weight.values.dtype == DType::kFloat8E4M3) return WeightFormat::kFp8;
  return std::nullopt;
}

void quantize(const TensorView& weight, const Weight& to, const Context& context) {
  const ops::Checks check("quantize", {"weight", weight});
  const kernels::QuantizeFp4Params params = quantize_params(check, {"weight", weight}, to);
  const bool on_gpu = ops::runs_on_gpu(check);
  if (params.rows == 0) return;

  if (!on_gpu) {
    const int threads = ops::cpu_threads(check, context);
    if (to.block_scales) return kernels::cpu::quantize_fp4(params, threads);
    kernels::cpu::quantize(params, threads);
  } else if constexpr (runtime::kBuild.cuda) {
    const ops::GpuCall call(check, context);
    if (to.block_scales) return kernels::cuda::quantize_fp4(params, call.launch());
    kernels::cuda::quantize(params, call.launch());
  }
}

}  // namespace fulmen
