#include "ops/layers/rounds.h"

#include "kernels/cpu/layers/rounds.h"
#include "kernels/cuda/layers/rounds.h"
#include "ops/backend_choice.h"
#include "ops/gpu_call.h"
#include "runtime/build.h"

namespace fulmen::ops {

void look_up_drafts(const kernels::NgramParams& params, const TensorView& inputs,
                    const Context& context) {
  const Checks check("look_up_drafts", {"inputs", inputs});
  if (!runs_on_gpu(check)) {
    kernels::cpu::look_up_drafts(params);
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::look_up_drafts(params, GpuCall(check, context).launch());
  }
}

void patch_inputs(const kernels::PatchParams& params, const TensorView& inputs,
                  const Context& context) {
  const Checks check("patch_inputs", {"inputs", inputs});
  if (!runs_on_gpu(check)) {
    kernels::cpu::patch_inputs(params);
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::patch_inputs(params, GpuCall(check, context).launch());
  }
}

void accept_drafts(const kernels::AcceptParams& params, const TensorView& inputs,
                   const Context& context) {
  const Checks check("accept_drafts", {"inputs", inputs});
  if (!runs_on_gpu(check)) {
    kernels::cpu::accept_drafts(params);
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::accept_drafts(params, GpuCall(check, context).launch());
  }
}

}  // namespace fulmen::ops
