// Runs the delta rule again, once for the snapshot and once for the final state.
#include "kernels/cpu/linear_attention/replay.h"

#include <span>
#include <vector>

#include "kernels/cpu/linear_attention/linear_attention.h"

namespace fulmen::kernels::cpu {

void replay_states(const ReplayParams& params, int threads) {
  std::vector<float> unread(static_cast<std::size_t>(params.heads) * params.value_dim);
  for (const ReplayedLayer& layer : std::span(params.layers, params.layer_count)) {
    for (const ReplayRow& row : std::span(params.rows, params.sequences)) {
      DeltaForwardParams call{.problem = params.problem_of(layer, row),
                              .out = {unread.data(), 0, 0, params.value_dim},
                              .final = {}};
      call.problem.initial.slots = {&row.initial_slot};
      const auto run = [&](const std::int32_t& slot, int tokens) {
        call.problem.sequences.rows = tokens;
        call.final = {call.problem.initial.tensor, params.slots, {&slot}};
        delta_rule_forward(call, threads);
      };
      if (row.has_snapshot()) run(row.snapshot_slot, row.snapshot_tokens);
      run(row.final_slot, row.tokens);
      for (int channel = 0; channel < params.channels(); ++channel) {
        params.element_bytes == 2 ? params.slide<std::uint16_t>(layer, row, channel)
                                  : params.slide<std::uint32_t>(layer, row, channel);
      }
    }
  }
}

}  // namespace fulmen::kernels::cpu
