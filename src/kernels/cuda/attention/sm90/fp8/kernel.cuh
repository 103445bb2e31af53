// Attention forward on Hopper, with both products in FP8.
//
// Algorithm. The tiles, turns and stream of blocks are those of attention/sm90/forward/kernel.cuh.
// A first kernel transposes V (value_panels.h). P is rounded to e4m3 against a reference that
// follows the scores up and down (softmax.cuh), and every few blocks the output leaves the tensor
// cores' short accumulator (promoted_accumulator.cuh).
//
// Shared memory (layout.cuh). Q for each warpgroup; a ring of K blocks and one of V blocks; 16 rows
// for each warp, which are its bank and then its output; a ring of tiles, with their heads' scales.
//
// Barriers. As in attention/sm90/forward/kernel.cuh, clusters of two included.
#pragma once

#include "kernels/cuda/attention/sm90/fp8/consumer.cuh"
#include "kernels/cuda/attention/sm90/fp8/producer.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"

namespace fulmen::kernels::sm90::fp8 {

template <int kHeadDim>
__global__ void __launch_bounds__(block_threads(config_for(kHeadDim).groups), 1)
    forward_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Config kConfig = config_for(kHeadDim);
  auto& shared = dynamic_shared<Shared<kConfig>>();
  const QueryWork& work = arguments.work;
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) init_stream_barriers(shared, work.cluster());
  if (warp == 1 && elect_one()) {
    prefetch_map(arguments.q);
    prefetch_map(arguments.k);
  }
  publish_barriers(work.cluster() > 1);
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    give_registers<producer_registers(kConfig.groups)>();
    if (!elect_one()) return;
    if (warp == 0) schedule_and_load_queries(arguments, shared);
    if (warp == 1) load_key_blocks(work, shared.queue, arguments.k, shared.k, shared.k_pipeline);
    if (warp == 2) load_value_blocks(arguments, shared);
  } else {
    take_registers<consumer_registers(kConfig.groups)>();
    Consumer<kConfig>(arguments, shared, warp - 4).run();
  }
}

/// q or k in the tiles' unit of 16 bits. An odd head dim is followed by a zero.
inline HeadTensor in_pairs(const HeadTensor& tensor) {
  return {.data = tensor.data,
          .batch_stride = tensor.batch_stride / 2,
          .row_stride = tensor.row_stride / 2,
          .head_stride = tensor.head_stride / 2,
          .dtype = DType::kBFloat16};
}

template <int kHeadDim>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch) {
  constexpr Config kConfig = config_for(kHeadDim);
  static_assert(sizeof(Shared<kConfig>) <= kSharedMemoryLimit);
  const AttentionProblem& problem = params.problem;
  const ValuePanels panels(problem, kConfig.head_dim);
  auto* values = static_cast<std::byte*>(params.workspace);
  // Narrow heads are bound by their exponentials, and gain nothing from shared loads.
  const Pairing pairing = kHeadDim >= 128 ? best_pairing(problem, kConfig.tile()) : Pairing::kNone;
  const QueryWork work(problem, kConfig.tile(), pairing, values + panels.bytes(), launch);
  transpose_values(problem, params.v, mod_params.value_dim, panels, values, launch);

  constexpr int kColumns = panel_columns(kConfig.head_dim / 2);
  const int pairs = ceil_div(problem.head_dim, 2);
  const CUtensorMap q = query_map(problem, in_pairs(params.q), {kGroupRows, kColumns}, pairs);
  const Box key_box{kConfig.keys / work.cluster(), kColumns};
  // TMA stores whole 16-byte chunks, even at the end of a row.
  const bool out_by_tma =
      cuda::is_plain_16_bit(params.out, query_shape(problem, mod_params.value_dim));
  const Box out_box{16, panel_columns(kConfig.head_dim)};
  const Arguments arguments{
      .q = q,
      .k = key_map(problem, in_pairs(params.k), key_box, pairs),
      .out_map = out_by_tma ? query_map(problem, params.out, out_box, mod_params.value_dim) : q,
      .work = work,
      .panels = panels,
      .values = values,
      .q_scale = mod_params.q_scale,
      .k_scale = mod_params.k_scale,
      .v_scale = mod_params.v_scale,
      .sinks = mod_params.sinks,
      .out = {params.out, mod_params.value_dim},
      .lse = params.lse,
      .out_by_tma = out_by_tma,
  };
  const Grid grid{work.blocks, block_threads(kConfig.groups), sizeof(Shared<kConfig>),
                  work.cluster()};
  launch_kernel<forward_kernel<kHeadDim>>(arguments, grid, launch, "attention");
}

}  // namespace fulmen::kernels::sm90::fp8
