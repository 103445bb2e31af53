// The order in which a persistent kernel's workers take their tiles.
#pragma once

#include <cstdint>

#include "kernels/portable.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::cuda {

/// One tile of one head. Where costs differ, they rise with `tile`.
struct Work {
  int head = -1;
  int tile = 0;
  bool leads = false;  ///< The first of a unit, or a single tile that stands in for it.

  [[nodiscard]] FULMEN_HOST_DEVICE bool exists() const { return head >= 0; }
};

/// How many heads L2 holds, when each streams two tensors of `rows` rows.
FULMEN_HOST_DEVICE std::int64_t cached_heads(const AttentionProblem& problem, int rows) {
  constexpr int kCachedElements = 6 << 20;  // Of each tensor: 24 MB in all.
  return kCachedElements / problem.head_dim / max(rows, 1);
}

/// A fixed order for heads that all have the same tiles. It needs no counter, so no workspace and
/// no launch to clear one.
///
/// Workers take neighbouring tiles at the same time, so a head's keys come from memory once and
/// from L2 after that. Tiles of equal cost are simply dealt round. When the cost is `sloped`, as
/// under a causal mask, tile i of one head and tile (last - i) of the next make a unit of constant
/// cost, and units are dealt round. Whole units would leave workers idle at the end, so the last
/// one to two rounds are dealt as single tiles instead: dearest first, back and forth.
///
/// Single tiles of short sequences spread over so many heads that each reads its keys from memory
/// again. Where that costs more than the idle workers would, units go on to the end.
class StaticSchedule {
 public:
  StaticSchedule() = default;
  StaticSchedule(int heads, int tiles, int workers, bool sloped, std::int64_t cached)
      : heads_(heads),
        tiles_(tiles),
        workers_(workers),
        unit_rounds_(max(heads / 2 * tiles / workers - 1, 0)),
        sloped_(sloped) {
    const int heads_left = heads - unit_rounds_ * workers / tiles * 2;
    const int units = ceil_div(heads, 2) * tiles;
    const int idle = round_up(units, workers) - units;
    if (heads_left > max<std::int64_t>(cached, workers / 2) && tiles <= workers &&
        12 * idle <= units) {
      unit_rounds_ = ceil_div(units, workers) + 1;
    }
  }

  /// A worker's work for step 0, 1, ... until there is none.
  [[nodiscard]] FULMEN_HOST_DEVICE Work at(int worker, int step) const {
    if (!sloped_) {
      const int index = step * workers_ + worker;
      return index < heads_ * tiles_ ? Work{index / tiles_, index % tiles_} : Work{};
    }
    const bool leads = step % 2 == 0;
    if (step < 2 * unit_rounds_) {
      const int unit = step / 2 * workers_ + worker;
      const int tile = unit % tiles_;
      const int head = unit / tiles_ * 2 + step % 2;
      if (head >= heads_) return {};
      return {head, leads ? tile : tiles_ - 1 - tile, leads};
    }
    const int place = leads ? worker : workers_ - 1 - worker;
    Work work = by_falling_cost((step - 2 * unit_rounds_) * workers_ + place);
    work.leads = leads;
    return work;
  }

 private:
  /// The tiles that no unit took. Units stopped inside a pair of heads, whose first head still has
  /// its tiles from `taken` up and whose second has those below tiles_ - taken.
  [[nodiscard]] FULMEN_HOST_DEVICE Work by_falling_cost(int rank) const {
    const int units = unit_rounds_ * workers_;
    const int pair = units / tiles_ * 2;
    const int taken = units % tiles_;
    const int edges[] = {tiles_, max(taken, tiles_ - taken), min(taken, tiles_ - taken), 0};
    for (int band = 0; band < 3; ++band) {
      const int top = edges[band] - 1;
      const int first = top >= taken ? 1 : 0;
      const int second = top < tiles_ - taken ? 1 : 0;
      const int heads = heads_ - pair - 2 + first + second;
      const int count = heads * (edges[band] - edges[band + 1]);
      if (rank < count) {
        const int place = rank % heads;
        const int skipped = place < first ? 0 : 2 - first - second;
        return {pair + place + skipped, top - rank / heads};
      }
      rank -= count;
    }
    return {};
  }

  int heads_ = 0;
  int tiles_ = 1;
  int workers_ = 1;
  int unit_rounds_ = 0;
  bool sloped_ = false;
};

/// Sequences that differ are planned on the GPU into a table with one slot for each tile of rows,
/// dearest sequence first. Workers then count through slots x heads with an atomic counter.
struct PlanSlot {
  Sequence sequence;
  int index;       ///< The sequence's index for sequence_at.
  int first_slot;  ///< The sequence's first slot in the table.
};

struct Plan {
  int next;   ///< The counter.
  int slots;  ///< Slots in use; they follow this header.

  [[nodiscard]] FULMEN_HOST_DEVICE PlanSlot* table() {
    return reinterpret_cast<PlanSlot*>(this) + 1;
  }
};

/// How many key/value heads make a section. Heads that run side by side find each other's blocks in
/// L2 even when they don't all fit it.
FULMEN_HOST_DEVICE int section_kv_heads(const AttentionProblem& problem, int rows) {
  constexpr int kLeast = 8;
  return min(max(static_cast<int>(cached_heads(problem, rows)), kLeast), problem.kv_heads);
}

/// Item `index` of a planned sequence's tiles x heads. Heads go in sections whose keys fit L2
/// together, and inside a section the dearest tiles go first.
FULMEN_HOST_DEVICE Work planned_work(int index, int tiles, int heads, int section_heads) {
  const int first_head = index / (tiles * section_heads) * section_heads;
  const int width = min(section_heads, heads - first_head);
  const int rank = index - first_head * tiles;
  return {first_head + rank % width, tiles - 1 - rank / width};
}

}  // namespace fulmen::kernels::cuda
