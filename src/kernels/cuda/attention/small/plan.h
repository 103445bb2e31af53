// Which calls the small kernels take, and how they cut them.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/attention/cost.h"
#include "kernels/cuda/attention/small/config.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::small {

/// Whether the kernels' 32-bit strides, in bytes, will do.
inline bool is_narrow(const HeadTensor& tensor) {
  constexpr std::int64_t kLimit = (1 << 29) - 1;
  return max(tensor.row_stride, tensor.head_stride) <= kLimit &&
         min(tensor.row_stride, tensor.head_stride) >= -kLimit;
}

/// The same for the offsets, in elements, among the scores of one key/value head.
inline bool is_narrow(const ScoreTensor& tensor, const AttentionProblem& problem) {
  const auto span = [](std::int64_t stride, int size) {
    return std::abs(static_cast<double>(stride)) * size;
  };
  return span(tensor.head_stride, problem.heads / problem.kv_heads) +
             span(tensor.query_stride, problem.q_rows) + span(tensor.key_stride, problem.k_rows) <
         0x1p31;
}

/// With more queries than this and more keys too, the tiled kernels always win.
inline constexpr int kLongestSide = 512;

/// The host must know the lengths, and every vector must be made of whole chunks.
template <typename Params>
bool takes_inputs(const Params& params, const ScoreModParams& mod_params) {
  const AttentionProblem& problem = params.problem;
  const auto fits = [](int dim) { return dim <= kMaxHeadDim && dim % 8 == 0; };
  return size_of(params.q.dtype) == 2 && fits(problem.head_dim) && fits(mod_params.value_dim) &&
         !problem.packed() && problem.batch > 0 && problem.k_rows > 0 && problem.q_rows > 0 &&
         problem.q_rows < kMaxExtent / 16 / problem.heads && problem.heads <= 1 << 16 &&
         !mod_params.blocks.states.present() && mod_params.q_scale.is_one() &&
         mod_params.k_scale.is_one() && mod_params.v_scale.is_one() && is_narrow(params.q) &&
         is_narrow(params.k) && is_narrow(params.v) && is_narrow(params.out) &&
         is_narrow(mod_params.bias, problem) && is_narrow(mod_params.mask, problem);
}

inline bool takes(const AttentionForwardParams& params, const ScoreModParams& mod_params) {
  return min(params.problem.q_rows, params.problem.k_rows) <= kLongestSide &&
         takes_inputs(params, mod_params) &&
         cuda::has_whole_chunks(params.out,
                                cuda::query_shape(params.problem, mod_params.value_dim));
}

inline bool takes(const AttentionBackwardParams& params, const ScoreModParams& mod_params) {
  const AttentionProblem& problem = params.problem;
  const auto writable = [](const HeadTensor& tensor, const HeadShape& shape) {
    return is_narrow(tensor) && cuda::has_whole_chunks(tensor, shape);
  };
  return takes_inputs(params, mod_params) &&
         min(packed_rows(problem, mod_params).count(), problem.k_rows) <= kLongestSide &&
         is_narrow(params.dout) &&
         cuda::is_plain_16_bit(params.out, cuda::query_shape(problem, mod_params.value_dim)) &&
         writable(params.dq, cuda::query_shape(problem)) &&
         writable(params.dk, cuda::key_shape(problem)) &&
         writable(params.dv, cuda::key_shape(problem, mod_params.value_dim));
}

/// 0 if a block doesn't fit.
inline int resident_blocks(int warps, int registers, int shared_bytes, const cuda::Launch& launch) {
  constexpr int kReserved = 1024;
  const int by_registers = 4 * (512 / registers) / warps;
  return min(min(by_registers, (launch.shared_bytes + kReserved) / (shared_bytes + kReserved)), 32);
}

/// A block is limited by how long one warp takes when nothing hides its waits, and a
/// multiprocessor by the instructions of all of its warps.
inline constexpr cuda::Rates kForwardLatency{2200, 0.014, 710, 0.02, 0.074, 0.46, 0.0047};
inline constexpr cuda::Rates kForwardIssue{51, 0.009, 60, 0.0099, 0.0029, 0.1, 0.0014};
inline constexpr cuda::Rates kBackwardLatency{640, 1.2, 1700, 0.022, 0.054, 0.99, 0.025};
inline constexpr cuda::Rates kBackwardIssue{87, 0.055, 4, 0.19, 0.0036, 0.16, 0.0033};

inline double forward_time(const cuda::Workload& workload, const cuda::Steps& steps,
                           const ForwardPlan& plan, int head_dim, bool score_mod, int resident) {
  const int keys = plan.step_slabs * kSlabRows;
  cuda::Steps split = steps.split(plan.splits);
  split.tiles = plan.tiles * plan.splits;
  const double compute = cuda::overlapped(
      tiles_time(kForwardLatency, {kSlabRows, keys, head_dim, score_mod}, split,
                 workload.kv_heads(), resident),
      tiles_time(kForwardIssue, {plan.warps * kSlabRows, keys, head_dim, score_mod}, split,
                 workload.kv_heads()));
  return cuda::kernel_time(compute, 2 * (workload.query_bytes() + workload.seen_bytes())) +
         cuda::parts_time(plan.splits > 1 ? plan.splits : 0, workload.query_bytes());
}

