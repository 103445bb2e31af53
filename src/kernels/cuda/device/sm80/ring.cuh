// For rings of buffers that are as deep as the GPU's shared memory allows.
#pragma once

#include "kernels/cuda/device/async_copy.cuh"

namespace fulmen::kernels::sm80 {

/// Waits for the oldest of this thread's last `groups` groups of chunks, and perhaps for one or two
/// more: the instruction takes only constants.
FULMEN_DEVICE void wait_for_oldest(int groups) {
  if (groups >= 7) return cuda::wait_chunks<6>();
  if (groups >= 4) return cuda::wait_chunks<3>();
  if (groups == 3) return cuda::wait_chunks<2>();
  groups == 2 ? cuda::wait_chunks<1>() : cuda::wait_chunks<0>();
}

}  // namespace fulmen::kernels::sm80
