// Which of a build's code the driver takes for a GPU. Free of CUDA's headers.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/cuda/machine.h"

namespace fulmen::kernels::cuda {

/// Lists of architectures, as cmake/FulmenArchitectures.cmake chose them.
struct BuiltCode {
  std::vector<int> machine_code;  ///< Runs on later GPUs of the same major version too.
  std::vector<int> exact_code;    ///< Such as sm_120a, which runs on that architecture alone.
  std::vector<int> ptx;           ///< Runs on every later GPU.
};

/// Fills in a GPU's code: the newest machine code that runs on it, or else the newest such PTX.
inline Gpu with_code(Gpu gpu, const BuiltCode& built) {
  const auto newest = [](const std::vector<int>& codes, int oldest, int latest) {
    int found = 0;
    for (const int code : codes) {
      if (code >= oldest && code <= latest) found = std::max(found, code);
    }
    return found;
  };
  const int own = gpu.architecture;
  const int native =
      std::max(newest(built.machine_code, own / 10 * 10, own), newest(built.exact_code, own, own));
  gpu.code = native != 0 ? native : newest(built.ptx, 0, own);
  gpu.from_ptx = native == 0;
  // Beside Ampere's PTX, a build has no machine code of the sm80 backend for Hopper.
  gpu.sm80_from_ptx = gpu.from_ptx || (own == 90 && newest(built.ptx, 80, 89) != 0);
  return gpu;
}

}  // namespace fulmen::kernels::cuda
