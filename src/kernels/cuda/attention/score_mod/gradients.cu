#include "kernels/cuda/attention/score_mod/gradients.h"

#include "kernels/cuda/attention/backward_preprocess.h"
#include "kernels/cuda/attention/score_mod/bias_gradient.cuh"
#include "kernels/cuda/device/warp.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr const char* kWhat = "attention_backward";
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

/// Sums that were made in parts, as contiguous fp32 [part, batch, head, query, key].
struct PartsArguments {
  const float* parts;
  int count;
  ScoreAxes extents;  ///< In elements.
  ScoreTensor target;
};

__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const __grid_constant__ PartsArguments arguments) {
  pdl_trigger();
  pdl_wait();
  const auto& [parts, count, extents, target] = arguments;
  const std::int64_t element = blockIdx.x * kThreads + threadIdx.x;
  if (element >= extents.count()) return;
  float sum = 0.0F;
#pragma unroll 8
  for (int part = 0; part < count; ++part) sum += parts[part * extents.count() + element];
  const ScoreAxes at = extents.at(element);
  store_float(target.data, target.dtype, target.offset(at.batch, at.heads, at.queries, at.keys),
              sum);
}

void add_parts(const PartsArguments& arguments, const Launch& launch) {
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(arguments.extents.count(), kThreads));
  launch_kernel<add_parts_kernel>(arguments, {blocks, kThreads}, launch, kWhat);
}

/// Enough for a few blocks on each multiprocessor, if there are as many terms.
int parts_for(std::int64_t results, std::int64_t terms, const Launch& launch) {
  return static_cast<int>(
      max<std::int64_t>(min(6 * launch.multiprocessors / max<std::int64_t>(results, 1), terms), 1));
}

struct SinkArguments {
  AttentionProblem problem;
  HeadValues sinks;
  HeadTensor out, dout;
  RowTensor lse, dlse;
  int value_dim;
  float* parts;
};

/// A sink's gradient is the sum over its rows of its probability times (dlse - out . dout). A block
/// takes one part of one head, and a warp one row at a time.
__global__ void __launch_bounds__(kThreads)
    sink_gradient_kernel(const __grid_constant__ SinkArguments arguments) {
  pdl_trigger();
  pdl_wait();
  const auto& [problem, sinks, out, dout, lse, dlse, value_dim, parts] = arguments;
  const int head = static_cast<int>(blockIdx.x % problem.heads);
  const float sink = load_float(sinks.data, sinks.dtype, sinks.offset(0, head));
  const std::int64_t tokens = std::int64_t{problem.tensor_batch()} * problem.q_rows;
  float sum = 0.0F;
  for (std::int64_t token = blockIdx.x / problem.heads * kWarps + threadIdx.x / 32; token < tokens;
       token += gridDim.x / problem.heads * kWarps) {
    const auto batch = static_cast<int>(token / problem.q_rows);
    const auto row = static_cast<int>(token % problem.q_rows);
    const float row_lse = lse.at(batch, row, head);
    if (row_lse == -kInfinity) continue;
    float term = lane_index() == 0 && dlse.data != nullptr ? dlse.at(batch, row, head) : 0.0F;
    for (int d = lane_index(); d < value_dim; d += 32) {
      const float value =
          load_float(out.data, out.dtype, out.offset(batch, row, head) + d * out.dim_stride);
      const float gradient = load_float(dout.data, dout.dtype, dout.offset(batch, row, head) + d);
      if (value != 0.0F) term -= value * gradient;  // A row with no key may have any dout.
    }
    sum += expf(sink - row_lse) * term;
  }
  sum = warp_fold(sum, plus<float>);
  auto& of_warps = dynamic_shared<float[kWarps]>();
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += of_warps[warp];
  parts[blockIdx.x] = sum;
}

int sink_parts(const AttentionProblem& problem, const Launch& launch) {
  return parts_for(problem.heads, std::int64_t{problem.tensor_batch()} * problem.q_rows / kWarps,
                   launch);
}

void sink_gradient(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                   const HeadValues& dsinks, const Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const int count = sink_parts(problem, launch);
  auto* parts = static_cast<float*>(params.workspace);
  launch_kernel<sink_gradient_kernel>(
      SinkArguments{problem, mod_params.sinks, params.out, params.dout, params.lse, params.dlse,
                    mod_params.value_dim, parts},
      {count * problem.heads, kThreads, kWarps * sizeof(float)}, launch, kWhat);
  add_parts({parts,
             count,
             {1, problem.heads, 1, 1},
             {dsinks.data, 0, dsinks.head_stride, 0, 0, dsinks.dtype}},
            launch);
}

