#include "ops/layers/drafting.h"

#include <optional>

#include "kernels/cpu/layers/drafting.h"
#include "kernels/cuda/layers/drafting.h"
#include "ops/attention/problem.h"
#include "ops/backend_choice.h"
#include "ops/gemm/problem.h"
#include "ops/gpu_call.h"
#include "runtime/build.h"

namespace fulmen::ops {
namespace {

int extent(const TensorView& view, int axis) { return static_cast<int>(view.shape[axis]); }

/// By default it may have any float dtype.
kernels::Matrix checked_matrix(const Checks& check, Argument tensor, std::int64_t rows,
                               std::int64_t columns, const char* meaning,
                               std::optional<DType> dtype = std::nullopt) {
  check.input(tensor);
  dtype ? check.dtype(tensor, *dtype) : check.floating(tensor);
  check.shape(tensor, {rows, columns}, meaning);
  return matrix_of(tensor.view);
}

void spread(const Checks& check, const kernels::SpreadParams& params, const Context& context) {
  if (!runs_on_gpu(check)) {
    kernels::cpu::spread_logits(params);
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::spread_logits(params, GpuCall(check, context).launch());
  }
}

}  // namespace

void spread_logits(const TensorView& logits, const TensorView& columns, const TensorView& out,
                   const Context& context) {
  const Checks check("spread_logits", {"logits", logits});
  check.output({"out", out});
  const int rows = extent(logits, 0);
  const int known = extent(logits, 1);
  const int tokens = extent(columns, 0);
  const kernels::SpreadParams params{
      .rows = rows,
      .known = known,
      .tokens = tokens,
      .logits = checked_matrix(check, {"logits", logits}, rows, known, "[R, N]", DType::kFloat32),
      .columns = index_list(check, {"columns", columns}, "[V]"),
      .out = checked_matrix(check, {"out", out}, rows, tokens, "[R, V]", DType::kFloat32)};
  if (!is_empty(out)) spread(check, params, context);
}

void rescore_logits(const TensorView& states, const TensorView& weight, const TensorView& logits,
                    const Context& context) {
  const Checks check("rescore_logits", {"logits", logits});
  check.output({"logits", logits});
  const int rows = extent(logits, 0);
  const int tokens = extent(logits, 1);
  const int columns = extent(states, 1);
  const auto in_chunks = [&](Argument tensor, int count, const char* meaning) {
    constexpr std::int64_t kChunk = 16;
    const kernels::Matrix matrix = checked_matrix(check, tensor, count, columns, meaning);
    check.same_dtype(tensor, {"states", states});
    if (matrix.column_stride != 1 || reinterpret_cast<std::uintptr_t>(matrix.data) % kChunk != 0 ||
        (matrix.row_stride | columns) * size_of(matrix.dtype) % kChunk != 0) {
      check.bad_value(tensor.name, " has other rows than dense, aligned chunks of 16 bytes");
    }
    return matrix;
  };
  const kernels::RescoreParams params{
      .rows = rows,
      .tokens = tokens,
      .columns = columns,
      .states = in_chunks({"states", states}, rows, "[R, K]"),
      .weight = in_chunks({"weight", weight}, tokens, "[V, K]"),
      .logits = checked_matrix(check, {"logits", logits}, rows, tokens, "[R, V]", DType::kFloat32)};
  if (is_empty(logits)) return;
  if (!runs_on_gpu(check)) {
    kernels::cpu::rescore_logits(params);
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::rescore_logits(params, GpuCall(check, context).launch());
  }
}

void block_conv(const TensorView& x, const TensorView& weights, const TensorView& changes,
                int block, const TensorView& out, const Context& context) {
  const Checks check("block_conv", {"x", x});
  check.output({"out", out});
  const int rows = extent(x, 0);
  const int columns = extent(x, 1);
  const int taps = extent(weights, 0);
  const int groups = taps > 0 ? extent(changes, 1) / taps : 0;
  if (block < 1 || groups < 1 || columns % groups != 0) {
    check.bad_value("x has ", columns, " columns in ", groups, " groups, and block is ", block,
                    "; expected equal groups and a positive block");
  }
  const kernels::BlockConvParams params{
      .rows = rows,
      .columns = columns,
      .block = block,
      .taps = taps,
      .groups = groups,
      .x = checked_matrix(check, {"x", x}, rows, columns, "[T, C]"),
      .weights = checked_matrix(check, {"weights", weights}, taps, columns, "[taps, C]"),
      .changes = checked_matrix(check, {"changes", changes}, rows, std::int64_t{taps} * groups,
                                "[T, taps * groups]"),
      .out = checked_matrix(check, {"out", out}, rows, columns, "[T, C]")};
  if (is_empty(out)) return;
  if (!runs_on_gpu(check)) {
    kernels::cpu::block_conv(params);
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::block_conv(params, GpuCall(check, context).launch());
  }
}

void score_path(const Candidates& candidates, const TensorView& predecessors,
                const TensorView& successors, const TensorView& out, const Context& context) {
  constexpr DType kFloat = DType::kFloat32;
  const Checks check("score_path", {"out", out});
  check.output({"out", out});
  const int rows = extent(out, 0);
  const int vocabulary = extent(out, 1);
  const int sequences = extent(candidates.anchors, 0);
  const int count = extent(candidates.tokens, 1);
  const int rank = extent(candidates.context, 1);
  if (sequences < 1 || rows % sequences != 0 || count < 1 || count > kernels::kMostCandidates) {
    check.bad_value("there are ", rows, " slots of ", count, " candidates for ", sequences,
                    " sequences; expected equally many for each, of 1 to ",
                    kernels::kMostCandidates);
  }
  const kernels::PathParams params{
      .sequences = sequences,
      .slots = rows / sequences,
      .candidates = count,
      .rank = rank,
      .vocabulary = vocabulary,
      .anchors = index_list(check, {"anchors", candidates.anchors}, "[B]"),
      .tokens = checked_matrix(check, {"tokens", candidates.tokens}, rows, count, "[R, K]",
                               DType::kInt32),
      .scores = checked_matrix(check, {"scores", candidates.scores}, rows, count, "[R, K]", kFloat),
      .context =
          checked_matrix(check, {"context", candidates.context}, rows, rank, "[R, rank]", kFloat),
      .predecessors =
          checked_matrix(check, {"predecessors", predecessors}, vocabulary, rank, "[V, rank]"),
      .successors =
          checked_matrix(check, {"successors", successors}, vocabulary, rank, "[V, rank]"),
      .out = checked_matrix(check, {"out", out}, rows, vocabulary, "[R, V]", kFloat)};
  if (is_empty(out)) return;
  spread(check, {rows, 0, vocabulary, {}, {}, params.out}, context);
  if (!runs_on_gpu(check)) {
    kernels::cpu::score_path(params);
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::score_path(params, GpuCall(check, context).launch());
  }
}

}  // namespace fulmen::ops
