// The builds of the unified kernel, and how a call is shared out among its blocks.
#pragma once

#include <cstddef>

#include "kernels/cuda/device/sm80/limits.h"
#include "kernels/cuda/paged/workspace.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm80 {

inline constexpr int kPagedWarps = 4;
inline constexpr int kPagedRows = 16 * kPagedWarps;
/// Shared memory for the scheduler.
inline constexpr int kSchedulerBytes = 1024;

constexpr int paged_key_shift(int head_dim) { return head_dim <= 128 ? 6 : 5; }

struct UnifiedPlan {
  int stages;  ///< Of keys and values together.
  int shared_bytes;
  cuda::PagedPlan schedule;
  cuda::PagedWorkspace workspace;
  std::size_t merge_bytes;  ///< For the invariant mode's merged outputs. They come last.

  /// It takes the sequences that have at least `least_rows` for each key/value head.
  static UnifiedPlan of(const PagedAttentionParams& params, int head_dim, int least_rows,
                        const cuda::Launch& launch) {
    constexpr int kMostStages = 8;
    const int fixed = kSchedulerBytes + 2 * kPagedRows * head_dim;
    const int stage = 2 * head_dim << paged_key_shift(head_dim);
    const int half = (launch.shared_bytes - kReservedBytes) / 2;
    const int blocks = fixed + 3 * stage <= half ? 2 : 1;
    const int stages =
        clamped(((blocks == 2 ? half : launch.shared_bytes) - fixed) / stage, 1, kMostStages);
    const cuda::PagedPlan schedule(params, paged_key_shift(head_dim),
                                   blocks * launch.multiprocessors, {kPagedRows, least_rows});
    return {stages,
            fixed + stages * stage,
            schedule,
            {schedule, head_dim},
            schedule.invariant ? sizeof(float) * schedule.workers * kPagedRows * head_dim : 0};
  }
};

/// CMake compiles each dtype and head dim as a unit of its own.
template <typename T, int kHeadDim>
void launch_paged(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                  const UnifiedPlan& plan, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm80
