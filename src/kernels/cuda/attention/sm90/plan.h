// Which of Hopper's builds a call gets, and how its keys are split.
#pragma once

#include <utility>

#include "kernels/cuda/attention/cost.h"
#include "kernels/cuda/attention/sm90/forward/config.h"
#include "kernels/cuda/attention/sm90/launchers.h"

namespace fulmen::kernels::sm90 {

inline constexpr cuda::Rates kForwardRates{970, 0.03, 550, 0.032, 0.014, 0.081, 0.000014};
/// Two warpgroups with narrow heads, and a bias that comes by TMA.
inline constexpr cuda::Rates kShortForwardRates{570, 0.03, 550, 0.032, 0.014, 0, 0.000014};
inline constexpr cuda::Rates kBiasedForwardRates{970, 0.03, 550, 0.032, 0.014, 0.025, 0.000014};
inline constexpr cuda::Rates kDqRates{2200, 0.0099, 410, 0.0045, 0.021, 0.16, 0.00039};
inline constexpr cuda::Rates kDkvRates{690, 0.23, 71, 0.03, 0.046, 0.025, 0.0007};
inline constexpr cuda::Rates kFusedDqRates{160, 0.28, 99, 0.005, 0.014, 0.088, 0.0017};
inline constexpr cuda::Rates kDqWarpgroupRates{74, 0.38, 130, 0.0049, 0.067, 0.11, 0.0012};

/// A kernel whose tiles hold queries, with their keys in `splits` runs. It moves `tensors` of q's
/// size.
inline double query_tiles_time(const cuda::Workload& workload, const cuda::Rates& rates,
                               const cuda::TileWork& work, const cuda::Steps& steps, int splits,
                               int tensors) {
  return cuda::kernel_time(tiles_time(rates, work, steps.split(splits), workload.heads()),
                           tensors * workload.query_bytes() + 2 * workload.seen_bytes()) +
         cuda::parts_time(splits > 1 ? splits : 0, workload.query_bytes());
}

/// The cheapest number of splits for that kernel.
inline cuda::Cheapest<int> split_keys(const AttentionProblem& problem, const cuda::Rates& rates,
                                      const cuda::TileWork& work, int tensors,
                                      int multiprocessors) {
  const cuda::Workload workload(problem, multiprocessors);
  const cuda::Steps steps = workload.key_steps(work.held, work.streamed);
  // Tiles that are planned on the device are not split.
  const int most = cuda::needs_plan(problem) ? 1 : steps.most / 2;
  cuda::Cheapest<int> cheapest{1};
  cuda::for_splits(workload.heads() * steps.tiles, 1, most, [&](int splits) {
    cheapest.offer(splits, query_tiles_time(workload, rates, work, steps, splits, tensors));
  });
  return cheapest;
}

/// Whether the call's one option is a bias that a plain build can take by TMA.
inline bool takes_biased_build(const AttentionForwardParams& params, ScoreModParams mod_params) {
  const AttentionProblem& problem = params.problem;
  const ScoreTensor bias = std::exchange(mod_params.bias, {});
  return bias.present() && bias.dtype == params.q.dtype &&
         !has_score_mod(cuda::score_class(mod_params)) &&
         has_biased_build(max(problem.head_dim, mod_params.value_dim)) &&
         cuda::addressable({bias.data, bias.batch_stride, bias.query_stride, bias.head_stride,
                            bias.key_stride, bias.dtype},
                           {problem.batch, problem.q_rows, problem.heads, problem.k_rows});
}

/// `biased` says that the plain class stands for the biased build.
inline cuda::Cheapest<ForwardPlan> plan_forward(const AttentionProblem& problem, int head_dim,
                                                ScoreClass scores, int multiprocessors,
                                                bool biased = false) {
  const bool score_mod = has_score_mod(scores) || biased;
  cuda::Cheapest<ForwardPlan> cheapest;
  const auto offer = [&](bool tall, const ForwardConfig& config, const cuda::Rates& rates) {
    const auto splits = split_keys(
        problem, rates, {config.tile().rows, config.keys, head_dim, score_mod}, 2, multiprocessors);
    cheapest.offer({tall, splits.plan}, splits.time);
  };
  if (biased) {
    offer(false, biased_forward_config(head_dim), kBiasedForwardRates);
  } else if (score_mod || !slows_tma(head_dim, problem.head_dim)) {
    offer(false, forward_config(head_dim, scores),
          score_mod || head_dim > 96 ? kForwardRates : kShortForwardRates);
  }
  if (!score_mod && has_tall_build(head_dim))
    offer(true, forward_config(head_dim, true), kForwardRates);
  return cheapest;
}

inline bool may_take(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     DqMethod method) {
  if (method == DqMethod::kSecondPass) return true;
  const AttentionProblem& problem = params.problem;
  // The sums are scaled as they are rounded, by one factor for all heads.
  if (params.deterministic || !mod_params.k_scale.is_one()) return false;
  // The sums of a group of heads stay in L2 only while its tiles walk in step, which tiles that are
  // planned on the device do not.
  if (cuda::needs_plan(problem) && problem.heads != problem.kv_heads) return false;
  ScoreModParams rest = mod_params;
  rest.dropout = {};
  return method == DqMethod::kWarpgroup || !has_score_mod(cuda::score_class(rest));
}

/// Of the fp32 sums of dq, in which every sequence is padded to whole steps.
inline double sum_bytes(const cuda::Workload& workload, const BackwardConfig& config) {
  return config.dkv.with_dq() ? 2 * workload.query_bytes(config.dkv.queries, config.head_dim) : 0;
}

/// All but the second pass: the statistics, the kernel whose tiles hold keys, and what ends them.
inline double key_tiles_time(const AttentionProblem& problem, const BackwardConfig& config,
                             bool score_mod, int multiprocessors) {
  const cuda::Workload workload(problem, multiprocessors);
  const DkvConfig& dkv = config.dkv;
  const int splits = cuda::key_splits(problem, dkv.keys(), dkv.queries, multiprocessors);
  const cuda::Rates& rates = dkv.has_dq_warpgroup() ? kDqWarpgroupRates
                             : dkv.with_dq()        ? kFusedDqRates
                                                    : kDkvRates;
  const double compute = tiles_time(
      rates, {dkv.keys(), dkv.queries, config.head_dim, score_mod},
      workload.query_steps(dkv.keys(), dkv.queries).repeated(workload.group()).split(splits),
      workload.kv_heads());
  const double queries = workload.query_bytes();
  const double sums = sum_bytes(workload, config);
  return cuda::kernel_time(0, 2 * queries + sums) +
         cuda::kernel_time(compute,
                           2 * (queries + sums + workload.key_bytes() + workload.seen_bytes())) +
         (sums > 0 ? cuda::kernel_time(0, sums + queries) : 0) +
         2 * cuda::parts_time(splits > 1 ? splits : 0, workload.key_bytes());
}

inline cuda::Cheapest<BackwardPlan> plan_backward(const AttentionBackwardParams& params,
                                                  const ScoreModParams& mod_params, int head_dim,
                                                  ScoreClass scores, int multiprocessors) {
  const bool score_mod = has_score_mod(scores);
  cuda::Cheapest<BackwardPlan> cheapest;
  for (const DqMethod method : {DqMethod::kSecondPass, DqMethod::kFused, DqMethod::kWarpgroup}) {
    if (!has_build(head_dim, scores, method) || !may_take(params, mod_params, method)) continue;
    const BackwardConfig config = backward_config(head_dim, scores, method);
    // Tiny sequences' padding could take more memory than the caller has.
    const cuda::Workload workload(params.problem);
    if (sum_bytes(workload, config) > 4 * (workload.query_bytes() + workload.key_bytes())) continue;
    cuda::Cheapest<int> second_pass{1, 0};
    if (method == DqMethod::kSecondPass) {
      second_pass = split_keys(params.problem, kDqRates,
                               {config.dq.tile().rows, config.dq.keys, head_dim, score_mod}, 3,
                               multiprocessors);
    }
    cheapest.offer(
        {method, second_pass.plan},
        second_pass.time + key_tiles_time(params.problem, config, score_mod, multiprocessors));
  }
  return cheapest;
}

}  // namespace fulmen::kernels::sm90
