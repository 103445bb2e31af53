#include "ops/layers/layers.h"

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
      .out = matrix_of(out)};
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
                  const TensorView& out, const Context& context) {
  const Argument rows{"x", x};
  const Argument weight{"weight", norm.weight};
  const Checks check("add_and_norm", rows);
  check.output(rows);
  check.floating(rows);
  if (x.rank != 3) check.rank(rows, 2, "[T, C] (or [T, H, C])");
  check.input(weight);
  check.floating(weight);
  check.shape(weight, {x.shape[x.rank - 1]}, "the last axis of x");
  check.output({"out", out});
  const kernels::NormParams params{
      .batch = x.rank == 3 ? static_cast<int>(x.shape[0]) : 1,
      .rows = static_cast<int>(x.shape[x.rank - 2]),
      .columns = static_cast<int>(x.shape[x.rank - 1]),
      .x = matrix_of(x),
      .addend = addend ? floats_like(check, {"addend", *addend}, rows) : kernels::Matrix{},
      .weight = matrix_of(norm.weight),
      .bias = norm.bias ? floats_like(check, {"bias", *norm.bias}, weight) : kernels::Matrix{},
      .centered = norm.centered,
      .epsilon = norm.epsilon,
      .out = floats_like(check, {"out", out}, rows)};
  if (is_empty(x)) return;
  if (!runs_on_gpu(check)) {
    kernels::cpu::norm(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::norm(params, GpuCall(check, context).launch());
  }
}

}  // namespace fulmen::ops
