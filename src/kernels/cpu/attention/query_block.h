// The query rows that a forward task owns, and their attention over the keys so far.
#pragma once

#include <cstdint>

#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/attention/score_mod.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd/isa.h"

namespace fulmen::kernels::cpu {

/// A whole number of micro-kernel blocks. Taller strips compute more hidden scores at a diagonal.
inline constexpr int kStripRows = 48;

/// Narrow heads spend more of their time in the softmax, which long rows make cheaper. Wide ones
/// need the room in the L2 cache.
constexpr int tile_keys_for(int head_dim) { return head_dim <= 64 ? 256 : 128; }
static_assert(kMaxScoreKeys % tile_keys_for(1) == 0);

/// Tall blocks convert keys less often; short ones give each thread several tasks to even out.
int choose_block_rows(const AttentionProblem& problem, int threads);

inline Range start_at_vector(const Isa& isa, Range keys) {
  return {keys.begin / isa.lanes * isa.lanes, keys.end};
}

RunningSoftmax running_softmax(Scratch& scratch, int rows, int head_dim);
/// Makes it attention over no keys.
void clear(const RunningSoftmax& running, int rows);

/// A tile of keys in fp32, and room for a strip's scores.
struct KeyTile {
  Range keys;  ///< Starts at a vector.
  Tile k;      ///< In the form that the caller's product takes.
  Tile v;      ///< [keys, value_dim]
  Tile scores;
};

/// A view of scratch memory.
struct QueryBlock {
  int count = 0;
  HeadGroup::Row* rows = nullptr;
  Range* visible = nullptr;
  Tile q;
  int head_dim = 0;  ///< Of q; `running` has that of the values.
  RunningSoftmax running;

  static QueryBlock in(Scratch& scratch, int count, int head_dim, int value_dim);

  [[nodiscard]] QueryBlock part(int first, int size) const {
    return {size, rows + first, visible + first, q.from(first), head_dim, running.from(first)};
  }
  [[nodiscard]] Range keys_seen() const { return {visible[0].begin, visible[count - 1].end}; }

  /// Takes the group's rows from `first_row` on.
  void load(const Isa& isa, const HeadGroup& group, const HeadTensor& from,
            std::int64_t first_row) const;

  /// Writes `factor` times the output, and the LSE if that is present.
  void store(const Isa& isa, const HeadGroup& group, const ScoreMod& mod, const HeadTensor& out,
             const RowTensor& lse, float factor) const;

  /// Writes q·k for some of a tile's keys to `tile.scores`. `tile.k` is [head_dim, keys].
  void multiply_transposed(const Isa& isa, const KeyTile& tile, Range keys) const {
    isa.multiply({.a = q,
                  .b = tile.k.from(0, keys.begin - tile.keys.begin),
                  .c = tile.scores,
                  .rows = count,
                  .columns = keys.size(),
                  .depth = head_dim});
  }

  /// Takes the rows past a tile, a strip at a time. A strip only meets the keys that one of its
  /// rows sees and the masks keep, and `multiply(strip, keys)` writes its q·k for them to
  /// `tile.scores`.
  template <typename Multiply>
  void attend(const Isa& isa, const KeyTile& tile, float scale, const ScoreMod& mod,
              const Multiply& multiply) const {
    for (int row = 0; row < count; row += kStripRows) {
      const QueryBlock whole = part(row, min(kStripRows, count - row));
      const auto [kept_rows, seen] =
          mod.kept(whole.rows, whole.visible, whole.count, overlap(whole.keys_seen(), tile.keys));
      if (seen.empty()) continue;
      const QueryBlock strip = whole.part(kept_rows.begin, kept_rows.size());
      const Range keys = start_at_vector(isa, seen);
      multiply(strip, keys);
      const ScoreTile scores{tile.scores, strip.count, keys, strip.visible, scale};
      isa.softmax_step(mod.apply(scores, strip.rows), strip.running);
      if (mod.drops_probs()) mod.drop(scores, strip.rows);
      isa.multiply({.a = tile.scores.from(0, seen.begin - keys.begin),
                    .b = tile.v.from(seen.begin - tile.keys.begin),
                    .c = strip.running.out,
                    .rows = strip.count,
                    .columns = running.head_dim,
                    .depth = seen.size(),
                    .accumulate = true});
    }
  }
};

}  // namespace fulmen::kernels::cpu
