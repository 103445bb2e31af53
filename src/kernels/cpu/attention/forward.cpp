// Attention forward, tile by tile with an online softmax.
//
// A task owns a block of query rows of one head group. It converts each tile of keys and values to
// fp32 once, then takes its rows past it a strip at a time: s = q kᵀ, the softmax step, out += p v.
// A strip only meets the keys that one of its rows sees.
//
// Key tiles and strips start at fixed places in the sequence. So the size of a block, which follows
// the thread count, changes no bit of the result.
#include "kernels/cpu/attention/forward.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "core/thread_pool.h"
#include "kernels/coarse_lse.h"
#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/attention/query_block.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

template <typename Params>
void attend_block(const Isa& isa, const Params& params, const HeadGroup& group, const ScoreMod& mod,
                  const QueryBlock& block, Scratch& scratch) {
  const int head_dim = block.head_dim;
  const int value_dim = block.running.head_dim;
  const int tile_keys = tile_keys_for(head_dim);
  KeyTile tile{.keys = {},
               .k = scratch.tile(round_up(head_dim, 4), tile_keys),
               .v = scratch.tile(tile_keys, value_dim),
               .scores = scratch.tile(kStripRows, tile_keys)};

  clear(block.running, block.count);
  const Range seen = block.keys_seen();
  for (int key = seen.begin / tile_keys * tile_keys; key < seen.end; key += tile_keys) {
    tile.keys = start_at_vector(isa, overlap({key, key + tile_keys}, seen));
    bool loaded = false;  // A mask may hide the tile from every strip.
    block.attend(isa, tile, params.problem.scale, mod, [&](const QueryBlock& strip, Range keys) {
      if (!std::exchange(loaded, true)) {
        group.load_keys_transposed(isa, params.k, tile.keys, tile.k);
        group.with_dim(value_dim).load_keys(isa, params.v, tile.keys, tile.v);
      }
      strip.multiply_transposed(isa, tile, keys);
    });
  }
}

/// Calls visit(group, mod, block, scratch) for every block of rows, with its queries loaded.
template <typename Params, typename Visit>
void for_each_block(const Isa& isa, const Params& params, const ScoreModParams& mod_params,
                    int threads, const Visit& visit) {
  const AttentionProblem& problem = params.problem;
  threads = useful_threads(2 * product_cost(problem), threads);
  const std::int64_t block_rows = choose_block_rows(problem, threads);
  const auto blocks_in = [&](const Sequence& sequence) {
    return ceil_div(HeadGroup(problem, sequence, 0).row_count(), block_rows);
  };
  const TaskList tasks(problem, [&](const Sequence& s) { return blocks_in(s) * problem.kv_heads; });

  parallel_for(tasks.size(), threads, [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    const auto [sequence, sequence_index, index] = tasks[task];
    const std::int64_t blocks = blocks_in(sequence);
    const HeadGroup group(problem, sequence, static_cast<int>(index / blocks));
    // Under a causal mask the last rows are the longest, so they go first.
    const std::int64_t first_row = (blocks - 1 - index % blocks) * block_rows;
    const auto row_count = static_cast<int>(min(block_rows, group.row_count() - first_row));
    const ScoreMod mod(isa, problem, mod_params, sequence, sequence_index);
    Scratch scratch;
    const QueryBlock block =
        QueryBlock::in(scratch, row_count, problem.head_dim, mod_params.value_dim_of(problem));
    block.load(isa, group, params.q, first_row);
    visit(group, mod, block, scratch);
  });
}

}  // namespace

void attention_forward(const AttentionForwardParams& params, int threads,
                       const ScoreModParams& mod_params) {
  const Isa& isa = current_isa();
  const auto attend = [&](const HeadGroup& group, const ScoreMod& mod, const QueryBlock& block,
                          Scratch& scratch) {
    attend_block(isa, params, group, mod, block, scratch);
    block.store(isa, group, mod, params.out, params.lse, mod.value_scale(group.kv_head()));
  };
  for_each_block(isa, params, mod_params, threads, attend);
}

void repair_coarse_rows(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const RowTensor& factors, int threads) {
  const Isa& isa = current_isa();
  const auto repair = [&](const HeadGroup& group, const ScoreMod& mod, const QueryBlock& block,
                          Scratch& scratch) {
    const auto coarse = [&](HeadGroup::Row row) { return is_coarse(group.at(params.lse, row)); };
    if (std::none_of(block.rows, block.rows + block.count, coarse)) return;
    attend_block(isa, params, group, mod, block, scratch);
    for (int i = 0; i < block.count; ++i) {
      const float lse = group.at(params.lse, block.rows[i]);
      float sum = block.running.sum[i] * std::exp(block.running.max[i] - lse);
      if (mod.has_sinks()) sum += std::exp(mod.sink(block.rows[i].head) - lse);
      if (is_rounding_error(sum, lse)) group.at(factors, block.rows[i]) = 1 / sum;
    }
  };
  for_each_block(isa, params, mod_params, threads, repair);
}

}  // namespace fulmen::kernels::cpu
