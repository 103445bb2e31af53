// The small operations that only drafters need. kernels/params/drafting.h has their arithmetic.
#pragma once

#include "fulmen/tensor.h"

namespace fulmen::ops {

/// out[r, t] = logits[r, columns[t]], or -inf where that is no column. `logits` is fp32 [R, N],
/// `columns` int32 [V], and `out` fp32 [R, V].
void spread_logits(const TensorView& logits, const TensorView& columns, const TensorView& out,
                   const Context& context);

/// `logits`, fp32 [R, V], are roughly those of `states`, [R, K], and `weight`, [V, K]. This makes
/// the likeliest of them exact.
void rescore_logits(const TensorView& states, const TensorView& weight, const TensorView& logits,
                    const Context& context);

/// DFlash2's convolution along each `block` rows of `x`, [T, C]. `weights` is [taps, C], and
/// `changes` [T, taps * groups]. `out` is other memory than `x`.
void block_conv(const TensorView& x, const TensorView& weights, const TensorView& changes,
                int block, const TensorView& out, const Context& context);

/// For R slots, of which each of B sequences has equally many, in order.
struct Candidates {
  TensorView anchors;  ///< int32 [B]
  TensorView tokens;   ///< int32 [R, K], distinct in each row.
  TensorView scores;   ///< fp32 [R, K]
  TensorView context;  ///< fp32 [R, rank]
};

/// DFlash2's selector. It writes each candidate's score, given the best path up to its slot, to
/// `out`, fp32 [R, V], and -inf for all other tokens. Both codebooks are [V, rank].
void score_path(const Candidates& candidates, const TensorView& predecessors,
                const TensorView& successors, const TensorView& out, const Context& context);

}  // namespace fulmen::ops
