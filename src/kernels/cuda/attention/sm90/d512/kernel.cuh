// Attention and its gradients on Hopper, for head dims up to 512.
//
// Algorithm. 64 rows of a result fill two warpgroups' registers, so each launch computes one
// result. A block stays on its multiprocessor and works through tiles of 64 rows, streaming blocks
// of 64 rows of the other side past each:
//
//           holds   the scorer computes              the adders sum
//   out     Q       S = Q K^T                -> P    P V
//   dq      Q, dO   S, and dP = dO V^T       -> dS   dS K
//   dv      K       S^T = K Q^T              -> P^T  P^T dO
//   dk      K, V    S^T, and dP^T = V dO^T   -> dS^T dS^T Q
//
// One warpgroup is the scorer, and two are adders, which work a step behind it. Rows come in slices
// of 128 columns, and only the slices that a dim reaches are loaded and multiplied. Nothing is
// summed by atomics, so every run gives the same bits.
//
// Shared memory (layout.cuh). The held rows, but for two slices that the scorer keeps in registers;
// a ring of slices for the scorer and one for each adder; two buffers for P or dS; a ring of tile
// descriptions. There is no room to keep a block from the scorer's product to the adders', so dq
// loads K twice and dk loads Q twice.
//
// Barriers. Every ring is a Pipeline, and each ring of slices has a thread of its own to fill it.
// In a cluster of two, each block loads half of every streamed slice for both, and `empty` counts
// the warps of both.
#pragma once

#include "kernels/cuda/attention/sm90/d512/adder.cuh"
#include "kernels/cuda/attention/sm90/d512/loaders.cuh"
#include "kernels/cuda/attention/sm90/d512/scorer.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"

namespace fulmen::kernels::sm90::d512 {

inline constexpr int kConsumers = 1 + kAdders;

/// The configuration comes as Named::kConfig because nvcc can't take a struct value here.
template <typename T, typename Named>
__global__ void __launch_bounds__(block_threads(kConsumers), 1)
    attention_kernel(const __grid_constant__ typename Named::Arguments arguments) {
  constexpr Config kConfig = Named::kConfig;
  auto& shared = dynamic_shared<Shared<T, kConfig>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers(arguments.side.cluster());
  publish_barriers(arguments.side.cluster() > 1);
  // Once dq has started, all that dk and dv read is ready, so they fill the multiprocessors that it
  // leaves early. They wait before they end instead, for the sake of whatever comes next.
  if (!kConfig.holds_keys()) cuda::pdl_wait();
  cuda::pdl_trigger();

  if (warp < 4) {
    give_registers<producer_registers(kConsumers)>();
    if (!elect_one()) return;
    if (warp == 0) {
      schedule_and_load_held(arguments, shared);
      if (kConfig.holds_keys()) cuda::pdl_wait();
    } else if (warp == 1) {
      load_scored(arguments, shared);
    } else {
      load_added(arguments, shared, warp - 2);
    }
  } else {
    take_registers<consumer_registers(kConsumers)>();
    if (warp < 8) {
      Scorer<T, kConfig>(arguments, shared, warp - 4).run();
    } else {
      Adder<T, kConfig>(arguments, shared, warp - 8).run();
    }
  }
}

}  // namespace fulmen::kernels::sm90::d512
