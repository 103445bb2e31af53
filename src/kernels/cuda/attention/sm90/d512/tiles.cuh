// Tiles of queries and tiles of keys in one form, so that one kernel serves both.
#pragma once

#include "kernels/cuda/attention/sm90/d512/config.h"
#include "kernels/cuda/attention/sm90/key_work.cuh"
#include "kernels/cuda/attention/sm90/mod_kv_block_iterator.cuh"

namespace fulmen::kernels::sm90::d512 {

/// 64 rows that a block holds, and the blocks of the other side that stream past them.
struct Tile {
  Sequence sequence;
  int index = 0;  ///< The sequence's, for sequence_at.
  int row = 0;
  int scratch_block = 0;  ///< Of the queries' block 0, in PaddedRows.
  cuda::RowPlace result{};
  cuda::ResultFactors factors{};
  MapPlace held;
  MapPlace streamed;      ///< Of the sequence's first row; of the key/value head, if that streams.
  cuda::TileSteps steps;  ///< None ends the work.

  /// Where a warp's 16 rows of the result go.
  FULMEN_DEVICE cuda::RowPlace result_rows(int warp) const {
    return {result.batch, result.row + 16 * warp, result.head, result.rows - 16 * warp};
  }
};

using Queue = TileQueue<Tile>;

/// The tiles of queries of one launch.
template <bool kScoreMod>
struct QuerySide {
  static constexpr ScoreClass kClass = kScoreMod ? ScoreClass::kAll : ScoreClass::kPlain;

  QueryWorkFor<kClass> work;

  static QuerySide of(const AttentionProblem& problem, const ScoreModParams& mod_params,
                      void* memory, const cuda::Launch& launch) {
    return {query_work<kClass>(problem, mod_params, kTile, best_pairing(problem, kTile), memory,
                               launch)};
  }

  [[nodiscard]] FULMEN_HOST_DEVICE int cluster() const { return work.cluster(); }
  [[nodiscard]] int blocks() const { return work.blocks; }
  FULMEN_DEVICE const AttentionProblem& problem() const { return work.problem; }

  FULMEN_DEVICE Tile fetch(int step, const cuda::PaddedRows& rows) const {
    const QueryTile tile = work.fetch(step, TileShape{kRows, kRows});
    if (tile.blocks == 0) return {};
    const MapPlace keys = work.block_place(tile).below(-tile.key);
    cuda::ResultFactors factors{1.0F, problem().scale};
    if constexpr (kScoreMod)
      factors = factors.of(problem(), work.mod_params, tile.index, keys.head);
    const cuda::MaskStep* listed = work.list_of(tile);
    return {.sequence = tile.sequence,
            .index = tile.index,
            .row = tile.row,
            .scratch_block = rows.first_block(problem(), tile.sequence, tile.index),
            .result = warp_rows(tile, 0),
            .factors = factors,
            .held = work.group_place(tile, 0),
            .streamed = keys,
            .steps = listed != nullptr
                         ? cuda::TileSteps::of({listed, tile.blocks}, tile.head)
                         : cuda::TileSteps::downwards(tile.key, tile.blocks, kRows, tile.head)};
  }
};

/// The tiles of keys of one launch. The two blocks of a cluster take the halves of a taller tile.
struct KeySide {
  int cluster_size;
  ModKeyWork work;

  KeySide(const AttentionProblem& problem, const ScoreModParams& mod_params,
          const cuda::BackwardWorkspace& workspace, void* memory, const cuda::Launch& launch)
      : cluster_size(pairs(problem, mod_params) ? 2 : 1),
        work({problem, workspace.statistics().rows, cluster_size * kRows,
              workspace.key_cut().splits},
             mod_params, launch.multiprocessors / cluster_size, memory, launch) {}

  [[nodiscard]] FULMEN_HOST_DEVICE int cluster() const { return cluster_size; }
  [[nodiscard]] int blocks() const { return work.workers * cluster_size; }
  FULMEN_DEVICE const AttentionProblem& problem() const { return work.problem(); }

  FULMEN_DEVICE Tile fetch(int step, const cuda::PaddedRows&) const {
    const ModKeyTile tile = work.fetch(step, static_cast<int>(blockIdx.x) >> (cluster_size - 1));
    const Sequence& s = tile.sequence;
    const int key = tile.key + cluster_rank() * kRows;
    return {
        .sequence = s,
        .index = tile.index,
        .row = key,
        .scratch_block = tile.scratch_block,
        .result = {s.batch, s.k_start + key, tile.result_head, s.k_len - key},
        .factors = cuda::ResultFactors::of(problem(), work.mod_params, tile.index, tile.kv_head),
        // An idle tile may be spare rows that hold anything, so it reads the zeros past them.
        .held = key_place(problem(), s, tile.kv_head).below(tile.idle ? s.k_len : key),
        .streamed = query_place(problem(), s, 0),
        .steps = tile.steps};
  }

 private:
  /// Whether it costs little that both halves meet the queries of either.
  static bool pairs(const AttentionProblem& problem, const ScoreModParams& mod_params) {
    return !cuda::needs_plan(problem) && !mod_params.modifies_scores() &&
           cuda::Workload(problem).keys_per_query() >= 32 * kRows;
  }
};

}  // namespace fulmen::kernels::sm90::d512
