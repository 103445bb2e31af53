#include "ops/linear_attention/replay.h"

#include "kernels/cpu/linear_attention/replay.h"
#include "kernels/cuda/linear_attention/replay.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {
namespace {

template <typename T>
T* data_like(const Checks& check, Argument tensor, const TensorView& like) {
  check.input(tensor);
  check.same_shape(tensor, {"that of the first layer", like});
  check.same_dtype(tensor, {"that of the first layer", like});
  return static_cast<T*>(tensor.view.data);
}

kernels::ReplayedLayer pointers_of(const Checks& check, const ReplayedLayer& layer,
                                   const ReplayedLayer& like) {
  return {data_like<std::byte>(check, {"projected", layer.projected}, like.projected),
          data_like<std::byte>(check, {"convolved", layer.convolved}, like.convolved),
          data_like<float>(check, {"gates", layer.gates}, like.gates),
          data_like<float>(check, {"log_rate", layer.log_rate}, like.log_rate),
          data_like<float>(check, {"decay_bias", layer.decay_bias}, like.decay_bias),
          data_like<std::byte>(check, {"convolution", layer.convolution}, like.convolution),
          data_like<float>(check, {"memory", layer.memory}, like.memory)};
}

}  // namespace

void replay_states(std::span<const ReplayedLayer> layers, const TensorView& rows,
                   const Context& context) {
  if (layers.empty() || is_empty(rows)) return;
  const Checks check("replay_states", {"rows", rows});
  const ReplayedLayer& like = layers.front();
  const auto extent = [](const TensorView& view, int axis) {
    return static_cast<int>(view.shape[axis]);
  };
  kernels::ReplayParams params{.sequences = extent(rows, 0),
                               .rows = static_cast<const kernels::ReplayRow*>(rows.data),
                               .dtype = like.convolved.dtype,
                               .element_bytes = static_cast<int>(size_of(like.convolved.dtype)),
                               .slots = extent(like.memory, 0),
                               .key_dim = extent(like.memory, 2),
                               .heads = extent(like.memory, 1),
                               .value_dim = extent(like.memory, 3),
                               .past = extent(like.convolution, 1),
                               .projected_columns = extent(like.projected, 1),
                               .layers = {}};
  params.key_heads =
      (extent(like.convolved, 1) - params.heads * params.value_dim) / (2 * params.key_dim);
  for (const ReplayedLayer& layer : layers) {
    params.layers[params.layer_count++] = pointers_of(check, layer, like);
    if (params.layer_count < kernels::ReplayParams::kMostLayers && &layer != &layers.back())
      continue;
    if (!runs_on_gpu(check)) {
      kernels::cpu::replay_states(params, cpu_threads(check, context));
    } else if constexpr (runtime::kBuild.cuda) {
      kernels::cuda::replay_states(params, GpuCall(check, context).launch());
    }
    params.layer_count = 0;
  }
}

}  // namespace fulmen::ops
