// The part of the forward pass that the backward pass needs again.
#pragma once

#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cpu {

/// Writes what each row's dout and dlse must be multiplied by (kernels/coarse_lse.h), and leaves
/// the other rows' `factors` alone.
void repair_coarse_rows(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const RowTensor& factors, int threads);

}  // namespace fulmen::kernels::cpu
