// Lists, for each tile, the steps that a mask leaves something of, so that kernels skip the rest.
//
// A dense mask is first summarised in cells. Tiles and steps start at multiples of their sizes.
// Steps that causality or a window hides whole are left out too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/varlen_plan.h"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cuda {

/// What decides which of a step's scores stay.
enum class StepMask : std::uint8_t {
  kNone,
  kDense,   ///< The dense mask alone.
  kBlocks,  ///< The block map, and in its partial blocks the dense mask.
};

struct alignas(8) MaskStep {
  int first;  ///< The step's first key, or its first query when tiles are cut along the keys.
  int rest;

  /// Among the query heads of the tile's key/value head; 0 when tiles are cut along the queries.
  [[nodiscard]] FULMEN_HOST_DEVICE int head_in_group() const { return rest >> 2; }
  [[nodiscard]] FULMEN_HOST_DEVICE StepMask mask() const { return static_cast<StepMask>(rest & 3); }
};

/// Tiles of queries step down through the keys. Tiles of keys step up through the queries, for one
/// head of their group after another; those steps may be cut into `splits` lists, at places that
/// don't depend on the mask.
struct StepCut {
  Cut tile;
  int step = 0;
  int splits = 1;
};

struct StepList {
  const MaskStep* steps;
  int count;
};

struct StepLists {
  MaskStep* entries = nullptr;  ///< Null when there is no mask. A list starts with its count.
  std::int64_t batch_stride = 0, head_stride = 0, list_stride = 0;
  /// Cleared with the lists, for persistent kernels to deal out their tiles of unequal cost.
  int* counter = nullptr;
  int tile_rows = 1;

  [[nodiscard]] FULMEN_HOST_DEVICE bool present() const { return entries != nullptr; }

  /// `head` is a key/value head for tiles of keys. `list` is tile * splits + split.
  [[nodiscard]] FULMEN_HOST_DEVICE StepList at(int batch, int head, int list) const {
    const MaskStep* start =
        entries + batch * batch_stride + head * head_stride + list * list_stride;
    return {start + 1, start->first};
  }
};

/// A multiple of 256; 0 when there is no mask.
std::size_t step_lists_bytes(const AttentionProblem& problem, const ScoreModParams& mod_params,
                             StepCut cut);

/// Room for what orders a launch's work: its lists, or else its plan. A multiple of 256.
inline std::size_t order_bytes(const AttentionProblem& problem, const ScoreModParams& mod_params,
                               StepCut cut) {
  return mod_params.has_mask() ? step_lists_bytes(problem, mod_params, cut)
                               : round_up<std::size_t>(plan_bytes(problem, cut.tile), 256);
}

/// Queues the making of the lists in step_lists_bytes of `memory`, if there is a mask.
StepLists make_step_lists(const AttentionProblem& problem, const ScoreModParams& mod_params,
                          StepCut cut, void* memory, const Launch& launch);

}  // namespace fulmen::kernels::cuda
