// Attention backward on Hopper: which kernels run, and in what order.
//
// Two-pass: preprocess -> dq -> dk and dv.          Seven products, and the same bits on every run.
// Fused dq: preprocess -> dk, dv and dq -> finish.  Five, but fp32 sums of dq in memory.
//
// Calls with a score modifier take two passes, unless it is just dropout.
#pragma once

#include "kernels/cuda/attention/sm90/backward/dkv.cuh"
#include "kernels/cuda/attention/sm90/backward/dq.cuh"
#include "kernels/cuda/attention/sm90/backward/finish_dq.h"
#include "kernels/cuda/attention/sm90/launchers.h"

namespace fulmen::kernels::sm90 {

template <typename T, typename Named>
class BackwardPass {
 public:
  BackwardPass(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
               int dq_splits, const cuda::Launch& launch)
      : params_(params),
        problem_(params.problem),
        mod_params_(mod_params),
        launch_(launch),
        dq_splits_(dq_splits),
        workspace_(params, mod_params, kConfig.cuts(dq_splits), launch.multiprocessors) {}

  void run() const {
    // First, because the dk and dv kernel waits for nothing after dq's start.
    const auto work = key_work();
    workspace_.prepare(launch_);
    if constexpr (kConfig.dkv.with_dq()) {
      launch_dkv(work);
      finish_dq(params_, workspace_.statistics().rows, workspace_.dq_sums(), kConfig.head_dim,
                launch_);
    } else {
      launch_dq();
      launch_dkv(work);
    }
    workspace_.add_parts(launch_);
  }

 private:
  static constexpr BackwardConfig kConfig = Named::kConfig;
  static constexpr bool kScoreMod = has_score_mod(kConfig.scores);
  static constexpr int kColumns = panel_columns(kConfig.head_dim);
  static constexpr const char* kWhat = "attention_backward";

  [[nodiscard]] KeyWorkFor<kScoreMod> key_work() const {
    const KeyTiles tiles(problem_, workspace_.statistics().rows, kConfig.dkv.keys(),
                         workspace_.key_cut().splits);
    if constexpr (kScoreMod) {
      return {tiles, mod_params_, launch_.multiprocessors, workspace_.key_order(), launch_};
    } else {
      return {tiles, launch_.multiprocessors, workspace_.key_order(), launch_};
    }
  }

  void launch_dq() const {
    using Shared = DqShared<T, kConfig>;
    static_assert(sizeof(Shared) <= kSharedMemoryLimit);
    const Box rows{kGroupRows, kColumns};
    const Box keys{kConfig.dq.keys, kColumns};
    const DqArguments<kConfig.scores> arguments{
        .q = query_map(problem_, params_.q, rows),
        .dout = query_map(problem_, params_.dout, rows, mod_params_.value_dim),
        .k = key_map(problem_, params_.k, keys),
        .v = key_map(problem_, params_.v, keys, mod_params_.value_dim),
        .work = query_work<kConfig.scores>(problem_, mod_params_, kConfig.dq.tile(), Pairing::kNone,
                                           workspace_.query_order(), launch_, dq_splits_),
        .statistics = workspace_.statistics(),
        .dq = {workspace_.dq(), problem_.head_dim},
        .single_option = cuda::single_option(mod_params_, params_.q.dtype)};
    launch_kernel<attention_dq_kernel<T, Named>>(
        arguments, {arguments.work.blocks, block_threads(2), sizeof(Shared)}, launch_, kWhat);
  }

  void launch_dkv(const KeyWorkFor<kScoreMod>& work) const {
    using Shared = DkvShared<T, kConfig>;
    static_assert(sizeof(Shared) <= kSharedMemoryLimit);
    const Box rows{kConfig.dkv.queries, kColumns};
    const Box keys{kConfig.dkv.keys(), kColumns};
    const DkvArguments<kScoreMod> arguments{
        .q = query_map(problem_, params_.q, rows),
        .dout = query_map(problem_, params_.dout, rows, mod_params_.value_dim),
        .k = key_map(problem_, params_.k, keys),
        .v = key_map(problem_, params_.v, keys, mod_params_.value_dim),
        .work = work,
        .statistics = workspace_.statistics(),
        .dq_sums = workspace_.dq_sums(),
        .dk = {workspace_.dk(), problem_.head_dim},
        .dv = {workspace_.dv(), mod_params_.value_dim},
        .single_option = cuda::single_option(mod_params_, params_.q.dtype),
        .dropout = mod_params_.dropout};
    launch_kernel<attention_dkv_kernel<T, Named>>(
        arguments, {work.workers, block_threads(kConfig.dkv.groups()), sizeof(Shared)}, launch_,
        kWhat);
  }

  const AttentionBackwardParams& params_;
  const AttentionProblem& problem_;
  const ScoreModParams& mod_params_;
  const cuda::Launch& launch_;
  int dq_splits_;
  cuda::BackwardWorkspace workspace_;
};

template <int kHeadDim, ScoreClass kClass, DqMethod kMethod>
struct BackwardFor {
  static constexpr BackwardConfig kConfig = backward_config(kHeadDim, kClass, kMethod);
};

template <typename T, int kHeadDim, ScoreClass kClass>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const BackwardPlan& plan, const cuda::Launch& launch) {
  const auto try_method = [&]<DqMethod kMethod>() {
    if constexpr (has_build(kHeadDim, kClass, kMethod)) {
      using Pass = BackwardPass<T, BackwardFor<kHeadDim, kClass, kMethod>>;
      if (plan.dq == kMethod) Pass(params, mod_params, plan.dq_splits, launch).run();
    }
  };
  try_method.template operator()<DqMethod::kSecondPass>();
  try_method.template operator()<DqMethod::kFused>();
  try_method.template operator()<DqMethod::kWarpgroup>();
}

}  // namespace fulmen::kernels::sm90
