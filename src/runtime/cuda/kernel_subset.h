// Which 16-bit attention kernels this build has: all, unless FULMEN_KERNELS named some.
#pragma once

#include "fulmen/dtype.h"
#include "fulmen_kernel_subset.h"

namespace fulmen::kernels::cuda {

struct BuiltKernels {
  DType dtype;
  int head_dim;
};

inline constexpr int kEveryHeadDim = 0;
inline constexpr BuiltKernels kBuiltKernels[] = {FULMEN_KERNEL_SUBSET};

constexpr bool is_built(DType dtype, int head_dim) {
  bool found = false;
  for (const BuiltKernels& built : kBuiltKernels) {
    found |=
        built.dtype == dtype && (built.head_dim == kEveryHeadDim || built.head_dim == head_dim);
  }
  return found;
}

[[noreturn]] void refuse_left_out(DType dtype, int head_dim);

}  // namespace fulmen::kernels::cuda
