#include "kernels/cuda/sm90/paged_ends.h"

#include "kernels/cuda/common/elements.cuh"
#include "kernels/cuda/sm90/launch.cuh"
#include "kernels/cuda/sm90/paged_layout.cuh"

namespace fulmen::kernels::sm90 {
namespace {

constexpr int kThreads = 128;
constexpr const char* kWhat = "paged_attention";

__global__ void clear_kernel(int* counter) {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  *counter = 0;
}

struct MergeArguments {
  PagedResults results;
  int group;
  int parts;  ///< Blocks for each tile.
};

/// Four columns of one row.
FULMEN_DEVICE void merge_columns(const MergeArguments& arguments, const cuda::MergeTask& task,
                                 int kv_head, int row, int column) {
  constexpr int kInFlight = 16;
  const PagedResults& results = arguments.results;
  const cuda::ScoreScale scale = results.score_scale(kv_head);
  const float value_scale = results.v_scale[kv_head];
  cuda::RowWeights total;
  float sums[4] = {};
  for (int first = 0; first < task.count; first += kInFlight) {
    float4 outputs[kInFlight];
    float2 weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float* partial =
          results.partials.at(task.slot + lesser(first + i, task.count - 1), kv_head, row);
      outputs[i] = *reinterpret_cast<const float4*>(partial + column);
      weights[i] = *reinterpret_cast<const float2*>(partial + results.partials.columns);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // Folding in nothing changes no bit.
      const bool exists = first + i < task.count;
      const auto blend =
          total.fold({exists ? weights[i].x : -cuda::kInfinity, weights[i].y}, scale);
      const float later[] = {outputs[i].x, outputs[i].y, outputs[i].z, outputs[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] = blend(sums[j], exists ? later[j] : 0.0F);
    }
  }

  const TokenHead place = TokenHead::of(task.rows, row, kv_head, arguments.group);
  const HeadTensor& out = results.out.tensor;
  const std::int64_t start = out.offset(task.rows.batch, place.token, place.head);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (column + j >= results.out.head_dim) break;
    cuda::store_float(out.data, out.dtype, start + (column + j) * out.dim_stride,
                      __fmul_rn(sums[j], total.normaliser(value_scale)));
  }
  if (results.lse.data != nullptr && column == 0) {
    results.lse.at(task.rows.batch, place.token, place.head) = total.lse(scale);
  }
}

__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ MergeArguments arguments) {
  const int kv_heads = arguments.results.partials.kv_heads;
  const int quads = ceil_div(arguments.results.out.head_dim, 4);
  const int tiles = static_cast<int>(gridDim.x) / arguments.parts;
  const int tile = static_cast<int>(blockIdx.x) % tiles;
  const int first = static_cast<int>(blockIdx.x / tiles * kThreads + threadIdx.x);
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();

  const cuda::MergeTask task = arguments.results.tasks[tile / kv_heads];
  if (task.count == 0) return;
  for (int i = first; i < task.rows.count * quads; i += arguments.parts * kThreads) {
    merge_columns(arguments, task, tile % kv_heads, i / quads, i % quads * 4);
  }
}

}  // namespace

void clear_counter(int* counter, const cuda::Launch& launch) {
  launch_kernel<clear_kernel>(counter, {1, 1}, launch, kWhat);
}

void merge_partials(const PagedResults& results, const cuda::PagedPlan& plan,
                    const cuda::Launch& launch) {
  constexpr int kMostParts = 4;
  const int quads = plan.slot_rows * ceil_div(plan.problem.head_dim, 4);
  const int parts = lesser(ceil_div(quads, kThreads), kMostParts);
  launch_kernel<merge_kernel>(MergeArguments{results, plan.group, parts},
                              {plan.shares * plan.problem.kv_heads * parts, kThreads}, launch,
                              kWhat);
}

}  // namespace fulmen::kernels::sm90
