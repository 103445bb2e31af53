// Turns logits over some of the tokens into logits over all of them.
#pragma once

#include "fulmen/tensor.h"

namespace fulmen::ops {

/// out[r, t] = logits[r, columns[t]], or -inf where that is no column. `logits` is fp32 [R, N],
/// `columns` int32 [V], and `out` fp32 [R, V].
void spread_logits(const TensorView& logits, const TensorView& columns, const TensorView& out,
                   const Context& context);

}  // namespace fulmen::ops
