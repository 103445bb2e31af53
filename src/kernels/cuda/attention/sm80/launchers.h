// The attention kernels' launchers. CMake compiles each dtype and head dim as a unit of its own.
#pragma once

#include "kernels/cuda/attention/padded_rows.h"
#include "kernels/cuda/attention/score_mod/score_class.h"
#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm80 {

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch);

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const cuda::Launch& launch);

/// Scales and rounds the fp32 sums of dq, which have `columns` for each padded row.
void finish_dq(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
               const cuda::PaddedRows& rows, const float* sums, int columns,
               const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm80
