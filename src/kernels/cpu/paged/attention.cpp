// Attention over a paged cache: split by split, and within a split tile by tile.
//
// A sequence with few query rows is streamed: a task takes many heads through a block of keys while
// the next block arrives, and reads the pages in place. Any other is tiled, like dense attention.
//
// Splits, tiles and vector lanes lie at fixed positions, hidden keys add exact zeros, and both ways
// sum p v in the same order. They differ only in the order of the sum inside q·k, so for
// batch_invariant the tiled way borrows the streamed one's.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <memory>

#include "core/thread_pool.h"
#include "kernels/cpu/attention/query_block.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/paged/keys.h"
#include "kernels/cpu/paged/plan.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

static_assert(kSplitKeys % tile_keys_for(1) == 0 &&
              kSplitKeys % tile_keys_for(kMaxWideKeyDim) == 0);

/// Adds attention over further keys to `total`. Never inlined, so that all callers round alike.
[[gnu::noinline]] void merge_split(const RunningSoftmax& part, const RunningSoftmax& total,
                                   int rows) {
  for (int i = 0; i < rows; ++i) {
    if (part.sum[i] == 0) continue;
    const float max = kernels::max(total.max[i], part.max[i]);
    const float kept = total.max[i] == max ? 1 : std::exp(total.max[i] - max);
    const float added = part.max[i] == max ? 1 : std::exp(part.max[i] - max);
    total.max[i] = max;
    total.sum[i] = kept * total.sum[i] + added * part.sum[i];
    const float* from = part.out.row(i);
    float* to = total.out.row(i);
    for (int d = 0; d < total.head_dim; ++d) to[d] = kept * to[d] + added * from[d];
  }
}

/// The rows of a task, head after head.
class TaskRows {
 public:
  TaskRows(const Isa& isa, const PagedAttentionParams& params, const ScoreModParams& mod_params,
           const PagedTask& task)
      : isa_(isa),
        params_(params),
        task_(task),
        score_mod_(isa, params.problem, mod_params, task.sequence, task.index),
        value_dim_(mod_params.value_dim_of(params.problem)) {
    for (int head = task.kv_heads.begin; head < task.kv_heads.end; ++head) {
      rows_of(head).load(isa, group(head), params.q, task.first_row);
    }
  }

  /// Merges the partial results of all splits into the output.
  void finish(const RunningSoftmax& partials) {
    clear(all_.running, all_.count);
    for (std::int64_t i = 0; i < task_.splits.size(); ++i) {
      merge_split(partials.from(task_.partial + i * all_.count), all_.running, all_.count);
    }
    store();
  }

 protected:
  [[nodiscard]] int first_row_of(int head) const {
    return (head - task_.kv_heads.begin) * task_.rows;
  }
  [[nodiscard]] QueryBlock rows_of(int head) const {
    return all_.part(first_row_of(head), task_.rows);
  }
  [[nodiscard]] HeadGroup group(int head) const { return {params_.problem, task_.sequence, head}; }

  void store() const {
    for (int head = task_.kv_heads.begin; head < task_.kv_heads.end; ++head) {
      rows_of(head).store(isa_, group(head), score_mod_, params_.out, params_.lse,
                          params_.cache.v_scale[head]);
    }
  }

  const Isa& isa_;
  const PagedAttentionParams& params_;
  const PagedTask& task_;
  ScoreMod score_mod_;
  int head_dim_ = params_.problem.head_dim;
  int value_dim_;
  Scratch scratch_;
  QueryBlock all_ = QueryBlock::in(scratch_, task_.all_rows(), head_dim_, value_dim_);
};

class SplitWalk : TaskRows {
 public:
  SplitWalk(const Isa& isa, const PagedAttentionParams& params, const ScoreModParams& mod_params,
            const PagedTask& task)
      : TaskRows(isa, params, mod_params, task) {
    for (int i = 0; i < kBlockKeys; ++i) tile_offsets_[i] = i * v_tile_.stride;
  }

