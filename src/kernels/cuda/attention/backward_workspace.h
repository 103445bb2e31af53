// The backward pass's scratch memory. But for a mask's lists, it grows linearly with the sequences.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/backward_preprocess.h"
#include "kernels/cuda/attention/combine.h"
#include "kernels/cuda/attention/padded_rows.h"
#include "kernels/cuda/attention/score_mod/mask_blocks.h"
#include "kernels/cuda/attention/varlen_plan.h"

namespace fulmen::kernels::cuda {

/// Into how many parts to cut each tile of keys: enough for two waves of the GPU's `workers`, or
/// for up to four where that fills the last one better. A part needs the steps to outweigh storing
/// its sums.
inline int key_splits(const AttentionProblem& problem, int keys, int queries, int workers) {
  constexpr int kLeastSteps = 8;
  const std::int64_t tiles =
      problem.kv_heads * (problem.packed() ? max(problem.k_rows / keys, max(problem.batch, 1))
                                           : most_tiles(problem, {Cut::Along::kKeys, keys}));
  const int rows = problem.packed() ? problem.q_rows / max(problem.batch, 1) : problem.q_rows;
  const std::int64_t steps =
      std::int64_t{problem.heads / problem.kv_heads} * ceil_div(rows, queries);
  const auto splits_for = [&](int waves) {
    return max<std::int64_t>(min(waves * workers / tiles, steps / kLeastSteps), 1);
  };
  const auto time_of = [&](std::int64_t splits) {
    return ceil_div<std::int64_t>(tiles * splits, workers) * (steps / splits + kLeastSteps);
  };
  std::int64_t best = splits_for(2);
  for (const int waves : {3, 4}) {
    if (10 * time_of(splits_for(waves)) < 9 * time_of(best)) best = splits_for(waves);
  }
  return static_cast<int>(best);
}

/// How a kernel cuts the work.
struct BackwardCuts {
  int keys = 0, query_step = 0;   ///< Of the tiles of keys.
  int queries = 0, key_step = 0;  ///< Of the tiles of queries; 0 if there are none.
  int sum_columns = 0;            ///< Of the fp32 sums of dq that tiles of keys add to, if any.
  int key_launches = 1;
  int query_splits = 1;  ///< Into how many runs the keys of a tile of queries are split.
};

class BackwardWorkspace {
 public:
  BackwardWorkspace(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                    BackwardCuts cuts, int workers)
      : params_(params),
        value_dim_(mod_params.value_dim),
        rows_(params.problem, cuts.query_step),
        key_cut_{{Cut::Along::kKeys, cuts.keys},
                 cuts.query_step,
                 key_splits(params.problem, cuts.keys, cuts.query_step, workers)},
        query_cut_{{Cut::Along::kQueries, cuts.queries}, cuts.key_step},
        sum_columns_(cuts.sum_columns),
        parts_(params, value_dim_, parts_of(cuts.query_splits), parts_of(key_cut_.splits)),
        bytes_(parts_.bytes()),
        lse_(take(row_bytes())),
        delta_(take(row_bytes())),
        dq_sums_(take(row_bytes() * cuts.sum_columns)),
        query_order_(
            take(cuts.queries > 0 ? order_bytes(params.problem, mod_params, query_cut_) : 0)),
        key_order_bytes_(order_bytes(params.problem, mod_params, key_cut_)),
        key_orders_(take(key_order_bytes_ * cuts.key_launches)) {}

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] StepCut key_cut() const { return key_cut_; }
  [[nodiscard]] StepCut query_cut() const { return query_cut_; }

  // The rest is for when `params` has its workspace.

  [[nodiscard]] QueryStatistics statistics() const { return {rows_, floats(lse_), floats(delta_)}; }
  [[nodiscard]] float* dq_sums() const { return sum_columns_ > 0 ? floats(dq_sums_) : nullptr; }
  /// Room for order_bytes.
  [[nodiscard]] void* query_order() const { return floats(query_order_); }
  [[nodiscard]] void* key_order(int launch = 0) const {
    return floats(key_orders_ + launch * key_order_bytes_);
  }

  /// Where kernels write the gradient: to its tensor, or to its parts, with a head for each.
  [[nodiscard]] HeadTensor dq() const { return parts_.dq(params_.workspace); }
  [[nodiscard]] HeadTensor dk() const { return parts_.dk(params_.workspace); }
  [[nodiscard]] HeadTensor dv() const { return parts_.dv(params_.workspace); }

  /// Queues what comes before the GEMMs, and what comes after them.
  void prepare(const Launch& launch) const {
    prepare_queries(params_, value_dim_, statistics(), dq_sums(), sum_columns_, launch);
  }
  void add_parts(const Launch& launch) const { parts_.add(params_.workspace, launch); }

 private:
  std::size_t take(std::size_t size) {
    const std::size_t start = bytes_;
    bytes_ += round_up<std::size_t>(size, 256);
    return start;
  }

  [[nodiscard]] std::size_t row_bytes() const {
    return sizeof(float) * rows_.start(params_.problem.heads, 0);
  }

  static int parts_of(int splits) { return splits > 1 ? splits : 0; }

  [[nodiscard]] float* floats(std::size_t offset) const {
    return reinterpret_cast<float*>(static_cast<char*>(params_.workspace) + offset);
  }

  const AttentionBackwardParams& params_;
  int value_dim_;
  PaddedRows rows_;
  StepCut key_cut_, query_cut_;
  int sum_columns_;
  GradientParts parts_;
  std::size_t bytes_;
  std::size_t lse_, delta_, dq_sums_, query_order_;
  std::size_t key_order_bytes_, key_orders_;
};

}  // namespace fulmen::kernels::cuda