/// The workspace has the LSEs, the deltas, and then the parts.
struct BiasPlan {
  PaddedRows rows;
  std::int64_t row_floats;
  ScoreAxes extents, tiles, terms;
  int parts;

  BiasPlan(const AttentionProblem& problem, const ScoreModGradients& gradients,
           const Launch& launch)
      : rows(problem, kBiasTile),
        row_floats(rows.start(problem.heads, 0)),
        extents{gradients.batch, gradients.heads, gradients.queries, gradients.keys},
        tiles{extents.batch, extents.heads, ceil_div(extents.queries, kBiasTile),
              ceil_div(extents.keys, kBiasTile)},
        terms{extents.batch == 1 ? problem.batch : 1, extents.heads == 1 ? problem.heads : 1,
              extents.queries == 1 ? ceil_div(problem.q_rows, kBiasTile) : 1,
              extents.keys == 1 ? ceil_div(problem.k_rows, kBiasTile) : 1},
        parts(parts_for(tiles.count(), terms.count(), launch)) {}

  [[nodiscard]] std::size_t bytes() const {
    return sizeof(float) * (2 * row_floats + (parts > 1 ? parts * extents.count() : 0));
  }
};

template <typename T>
void launch_as(const BiasArguments& arguments, const Launch& launch) {
  const auto blocks = min<std::int64_t>(arguments.tiles.count() * arguments.parts, 1 << 30);
  launch_kernel<bias_gradient_kernel<T>>(
      arguments, {static_cast<int>(blocks), kPanelThreads, sizeof(typename BiasBlock<T>::Shared)},
      launch, kWhat);
}

void launch_bias_gradient(const BiasArguments& arguments, const Launch& launch) {
  if (arguments.q.dtype == DType::kFloat32) return launch_as<float>(arguments, launch);
  if (arguments.q.dtype == DType::kFloat16) return launch_as<__half>(arguments, launch);
  launch_as<__nv_bfloat16>(arguments, launch);
}

void bias_gradient(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                   const ScoreModGradients& gradients, BiasKernel faster, const Launch& launch) {
  const BiasPlan plan(params.problem, gradients, launch);
  const ScoreAxes& extents = plan.extents;
  if (extents.count() == 0) return;
  auto* floats = static_cast<float*>(params.workspace);
  const QueryStatistics statistics{plan.rows, floats, floats + plan.row_floats};
  float* parts = floats + 2 * plan.row_floats;
  const std::int64_t plane = std::int64_t{extents.queries} * extents.keys;
  const ScoreTensor first_part{parts, plane * extents.heads, plane, extents.keys, 1};
  const BiasArguments arguments{params.problem,
                                mod_params,
                                params.q,
                                params.k,
                                params.v,
                                params.dout,
                                statistics,
                                plan.tiles,
                                plan.terms,
                                extents.queries,
                                extents.keys,
                                plan.parts,
                                plan.parts > 1 ? first_part : gradients.dbias,
                                extents.count()};
  prepare_queries(params, mod_params.value_dim, statistics, nullptr, 0, launch);
  if (faster == nullptr || !faster(arguments, launch)) launch_bias_gradient(arguments, launch);
  if (plan.parts > 1) add_parts({parts, plan.parts, extents, gradients.dbias}, launch);
}

}  // namespace

std::size_t score_mod_gradients_workspace(const AttentionBackwardParams& params,
                                          const ScoreModParams&, const ScoreModGradients& gradients,
                                          const Launch& launch) {
  const AttentionProblem& problem = params.problem;
  return max(sizeof(float) * problem.heads * sink_parts(problem, launch),
             gradients.dbias.present() ? BiasPlan(problem, gradients, launch).bytes() : 0);
}

void score_mod_gradients(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                         const ScoreModGradients& gradients, BiasKernel faster,
                         const Launch& launch) {
  if (gradients.dsinks.present()) sink_gradient(params, mod_params, gradients.dsinks, launch);
  if (gradients.dbias.present()) bias_gradient(params, mod_params, gradients, faster, launch);
}

}  // namespace fulmen::kernels::cuda
