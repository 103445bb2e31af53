// Attention forward, tile by tile with an online softmax.
//
// A task owns a block of query rows of one head group. It converts each tile of keys and values to
// fp32 once, then takes its rows past it a strip at a time: s = q kᵀ, the softmax step, out += p v.
// A strip only meets the keys that one of its rows sees.
//
// Key tiles and strips start at fixed places in the sequence. So the size of a block, which follows
// the thread count, changes no bit of the result.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/thread_pool.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/head_group.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

/// A whole number of micro-kernel blocks. Taller strips compute more hidden scores at a diagonal.
constexpr int kStripRows = 48;
constexpr int kMaxBlockRows = 32 * kStripRows;

/// Narrow heads spend more of their time in the softmax, which long rows make cheaper. Wide ones
/// need the room in the L2 cache.
constexpr int tile_keys_for(int head_dim) { return head_dim <= 64 ? 256 : 128; }

class ForwardTask {
 public:
  ForwardTask(const Isa& isa, const AttentionForwardParams& params, const HeadGroup& group,
              std::int64_t first_row, int row_count)
      : isa_(isa), params_(params), group_(group), row_count_(row_count) {
    group.list_rows(first_row, row_count, rows_, visible_);
  }

  void run() {
    load_queries();
    const Range seen = keys_seen({0, row_count_});
    for (int key = seen.begin / tile_keys_ * tile_keys_; key < seen.end; key += tile_keys_) {
      const Range tile = start_at_vector(overlap({key, key + tile_keys_}, seen));
      group_.load_keys_transposed(isa_, params_.k, tile, k_transposed_);
      group_.load_keys(isa_, params_.v, tile, v_);
      for (int row = 0; row < row_count_; row += kStripRows) {
        attend({row, lesser(row + kStripRows, row_count_)}, tile);
      }
    }
    store_results();
  }

 private:
  [[nodiscard]] Range keys_seen(Range rows) const {
    return {visible_[rows.begin].begin, visible_[rows.end - 1].end};
  }

  [[nodiscard]] Range start_at_vector(Range keys) const {
    return {keys.begin / isa_.lanes * isa_.lanes, keys.end};
  }

  void load_queries() {
    group_.load_queries(isa_, params_.q, rows_, row_count_, q_);
    std::fill(out_.row(0), out_.row(row_count_), 0.0F);
    std::fill_n(max_, row_count_, -kInfinity);
    std::fill_n(sum_, row_count_, 0.0F);
  }

  void attend(Range strip, Range tile) {
    const Range seen = overlap(keys_seen(strip), tile);
    if (seen.empty()) return;
    const Range keys = start_at_vector(seen);
    const int row = strip.begin;
    isa_.multiply({.a = q_.from(row),
                   .b = k_transposed_.from(0, keys.begin - tile.begin),
                   .c = scores_,
                   .rows = strip.size(),
                   .columns = keys.size(),
                   .depth = head_dim_});
    isa_.softmax_step({scores_, strip.size(), keys, &visible_[row], params_.problem.scale},
                      {max_ + row, sum_ + row, out_.from(row), head_dim_});
    isa_.multiply({.a = scores_.from(0, seen.begin - keys.begin),
                   .b = v_.from(seen.begin - tile.begin),
                   .c = out_.from(row),
                   .rows = strip.size(),
                   .columns = head_dim_,
                   .depth = seen.size(),
                   .accumulate = true});
  }

  void store_results() {
    for (int i = 0; i < row_count_; ++i) {
      if (i + kPrefetchDistance < row_count_) {
        prefetch(group_.at(params_.out, rows_[i + kPrefetchDistance]));
      }
      // A row with no key may have gathered 0 * NaN from the keys of its strip's other rows.
      const bool empty = sum_[i] == 0;
      if (empty) std::fill_n(out_.row(i), head_dim_, 0.0F);
      isa_.store(out_.row(i), empty ? 1 : 1 / sum_[i], group_.at(params_.out, rows_[i]));
      if (params_.lse.data != nullptr) {
        group_.at(params_.lse, rows_[i]) = max_[i] + std::log(sum_[i]);
      }
    }
  }

  const Isa& isa_;
  const AttentionForwardParams& params_;
  const HeadGroup& group_;
  int row_count_;
  int head_dim_ = params_.problem.head_dim;
  int tile_keys_ = tile_keys_for(head_dim_);

  Scratch scratch_;
  HeadGroup::Row* rows_ = scratch_.array<HeadGroup::Row>(row_count_);
  Range* visible_ = scratch_.array<Range>(row_count_);
  Tile q_ = scratch_.tile(row_count_, head_dim_);
  Tile out_ = scratch_.tile(row_count_, head_dim_);
  Tile k_transposed_ = scratch_.tile(round_up(head_dim_, 4), tile_keys_);
  Tile v_ = scratch_.tile(tile_keys_, head_dim_);
  Tile scores_ = scratch_.tile(kStripRows, tile_keys_);
  float* max_ = scratch_.array<float>(row_count_);
  float* sum_ = scratch_.array<float>(row_count_);
};

/// Tall blocks convert keys less often; short ones give each thread several tasks to even out.
int choose_block_rows(const AttentionProblem& problem, int threads) {
  constexpr std::int64_t kTasksPerThread = 4;
  if (threads == 1) return kMaxBlockRows;
  const std::int64_t rows = std::int64_t{problem.tensor_batch()} * problem.q_rows * problem.heads;
  const std::int64_t strips = rows / (kTasksPerThread * threads * kStripRows);
  return static_cast<int>(std::clamp<std::int64_t>(strips * kStripRows, kStripRows, kMaxBlockRows));
}

}  // namespace

void attention_forward(const AttentionForwardParams& params, int threads) {
  const AttentionProblem& problem = params.problem;
  const Isa& isa = current_isa();
  threads = useful_threads(2 * product_cost(problem), threads);
  const std::int64_t block_rows = choose_block_rows(problem, threads);
  const auto blocks_in = [&](const Sequence& sequence) {
    return ceil_div(HeadGroup(problem, sequence, 0).row_count(), block_rows);
  };
  const TaskList tasks(problem, [&](const Sequence& s) { return blocks_in(s) * problem.kv_heads; });

  parallel_for(tasks.size(), threads, [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    const auto [sequence, index] = tasks[task];
    const std::int64_t blocks = blocks_in(sequence);
    const HeadGroup group(problem, sequence, static_cast<int>(index / blocks));
    // Under a causal mask the last rows are the longest, so they go first.
    const std::int64_t first_row = (blocks - 1 - index % blocks) * block_rows;
    const auto row_count = static_cast<int>(lesser(block_rows, group.row_count() - first_row));
    ForwardTask(isa, params, group, first_row, row_count).run();
  });
}

}  // namespace fulmen::kernels::cpu
