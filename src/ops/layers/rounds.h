// The operations between two rounds of drafts. Only the engine calls them, with pointers into its
// step's inputs, so they take the kernels' parameters as they are.
#pragma once

#include "fulmen/tensor.h"
#include "kernels/params/rounds.h"

namespace fulmen::ops {

/// `inputs` says on which device.
void look_up_drafts(const kernels::NgramParams& params, const TensorView& inputs,
                    const Context& context);
void patch_inputs(const kernels::PatchParams& params, const TensorView& inputs,
                  const Context& context);
void accept_drafts(const kernels::AcceptParams& params, const TensorView& inputs,
                   const Context& context);

}  // namespace fulmen::ops
