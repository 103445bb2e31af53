// The large-M kernel's schedule: whole tiles in waves, then split-K over the tiles that are left.
//
// Each leftover tile has an owner block, which sums the start of K. The remaining blocks are
// helpers. They take the other parts in turn and leave their partial sums in workspace, and the
// owner adds those in the order of K. An owner's part is longer than a helper's where a helper has
// several, so that all blocks end together.
//
// Stream-K would balance a little better, but starts every block at a different place along K.
// Here the blocks of a wave stay in step, and so L2 reads each K tile of an operand once for all.
//
// Helpers have the lower block indices and never wait, so an owner waits only for blocks that
// started before it. That holds however few multiprocessors are free.
#pragma once

#include <cstddef>

#include "kernels/cuda/gemm/sm90/config.h"

namespace fulmen::kernels::sm90 {

enum class SplitRole : std::uint8_t { kWhole, kOwner, kHelper };

struct TilePart {
  int tile;
  Range k_tiles;
  SplitRole role;
  /// Where a helper's partial sums go. An owner's lie from here on, split_tiles() apart.
  int slot;
};

/// A block's steps go from its own index, by `next`, to `end`.
class SplitKSchedule {
 public:
  explicit SplitKSchedule(const GemmPlan& plan)
      : plan_(plan),
        helpers_(plan.splits > 1 ? plan.blocks - plan.split_tiles() : 0),
        split_tiles_(max(plan.split_tiles(), 1)) {}

  [[nodiscard]] FULMEN_HOST_DEVICE const GemmPlan& plan() const { return plan_; }

  [[nodiscard]] FULMEN_HOST_DEVICE int end(int block) const {
    if (helpers_ == 0) return plan_.tiles;
    return plan_.whole_tiles + (block < helpers_ ? slots(plan_) : block + 1);
  }
  [[nodiscard]] FULMEN_HOST_DEVICE int next(int step) const {
    return step + (step < plan_.whole_tiles ? plan_.blocks : helpers_);
  }

  [[nodiscard]] FULMEN_HOST_DEVICE TilePart at(int block, int step) const {
    const int rest = step - plan_.whole_tiles;
    if (rest < 0) return {step, {0, plan_.k_tiles}, SplitRole::kWhole, 0};
    const int length = plan_.helper_k_tiles;
    const int owned = plan_.k_tiles - (plan_.splits - 1) * length;
    if (block >= helpers_) return {step - helpers_, {0, owned}, SplitRole::kOwner, rest - helpers_};
    const int begin = owned + rest / split_tiles_ * length;
    return {
        plan_.whole_tiles + rest % split_tiles_, {begin, begin + length}, SplitRole::kHelper, rest};
  }

  static FULMEN_HOST_DEVICE int slots(const GemmPlan& plan) {
    return plan.split_tiles() * (plan.splits - 1);
  }
  /// The workspace holds every slot's sums, and then a flag of 8 bytes for each of their warps.
  static std::size_t sum_bytes(const GemmPlan& plan) {
    return sizeof(float) * slots(plan) * plan.tile_m * plan.tile_n << plan.paired();
  }
  static std::size_t workspace_bytes(const GemmPlan& plan) {
    return sum_bytes(plan) +
           (sizeof(std::uint64_t) * slots(plan) * (plan.tile_m / 16) << plan.paired());
  }

 private:
  GemmPlan plan_;
  int helpers_;
  Divisor split_tiles_;
};

}  // namespace fulmen::kernels::sm90
