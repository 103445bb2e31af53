// Repairs dout and dlse for the rows whose LSE is coarse (kernels/coarse_lse.h).
#pragma once

#include <cstddef>

#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Without a bias, scores that large have lost their own digits already.
inline bool needs_renormalizing(const ScoreModParams& mod_params) {
  return mod_params.bias.present();
}

/// A multiple of 256.
std::size_t renormalized_bytes(const AttentionBackwardParams& params, int value_dim);

/// Gives `params` the layout of the dout and dlse that `renormalize` writes to `memory`.
AttentionBackwardParams renormalized(AttentionBackwardParams params, int value_dim, void* memory);

/// `from` is as the backward kernels take it.
void renormalize(const AttentionBackwardParams& from, const AttentionBackwardParams& to,
                 const ScoreModParams& mod_params, const Launch& launch);

}  // namespace fulmen::kernels::cuda