  void run(const RunningSoftmax& partials) {
    const RunningSoftmax total = task_.partial < 0
                                     ? running_softmax(scratch_, all_.count, value_dim_)
                                     : partials.from(task_.partial);
    clear(total, all_.count);
    for (int split = task_.splits.begin; split < task_.splits.end; ++split) {
      const Range keys = overlap({split * kSplitKeys, (split + 1) * kSplitKeys}, all_.keys_seen());
      if (keys.empty()) continue;
      attend_split(keys);
      merge_split(all_.running, total, all_.count);
    }
    if (task_.partial >= 0) return;
    all_.running = total;
    store();
  }

 private:
  [[nodiscard]] float scale_of(int head) const {
    return params_.problem.scale * params_.cache.k_scale[head];
  }

  void attend_split(Range keys) {
    k_.locate(params_.cache.table, task_.index, keys);
    v_.locate(params_.cache.table, task_.index, keys);
    clear(all_.running, all_.count);
    for (int key = keys.begin / tile_keys_ * tile_keys_; key < keys.end; key += tile_keys_) {
      const Range tile = overlap({key, key + tile_keys_}, keys);
      if (task_.streamed) {
        stream({tile.begin / kBlockKeys * kBlockKeys, tile.end});
      } else {
        attend_tile(start_at_vector(isa_, tile));
      }
    }
  }

  /// A product with a block of fp32 vectors, whose rows lie as far apart as those of `v_tile_`.
  [[nodiscard]] ScatteredProduct product_with(Tile vectors, int dim, int rows, int count) const {
    return {.a = {},
            .b = {vectors.data, tile_offsets_.data()},
            .c = {},
            .ahead = {},
            .dtype = DType::kFloat32,
            .rows = rows,
            .count = count,
            .size = round_up(dim, isa_.lanes)};
  }

  /// A product with a block of one head's vectors, in place if their layout allows. It
  /// prefetches that head's share of `ahead`.
  [[nodiscard]] ScatteredProduct product_with(const PagedVectors& vectors, Range block, int head,
                                              Scattered ahead) const {
    ScatteredProduct product = product_with(v_tile_, vectors.dim(), task_.rows, block.size());
    if (in_place_) {
      product.b = vectors.from(block.begin, head);
      if (ahead.data != nullptr)
        product.ahead = {ahead.data, ahead.offsets + (head - task_.kv_heads.begin) * kBlockKeys};
      product.dtype = params_.cache.k.dtype;
    } else {
      vectors.load(isa_, {block.begin, block.begin + kBlockKeys}, head, v_tile_);
    }
    return product;
  }

  /// `tile` starts at a block.
  void stream(Range tile) {
    const Range heads = task_.kv_heads;
    for (int key = tile.begin; key < tile.end; key += kBlockKeys) {
      const Range block = overlap({key, key + kBlockKeys}, tile);
      const Scattered ahead = block.end < tile.end ? k_.list_block(block.end, heads, ahead_)
                                                   : v_.list_block(tile.begin, heads, ahead_);
      for (int head = heads.begin; head < heads.end; ++head) {
        ScatteredProduct product = product_with(k_, block, head, ahead);
        product.a = all_.q.from(first_row_of(head));
        product.c = scores_.from(first_row_of(head), key - tile.begin);
        isa_.dot_scattered(product);
      }
    }

    for (int head = heads.begin; head < heads.end; ++head) {
      const QueryBlock rows = rows_of(head);
      const ScoreTile products{scores_.from(first_row_of(head)), rows.count, tile, rows.visible,
                               scale_of(head)};
      isa_.softmax_step(score_mod_.apply(products, rows.rows), rows.running);
    }

    std::fill(tile_out_.row(0), tile_out_.row(all_.count), 0.0F);
    for (int key = tile.begin; key < tile.end; key += kBlockKeys) {
      const Range block = overlap({key, key + kBlockKeys}, tile);
      const Scattered ahead =
          (block.end < tile.end ? v_ : k_).list_block(key + kBlockKeys, heads, ahead_);
      for (int head = heads.begin; head < heads.end; ++head) {
        ScatteredProduct product = product_with(v_, block, head, ahead);
        product.a = scores_.from(first_row_of(head), key - tile.begin);
        product.c = tile_out_.from(first_row_of(head));
        isa_.add_scattered(product);
      }
    }
    for (int row = 0; row < all_.count; ++row) {
      isa_.add(tile_out_.row(row), {all_.running.out.row(row), 1, value_dim_});
    }
  }

