#include <array>

#include "core/views.h"
#include "fulmen/linear_attention.h"
#include "kernels/cpu/linear_attention/linear_attention.h"
#include "kernels/cuda/linear_attention/linear_attention.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gpu_call.h"
#include "ops/linear_attention/sequences.h"

namespace fulmen {

void causal_conv_silu(const TensorView& x, const TensorView& weight, const TensorView& out,
                      const RecurrentStates& states, const std::optional<TensorView>& cu_seqlens,
                      const Context& context) {
  const ops::Argument first{"x", x};
  const ops::Checks check("causal_conv_silu", first);
  check.input(first);
  check.floating(first);
  check.rank(first, cu_seqlens ? 2 : 3, cu_seqlens ? "[T, C], with cu_seqlens" : "[B, S, C]");
  const std::int64_t channels = x.shape[x.rank - 1];
  check.input({"weight", weight});
  check.floating({"weight", weight});
  check.rank({"weight", weight}, 2, "[C, W]");
  const std::int64_t width = weight.shape[1];
  check.shape({"weight", weight}, {channels, width}, "which is [C, W]");
  if (width < 2 || width > kernels::kMaxConvWidth) {
    check.bad_value("weight has ", width, " taps; expected 2 to ", kernels::kMaxConvWidth);
  }
  check.output({"out", out});
  check.same_shape({"out", out}, first);
  check.same_dtype({"out", out}, first);
  if (out.data == x.data && !ops::is_empty(x)) {
    check.bad_value("out shares memory with x; expected memory of its own");
  }

  const kernels::Sequences sequences = ops::sequences_of(check, x, cu_seqlens, context);
  const std::array shape{width - 1, channels};
  const ops::StateModel model{sequences.count, x.dtype, shape, "W - 1, C"};
  const kernels::CausalConvParams params{
      .sequences = sequences,
      .channels = static_cast<int>(channels),
      .width = static_cast<int>(width),
      .x = ops::single_head(x),
      .weight = ops::single_head(swap_axes(weight)),
      .out = ops::single_head(out),
      .initial = ops::input_states(
          check, {"initial_state", states.initial, "initial_slots", states.initial_slots}, model),
      .final = ops::output_states(
          check, {"final_state", states.final, "final_slots", states.final_slots}, model)};
  const bool on_gpu = ops::runs_on_gpu(check);
  if (sequences.spans() == 0 || channels == 0) return;

  if (!on_gpu) {
    kernels::cpu::causal_conv_silu(params, ops::cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    const ops::GpuCall call(check, context);
    kernels::cuda::causal_conv_silu(params, call.launch());
  }
}

}  // namespace fulmen
