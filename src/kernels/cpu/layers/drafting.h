// The small kernels that only drafters need. They have too few rows to be worth a second thread.
#pragma once

#include "kernels/params/drafting.h"

namespace fulmen::kernels::cpu {

void spread_logits(const SpreadParams& params);
void rescore_logits(const RescoreParams& params);
void block_conv(const BlockConvParams& params);
void score_path(const PathParams& params);

}  // namespace fulmen::kernels::cpu