  void attend_tile(Range keys) {
    const int head = task_.kv_heads.begin;
    const KeyTile tile{keys, k_tile_, v_tile_, scores_};
    v_.load(isa_, keys, head, tile.v);
    if (params_.batch_invariant) {
      k_.load(isa_, {keys.begin, round_up(keys.end, 4)}, head, tile.k);
      all_.attend(isa_, tile, scale_of(head), score_mod_,
                  [&](const QueryBlock& strip, Range seen) { dot_strip(strip, tile, seen); });
    } else {
      load_transposed(isa_, keys, head_dim_, tile.k,
                      [&](Range part, Tile to) { k_.load(isa_, part, head, to); });
      all_.attend(isa_, tile, scale_of(head), score_mod_, [&](const QueryBlock& strip, Range seen) {
        strip.multiply_transposed(isa_, tile, seen);
      });
    }
  }

  void dot_strip(const QueryBlock& strip, const KeyTile& tile, Range keys) const {
    for (int key = keys.begin; key < keys.end; key += kBlockKeys) {
      ScatteredProduct product = product_with(tile.k.from(key - tile.keys.begin), head_dim_,
                                              strip.count, min(kBlockKeys, keys.end - key));
      product.a = strip.q;
      product.c = tile.scores.from(0, key - keys.begin);
      isa_.dot_scattered(product);
    }
  }

  int tile_keys_ = tile_keys_for(head_dim_);
  PagedVectors k_{params_.cache.k, head_dim_};
  PagedVectors v_{params_.cache.v, value_dim_};
  bool in_place_ = k_.has_whole_vectors(isa_) && v_.has_whole_vectors(isa_);

  int widest_ = max(head_dim_, value_dim_);
  Tile k_tile_ = params_.batch_invariant ? scratch_.tile(tile_keys_, widest_)
                                         : scratch_.tile(round_up(head_dim_, 4), tile_keys_);
  Tile v_tile_ = scratch_.tile(tile_keys_, widest_);
  Tile scores_ = scratch_.tile(task_.streamed ? all_.count : kStripRows, tile_keys_);
  Tile tile_out_ = scratch_.tile(task_.streamed ? all_.count : 0, value_dim_);
  std::int64_t* ahead_ = scratch_.array<std::int64_t>(task_.kv_heads.size() * kBlockKeys);
  std::array<std::int64_t, kBlockKeys> tile_offsets_;
};

}  // namespace

void paged_attention(const PagedAttentionParams& params, int threads,
                     const ScoreModParams& mod_params) {
  const Isa& isa = current_isa();
  const PagedPlan plan = plan_paged_attention(params.problem, params.cache.table, threads);
  const int value_dim = mod_params.value_dim_of(params.problem);
  const std::int64_t rows = plan.partial_rows;
  const auto memory = std::make_unique_for_overwrite<float[]>(rows * (value_dim + 2));
  const RunningSoftmax partials{
      memory.get(), memory.get() + rows, {memory.get() + 2 * rows, value_dim}, value_dim};

  parallel_for(std::ssize(plan.tasks), plan.threads, [&](std::int64_t i) {
    [[maybe_unused]] const FlushDenormals mode;
    SplitWalk(isa, params, mod_params, plan.tasks[i]).run(partials);
  });
  const double merge_cost = kCostPerElement * static_cast<double>(rows) * value_dim;
  parallel_for(std::ssize(plan.merges), useful_threads(merge_cost, threads), [&](std::int64_t i) {
    [[maybe_unused]] const FlushDenormals mode;
    TaskRows(isa, params, mod_params, plan.merges[i]).finish(partials);
  });
}

}  // namespace fulmen::kernels::cpu
