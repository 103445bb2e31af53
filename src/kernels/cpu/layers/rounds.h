#pragma once

#include "kernels/params/rounds.h"

namespace fulmen::kernels::cpu {

void look_up_drafts(const NgramParams& params);
void patch_inputs(const PatchParams& params);
void accept_drafts(const AcceptParams& params);

}  // namespace fulmen::kernels::cpu
