// Takes the states of gated delta net layers through some tokens that they have seen before.
#pragma once

#include <span>

#include "fulmen/tensor.h"

namespace fulmen::ops {

/// As kernels::ReplayedLayer. All are contiguous.
struct ReplayedLayer {
  TensorView projected, convolved, gates;
  TensorView log_rate, decay_bias;
  TensorView convolution, memory;
};

/// The layers have equal shapes. `rows` is int32, with a kernels::ReplayRow for each sequence.
void replay_states(std::span<const ReplayedLayer> layers, const TensorView& rows,
                   const Context& context);

}  // namespace fulmen::ops
