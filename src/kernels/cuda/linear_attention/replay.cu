// One layer's states are too few to keep the memory busy, so all layers share a launch. The time is
// then that of reading and writing the states.
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/linear_attention/recurrence.cuh"
#include "kernels/cuda/linear_attention/replay.h"

namespace fulmen::kernels::cuda {
namespace {

using namespace recurrent;

/// A block takes some columns of a head, and its share of the convolution's channels.
template <int kDim, bool kInRuns>
__global__ void __launch_bounds__(kThreads, kDim <= 128 ? 3 : 2)
    replay_kernel(const __grid_constant__ ReplayParams params) {
  __shared__ Stage<kDim> stage;
  alignas(DeltaProblem) __shared__ std::byte problem_bytes[sizeof(DeltaProblem)];
  const int parts = ceil_div(params.value_dim, kColumns);
  const int blocks = parts * params.heads;
  const int block = static_cast<int>(blockIdx.x) % blocks;
  const int job = static_cast<int>(blockIdx.x) / blocks;
  const int first_column = block % parts * kColumns;
  const int head = block / parts;
  const ReplayedLayer& layer = params.layers[job % params.layer_count];
  pdl_wait();
  pdl_trigger();

  const ReplayRow& row = params.rows[job / params.layer_count];
  auto& problem = *reinterpret_cast<DeltaProblem*>(problem_bytes);
  if (threadIdx.x == 0) problem = params.problem_of(layer, row);
  __syncthreads();
  LaneState<kDim, kInRuns> state(problem, head, first_column + lane_column());
  state.load(problem.initial, row.initial_slot);
#pragma unroll 1
  for (int token = 0; token < row.tokens; ++token) {
    if (token % kStagedTokens == 0) {
      if (token > 0) __syncthreads();
      stage.fill(problem, {0, token, head}, row.tokens, first_column);
      __syncthreads();
    }
    state.advance(stage, token % kStagedTokens, lane_column());
    if (token + 1 == row.snapshot_tokens) state.store(problem.initial, row.snapshot_slot);
  }
  state.store(problem.initial, row.final_slot);

  for (int channel = block * kThreads + static_cast<int>(threadIdx.x); channel < params.channels();
       channel += blocks * kThreads) {
    params.element_bytes == 2 ? params.slide<std::uint16_t>(layer, row, channel)
                              : params.slide<std::uint32_t>(layer, row, channel);
  }
}

template <int kDim, bool kInRuns>
void launch_replay(const ReplayParams& params, const Launch& launch) {
  const int blocks =
      params.sequences * params.layer_count * params.heads * ceil_div(params.value_dim, kColumns);
  launch_kernel<replay_kernel<kDim, kInRuns>>(params, {blocks, kThreads}, launch, "replay_states");
}

}  // namespace

/// As with the recurrent kernel, all builds give the same bits.
void replay_states(const ReplayParams& params, const Launch& launch) {
  if (params.key_dim <= 128 && params.value_dim % 4 == 0)
    return launch_replay<128, true>(params, launch);
  launch_replay<kMaxDeltaKeyDim, false>(params, launch);
}

}  // namespace fulmen::kernels::cuda
