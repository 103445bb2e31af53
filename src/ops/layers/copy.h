// Copies tensors, on a device and between the host and a GPU.
#pragma once

#include "fulmen/tensor.h"

namespace fulmen::ops {

/// Copies [N] or [M, N] to the same shape. Only what comes from the CPU can change its float dtype.
/// A copy between devices writes dense rows, and reads dense rows from a GPU. It is done with the
/// host's memory on return, unless that is a staging tensor's.
void copy(const TensorView& from, const TensorView& to, const Context& context);

}  // namespace fulmen::ops
