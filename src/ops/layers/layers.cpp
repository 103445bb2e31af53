#include "ops/layers/layers.h"

#include "core/views.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda/layers/layers.h"
#include "ops/attention/problem.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gemm/problem.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {
namespace {

kernels::Lookup lookup_of(const Checks& check, const char* table_name, const char* ids_name,
                          const Lookup& given, const TensorView& out) {
  const Argument table{table_name, given.table};
  const Argument ids{ids_name, given.ids};
  check.input(table);
  check.floating(table);
  check.rank(table, 2, "[N, C]");
  check.shape(table, {table.view.shape[0], out.shape[1]}, "the columns of out");
  const kernels::IndexList list = index_list(check, ids, "[T]");
  check.shape(ids, {out.shape[0]}, "one for each row of out");
  const kernels::Range held{given.rows_before,
                            given.rows_before + static_cast<int>(table.view.shape[0])};
  kernels::Lookup lookup{matrix_of(table.view), held.end + given.rows_after, list, {}, 0, held};
  if (given.forwarded) {
    lookup.forwarded = index_list(check, {"forwarded", *given.forwarded}, "[F]");
    lookup.forwarded_count = static_cast<int>(given.forwarded->shape[0]);
  }
  return lookup;
}

void check_ids(const Checks& check, const char* name, const kernels::Lookup& lookup, int count) {
  for (int i = 0; i < count; ++i) {
    if (lookup.ids[i] == lookup.row(i) || lookup.is_forwarded(lookup.ids[i])) continue;
    check.bad_value(name, "[", i, "] is ", lookup.ids[i], "; expected 0 to ",
                    lookup.table_rows - 1);
  }
}

kernels::Matrix floats_like(const Checks& check, Argument tensor, Argument like) {
  check.input(tensor);
  check.floating(tensor);
  check.same_shape(tensor, like);
  return matrix_of(tensor.view);
}

float* float_list(const Checks& check, Argument list, std::int64_t size) {
  check.input(list);
  check.dtype(list, DType::kFloat32);
  check.shape(list, {size}, "one for each row");
  if (size > 1 && list.view.strides[0] != 1) {
    check.bad_value(list.name, " has stride ", list.view.strides[0], "; expected 1");
  }
  return static_cast<float*>(list.view.data);
}

void set_weights(const Checks& check, const Norm& norm, const TensorView& x,
                 kernels::NormParams& params) {
  if (!norm.weight) return;
  const Argument weight{"weight", *norm.weight};
  check.input(weight);
  check.floating(weight);
  if (x.rank == 3 && weight.view.rank == 2) {
    check.shape(weight, {params.rows, params.columns}, "the last two axes of x");
  } else {
    check.shape(weight, {params.columns}, "the last axis of x");
  }
  params.weight = matrix_of(weight.view);
  if (norm.bias) params.bias = floats_like(check, {"bias", *norm.bias}, weight);
}

/// Absent without a weight.
kernels::Matrix rms_weight(const Checks& check, const Norm& norm, std::int64_t columns) {
  if (!norm.weight) return {};
  const Argument weight{"weight", *norm.weight};
  check.input(weight);
  check.floating(weight);
  check.shape(weight, {columns}, "the last axis of x");
  if (norm.centered || norm.bias) check.bad_value("a norm is a LayerNorm; expected an RMSNorm");
  return matrix_of(weight.view);
}

[[maybe_unused]] kernels::Fp8Rows fp8_rows(const Checks& check, const std::optional<Weight>& fp8,
                                           Argument x) {
  if (!fp8) return {};
  const Argument values{"fp8", fp8->values};
  check.output(values);
  check.dtype(values, DType::kFloat8E4M3);
  check.rank(x, 2, "[T, C], with fp8");
  check.same_shape(values, x);
  return {matrix_of(values.view),
          float_list(check, {"scales", fp8->scales.value_or(TensorView{})}, x.view.shape[0])};
}

}  // namespace

