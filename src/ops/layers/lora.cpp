#include "ops/layers/lora.h"

#include "kernels/cpu/layers/lora.h"
#include "kernels/cuda/layers/lora.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gemm/problem.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {
namespace {

kernels::Matrix dense_rows(const Checks& check, Argument tensor, std::int64_t rows,
                           std::int64_t columns, const char* meaning) {
  check.input(tensor);
  check.shape(tensor, {rows, columns}, meaning);
  if (columns > 1 && tensor.view.strides[1] != 1) {
    check.bad_value(tensor.name, " has stride ", tensor.view.strides[1], "; expected 1");
  }
  return matrix_of(tensor.view);
}

}  // namespace

std::int64_t lora_scratch(const LoraWeights& lora, std::int64_t tokens) {
  return tokens * kernels::ceil_div(lora.shape.inputs, kernels::LoraParams::kSplitInputs) *
         lora.shape.segments * lora.rank;
}

void add_lora(const TensorView& x, const LoraWeights& lora, const TensorView& tiles,
              const TensorView& sums, Activation activation, const TensorView& out,
              const TensorView& scratch, const Context& context) {
  const Checks check("add_lora", {"x", x});
  const kernels::LoraShape& shape = lora.shape;
  const std::int64_t tokens = x.shape[0];
  const std::int64_t slots = lora.weights.shape[0];
  const int columns = shape.outputs() / (is_gated(activation) ? 2 : 1);
  for (const Argument tensor : {Argument{"x", x}, {"sums", sums}, {"out", out}}) {
    check.floating(tensor);
  }
  check.same_dtype({"weights", lora.weights}, {"x", x});
  check.dtype({"tiles", tiles}, DType::kInt32);
  check.dtype({"scratch", scratch}, DType::kFloat32);
  check.shape({"scratch", scratch}, {lora_scratch(lora, tokens)}, "what lora_scratch gives");
  if (lora.rank <= 0 || lora.rank > shape.max_rank || lora.rank % kernels::kLoraRankUnit != 0) {
    check.bad_value("rank is ", lora.rank, "; expected a multiple of ", kernels::kLoraRankUnit,
                    " up to ", shape.max_rank);
  }
  if (is_gated(activation) && shape.segments > 1 &&
      (shape.segments > 2 || shape.ends[0] != columns)) {
    check.bad_value("a segment ends at ", shape.ends[0], "; expected one for each gated half");
  }
  const kernels::LoraParams params{
      .shape = shape,
      .rank = lora.rank,
      .tokens = static_cast<int>(tokens),
      .tile_count = static_cast<int>(tiles.shape[0]),
      .tiles = static_cast<const kernels::LoraTile*>(
          dense_rows(check, {"tiles", tiles}, tiles.shape[0], kLoraTileWords, "[N, a tile]").data),
      .terms = static_cast<const kernels::LoraTerm*>(
          dense_rows(check, {"terms", lora.terms}, slots,
                     std::int64_t{kLoraTermWords} * shape.segments, "[slots, the terms]")
              .data),
      .terms_stride = lora.terms.strides[0] / kLoraTermWords,
      .weights = dense_rows(check, {"weights", lora.weights}, slots, shape.elements(),
                            "[slots, elements]"),
      .x = dense_rows(check, {"x", x}, tokens, shape.inputs, "[T, inputs]"),
      .shrunk = static_cast<float*>(scratch.data),
      .sums = dense_rows(check, {"sums", sums}, tokens, shape.outputs(), "[T, outputs]"),
      .activation = static_cast<kernels::Activation>(activation),
      .out = dense_rows(check, {"out", out}, tokens, columns, "the activation's result")};
  if (is_empty(tiles)) return;
  if (!runs_on_gpu(check)) {
    kernels::cpu::lora(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::lora(params, GpuCall(check, context).launch());
  }
}

}  // namespace fulmen::ops
