// A tile's steps through the other side's rows: all that it sees, or those that a mask leaves.
#pragma once

#include "kernels/cuda/attention/score_mod/mask_blocks.h"
#include "kernels/dropout.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::cuda {

struct Step {
  int left = 0;   ///< Steps, this one included.
  int first = 0;  ///< Key or query, counted from the sequence's start.
  int head = 0;   ///< The query head.
  StepMask mask = StepMask::kNone;
  std::uint8_t run = 0;  ///< As in MaskStep.
};

/// The first step, and what gives the others.
struct TileSteps : Step {
  const MaskStep* list_end = nullptr;
  int first_head = 0;
  /// Without a list, each head goes from `start` in strides until it reaches `stop`.
  int start = 0, stride = 0, stop = 0;

  static FULMEN_HOST_DEVICE TileSteps of(StepList list, int first_head) {
    TileSteps steps{{}, list.steps + list.count, first_head};
    static_cast<Step&>(steps) = steps.after({list.count + 1});
    return steps;
  }

  static FULMEN_HOST_DEVICE TileSteps downwards(int highest, int count, int size, int head) {
    return {{count, highest, head}, nullptr, head, highest, -size, highest - count * size};
  }

  template <bool kMayBeListed = true>
  [[nodiscard]] FULMEN_HOST_DEVICE Step after(Step step) const {
    if (--step.left == 0) return step;
    if (kMayBeListed && list_end != nullptr) {
      const MaskStep entry = list_end[-step.left];
      return {step.left, entry.first, first_head + entry.head_in_group(), entry.mask(),
              entry.run()};
    }
    step.first += stride;
    if (step.first == stop) step = {step.left, start, step.head + 1};
    return step;
  }

  FULMEN_HOST_DEVICE void advance() { static_cast<Step&>(*this) = after(*this); }
};

/// For a tile of queries. Steps start where dropout's draws do. There may be none.
FULMEN_HOST_DEVICE TileSteps steps_down_keys(const Sequence& sequence, int index, int row, int head,
                                             StepCut cut, const StepLists& lists) {
  if (lists.present()) {
    return TileSteps::of(lists.at(index, head, row / cut.tile.rows), head);
  }
  const Range keys =
      sequence.keys_seen_by_any({max(row, 0), min(row + cut.tile.rows, sequence.q_len)});
  if (keys.empty()) return {};
  const int lowest = keys.begin - keys.begin % DropoutStream::kSquare;
  const int count = ceil_div(keys.end - lowest, cut.step);
  return TileSteps::downwards(lowest + (count - 1) * cut.step, count, cut.step, head);
}

/// For one split of a tile of keys, whose key/value head serves `group` heads.
FULMEN_HOST_DEVICE TileSteps steps_up_queries(const Sequence& sequence, int index, int key,
                                              int kv_head, int group, int split, StepCut cut,
                                              const StepLists& lists) {
  const int head = kv_head * group;
  if (lists.present()) {
    return TileSteps::of(lists.at(index, kv_head, key / cut.tile.rows * cut.splits + split), head);
  }
  const Range queries =
      sequence.queries_seeing_any({key, min(key + cut.tile.rows, sequence.k_len)});
  if (queries.empty()) return {};
  const int start = queries.begin - queries.begin % cut.step;
  const int blocks = ceil_div(queries.end - start, cut.step);
  const int share = ceil_div(blocks * group, cut.splits);
  const int skipped = split * share;
  const Step step{clamped(blocks * group - skipped, 0, share), start + skipped % blocks * cut.step,
                  head + skipped / blocks};
  return {step, nullptr, head, start, cut.step, start + blocks * cut.step};
}

}  // namespace fulmen::kernels::cuda