inline cuda::Cheapest<ForwardPlan> plan_forward(const AttentionProblem& problem,
                                                const ScoreModParams& mod_params, int head_dim,
                                                const cuda::Launch& launch) {
  const cuda::Workload workload(problem, launch.multiprocessors);
  const bool score_mod = mod_params.reshapes_probs();
  const int rows = packed_rows(problem, mod_params).count();
  const int slabs = ceil_div(rows, kSlabRows);
  cuda::Cheapest<ForwardPlan> cheapest;
  for (int most = kMostWarps; most >= 2; most /= 2) {
    if (most >= 2 * slabs && most > 2) continue;
    ForwardPlan plan;
    plan.tiles = ceil_div(slabs, most);
    plan.warps = ceil_div(slabs, plan.tiles);
    plan.step_slabs = problem.k_rows <= kSlabRows ? 1 : 2;
    plan.stages = min(ceil_div(problem.k_rows, kStep), 2);
    const int resident = resident_blocks(plan.warps, forward_registers(head_dim, score_mod),
                                         plan.shared_bytes(head_dim), launch);
    if (resident == 0) continue;
    const cuda::Steps steps =
        workload.key_steps(plan.warps * kSlabRows, kStep, rows / problem.q_rows);
    cuda::for_splits(workload.kv_heads() * plan.tiles, resident, steps.most / 2, [&](int splits) {
      plan.splits = splits;
      cheapest.offer(plan, forward_time(workload, steps, plan, head_dim, score_mod, resident));
    });
  }
  return cheapest;
}

inline constexpr double kSumBytesPerTime = 11;

inline double backward_time(const cuda::Workload& workload, const cuda::Steps& steps,
                            const BackwardPlan& plan, int head_dim, bool score_mod, int resident) {
  const int rows = plan.step_slabs * kSlabRows;
  // A block takes a run of tiles, one after another.
  const int run = ceil_div(plan.tiles, plan.key_splits);
  cuda::Steps split = steps.split(plan.row_splits);
  split.tiles = plan.key_splits * plan.row_splits;
  const int columns = head_dim / warps_per_slab(head_dim);
  const double compute =
      run * cuda::overlapped(
                tiles_time(kBackwardLatency, {kSlabRows, rows, columns, score_mod}, split,
                           workload.kv_heads(), resident),
                tiles_time(kBackwardIssue, {plan.slabs * kSlabRows, rows, head_dim, score_mod},
                           split, workload.kv_heads()));
  const double bytes =
      4 * workload.query_bytes() + 2 * (workload.key_bytes() + workload.seen_bytes());
  // Every tile but the first of a run reads and writes the run's part of dq.
  const double sums =
      4.0 * (plan.tiles - plan.key_splits) * workload.query_bytes() / kSumBytesPerTime;
  return cuda::kernel_time(cuda::overlapped(compute, sums), bytes) +
         cuda::parts_time(plan.dq_parts(), workload.query_bytes()) +
         2 * cuda::parts_time(plan.dkv_parts(), workload.key_bytes());
}

inline cuda::Cheapest<BackwardPlan> plan_backward(const AttentionProblem& problem,
                                                  const ScoreModParams& mod_params, int head_dim,
                                                  const cuda::Launch& launch) {
  const cuda::Workload workload(problem, launch.multiprocessors);
  const bool score_mod = mod_params.reshapes_probs();
  const int rows = packed_rows(problem, mod_params).count();
  const int slabs = ceil_div(problem.k_rows, kSlabRows);
  cuda::Cheapest<BackwardPlan> cheapest;
  for (int most = kMostWarps / warps_per_slab(head_dim); most >= 2; most /= 2) {
    BackwardPlan plan;
    plan.tiles = ceil_div(slabs, most);
    plan.slabs = ceil_div(slabs, plan.tiles);
    plan.step_slabs = rows <= kSlabRows ? 1 : 2;
    const int resident = resident_blocks(plan.slabs * warps_per_slab(head_dim),
                                         backward_registers(head_dim, score_mod),
                                         plan.shared_bytes(head_dim), launch);
    if (resident == 0) continue;
    const cuda::Steps steps =
        workload.query_steps(plan.slabs * kSlabRows, kStep, rows / problem.q_rows);
    // Splitting one side makes parts of the other, so the longer one is split.
    const int row_steps = ceil_div(rows, kStep);
    const bool by_keys = 2 * plan.tiles > row_steps;
    cuda::for_splits(
        workload.kv_heads(), resident, by_keys ? plan.tiles : row_steps / 2, [&](int splits) {
          (by_keys ? plan.key_splits : plan.row_splits) = splits;
          cheapest.offer(plan, backward_time(workload, steps, plan, head_dim, score_mod, resident));
        });
    if (plan.tiles == 1) break;
  }
  return cheapest;
}

}  // namespace fulmen::kernels::small
