// Lists, for each tile, the steps that a mask leaves something of, so that kernels skip the rest.
//
// A dense mask is first summarised in cells. Tiles and steps start at multiples of their sizes,
// counted from their sequence's start. Steps that causality or a window hides whole are left out
// too.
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
  kBlocks,  ///< The block map, and in its partial blocks its bits or the dense mask.
  kBits,    ///< The bits of one partial block of kBitsBlock squared, in which the step lies.
};

/// The usual size of a block. A query's bits are then one chunk of 16 bytes.
inline constexpr int kBitsBlock = 128;

struct alignas(8) MaskStep {
  int first;  ///< The step's first key, or its first query when tiles are cut along the keys.
  int rest;

  static FULMEN_HOST_DEVICE MaskStep of(int first, int head_in_group, int run, StepMask mask) {
    return {first, head_in_group << 8 | run << 2 | static_cast<int>(mask)};
  }

  /// Among the query heads of the tile's key/value head; 0 when tiles are cut along the queries.
  [[nodiscard]] FULMEN_HOST_DEVICE int head_in_group() const { return rest >> 8; }
  /// At least so many steps from this one on have no mask, and each adjoins the one before it.
  [[nodiscard]] FULMEN_HOST_DEVICE std::uint8_t run() const { return rest >> 2 & 63; }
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
  /// Packed sequences' lists lie in the order of their plan's slots: this is each one's first.
  int* first_lists = nullptr;
  int last_list = 0;

  [[nodiscard]] FULMEN_HOST_DEVICE bool present() const { return entries != nullptr; }

  /// `index` is the sequence's. `head` is a key/value head for tiles of keys. `list` is
  /// tile * splits + split.
  [[nodiscard]] FULMEN_HOST_DEVICE StepList at(int index, int head, int list) const {
    // Bad offsets may leave the plan's last sequence fewer slots than it has tiles.
    if (first_lists != nullptr) list = min(first_lists[index] + list, last_list);
    const MaskStep* start =
        entries + index * batch_stride + head * head_stride + list * list_stride;
    return {start + 1, start->first};
  }
};

/// Whether a launch that needs a plan for its tiles makes one. Under a mask, only packed ones do.
inline bool may_plan(const AttentionProblem& problem, const ScoreModParams& mod_params) {
  return problem.packed() || !mod_params.has_mask();
}

/// Room for what orders a launch's work: its plan, and then its lists. A multiple of 256.
std::size_t order_bytes(const AttentionProblem& problem, const ScoreModParams& mod_params,
                        StepCut cut);

/// Queues the making of the lists in order_bytes of `memory`, if there is a mask. For packed
/// sequences, the making of the plan at its start must be queued already.
StepLists make_step_lists(const AttentionProblem& problem, const ScoreModParams& mod_params,
                          StepCut cut, void* memory, const Launch& launch);

}  // namespace fulmen::kernels::cuda
