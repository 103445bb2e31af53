#include "runtime/cuda/kernel_subset.h"

#include "core/text.h"

namespace fulmen::kernels::cuda {

void refuse_left_out(DType dtype, int head_dim) {
  refuse("the call needs the attention kernel ", dtype == DType::kFloat16 ? "fp16" : "bf16", "_d",
         head_dim,
         ", which this build left out; add it to FULMEN_KERNELS, or unset that, and rebuild");
}

}  // namespace fulmen::kernels::cuda
