#include "kernels/cpu/layers/rounds.h"

#include <span>

namespace fulmen::kernels::cpu {

void look_up_drafts(const NgramParams& params) {
  for (int sequence = 0; sequence < params.sequences; ++sequence) {
    const NgramText text(params, sequence);
    std::uint32_t best = 0;
    for (int position = 0; position < text.last(); ++position)
      best = max(best, text.rank(position));
    for (int index = 0; index < text.drafts(); ++index) text.write_draft(best, index);
  }
}

void patch_inputs(const PatchParams& params) {
  for (const Patch& patch : std::span(params.patches, *params.count)) params.apply(patch);
}

void accept_drafts(const AcceptParams& params) {
  for (int sequence = 0; sequence < params.sequences; ++sequence) params.accept(sequence);
}

}  // namespace fulmen::kernels::cpu