void embedding(const Lookup& tokens, const std::optional<Lookup>& positions, const TensorView& out,
               const Context& context) {
  const Checks check("embedding", {"out", out});
  check.output({"out", out});
  check.floating({"out", out});
  check.rank({"out", out}, 2, "[T, C]");
  const kernels::EmbeddingParams params{
      .rows = static_cast<int>(out.shape[0]),
      .columns = static_cast<int>(out.shape[1]),
      .tokens = lookup_of(check, "token table", "tokens", tokens, out),
      .positions = positions ? lookup_of(check, "position table", "positions", *positions, out)
                             : kernels::Lookup{},
      .out = matrix_of(out),
      .scale = tokens.scale};
  if (is_empty(out)) return;
  if (!runs_on_gpu(check)) {
    check_ids(check, "tokens", params.tokens, params.rows);
    if (positions) check_ids(check, "positions", params.positions, params.rows);
    kernels::cpu::embedding(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::embedding(params, GpuCall(check, context).launch());
  }
}

void add_and_norm(const TensorView& x, const std::optional<TensorView>& addend, const Norm& norm,
                  const TensorView& out, const Context& context, const NormOptions& options) {
  const Argument rows{"x", x};
  const Checks check("add_and_norm", rows);
  check.output(rows);
  check.floating(rows);
  if (x.rank != 3) check.rank(rows, 2, "[T, C] (or [T, H, C])");
  check.output({"out", out});
  kernels::NormParams params{
      .batch = x.rank == 3 ? static_cast<int>(x.shape[0]) : 1,
      .rows = static_cast<int>(x.shape[x.rank - 2]),
      .columns = static_cast<int>(x.shape[x.rank - 1]),
      .x = matrix_of(x),
      .addend = addend ? floats_like(check, {"addend", *addend}, rows) : kernels::Matrix{},
      .weight = {},
      .bias = {},
      .centered = norm.centered,
      .epsilon = norm.epsilon,
      .out = floats_like(check, {"out", out}, rows),
      .addend_scale = options.addend_scale,
      .sum_scale = addend ? options.sum_scale : 1,
      .addend_weight =
          rms_weight(check, addend ? options.addend_norm : Norm{}, x.shape[x.rank - 1]),
      .addend_epsilon = options.addend_norm.epsilon};
  set_weights(check, norm, x, params);
  if (is_empty(x)) return;
  if (!runs_on_gpu(check)) {
    kernels::cpu::norm(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    params.fp8 = fp8_rows(check, options.fp8, rows);
    if (!kernels::cuda::norm_holds_rows(params)) params.fp8 = {};
    kernels::cuda::norm(params, GpuCall(check, context).launch());
  }
  if (options.fp8 && !params.fp8.is_given()) quantize(out, *options.fp8, context);
}

void scale_rows(const TensorView& x, const TensorView& out, const ScaleOptions& options,
                const Context& context) {
  const Argument rows{"out", out};
  const Checks check("scale_rows", rows);
  check.output(rows);
  check.floating(rows);
  check.rank(rows, 2, "[T, C]");
  std::optional<TensorView> gates = options.gates;
  if (gates && gates->rank == 2 && gates->shape[1] == 1) {
    gates->shape[1] = out.shape[1];
    gates->strides[1] = 0;
  }
  const auto if_given = [&](const char* name, const std::optional<TensorView>& view) {
    return view ? floats_like(check, {name, *view}, rows) : kernels::Matrix{};
  };
  kernels::ScaleRowsParams params{.rows = static_cast<int>(out.shape[0]),
                                  .columns = static_cast<int>(out.shape[1]),
                                  .x = floats_like(check, {"x", x}, rows),
                                  .gates = if_given("gates", gates),
                                  .addend = if_given("addend", options.addend),
                                  .out = matrix_of(out),
                                  .gate_function = options.gate_function,
                                  .factor = options.factor,
                                  .softcap = options.softcap.value_or(0)};
  if (options.row_factors && options.row_ids) {
    params.row_ids = index_list(check, {"row_ids", *options.row_ids}, "[T]");
    check.shape({"row_ids", *options.row_ids}, {params.rows}, "one for each row of out");
    params.row_factor_count = static_cast<int>(options.row_factors->shape[0]);
    params.row_factors =
        float_list(check, {"row_factors", *options.row_factors}, params.row_factor_count);
  }
  if (is_empty(out)) return;
  if (!runs_on_gpu(check)) {
    kernels::cpu::scale_rows(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::scale_rows(params, GpuCall(check, context).launch());
  }
}

void gate_heads(const TensorView& x, const Norm& norm, const TensorView& gates,
                kernels::GateFunction function, const std::optional<Weight>& fp8,
                const Context& context) {
  const Checks check("gate_heads", {"x", x});
  check.rank({"x", x}, 3, "[T, H, D]");
  const TensorView rows = merge_last(x);
  if constexpr (runtime::kBuild.cuda) {
    if (!is_empty(x) && runs_on_gpu(check)) {
      const Argument tokens{"x", rows};
      check.output(tokens);
      const kernels::GateHeadsParams params{
          .gating = {.rows = static_cast<int>(rows.shape[0]),
                     .columns = static_cast<int>(rows.shape[1]),
                     .x = floats_like(check, tokens, tokens),
                     .gates = floats_like(check, {"gates", gates}, tokens),
                     .addend = {},
                     .out = {},
                     .gate_function = function},
          .head_dim = static_cast<int>(x.shape[2]),
          .weight = rms_weight(check, norm, x.shape[2]),
          .epsilon = norm.epsilon,
          .fp8 = fp8_rows(check, fp8, tokens)};
      if (kernels::cuda::gate_heads_takes(params))
        return kernels::cuda::gate_heads(params, GpuCall(check, context).launch());
    }
  }
  if (norm.weight) add_and_norm(x, {}, norm, x, context);
  scale_rows(rows, rows, {.gates = gates, .gate_function = function}, context);
  if (fp8) quantize(rows, *fp8, context);
}

void rotate(const TensorView& x, const TensorView& cos, const TensorView& sin,
            const TensorView& positions, const Context& context) {
  const Argument heads{"x", x};
  const Argument table{"cos", cos};
  const Checks check("rotate", heads);
  check.output(heads);
  check.floating(heads);
  check.rank(heads, 3, "[T, H, D]");
  check.rank(table, 2, "[positions, pairs]");
  if (is_empty(cos) || 2 * cos.shape[1] > x.shape[2]) {
    check.bad_value("cos has shape ", shape_of(cos), "; expected 1 to ", x.shape[2] / 2,
                    " columns");
  }
  const kernels::RotateParams params{
      .tokens = static_cast<int>(x.shape[0]),
      .heads = static_cast<int>(x.shape[1]),
      .pairs = static_cast<int>(cos.shape[1]),
      .x = matrix_of(x),
      .cos = floats_like(check, table, table),
      .sin = floats_like(check, {"sin", sin}, table),
      .positions = static_cast<int>(cos.shape[0]),
      .token_positions = index_list(check, {"positions", positions}, "[T]")};
  check.shape({"positions", positions}, {params.tokens}, "one for each token of x");
  if (is_empty(x)) return;
  if (!runs_on_gpu(check)) {
    kernels::cpu::rotate(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::rotate(params, GpuCall(check, context).launch());
  }
}

}  // namespace fulmen::ops
