// The sum of bias_sums.h on any GPU, in any dtype.
//
// Algorithm. A block takes a tile of 64 x 64. For each term it computes S and dP again, panel by
// panel (panel_scores.cuh), and adds dS to registers.
//
// Shared memory. Each warp's score modifier; two stages of two panels, which in the end hold the
// sums.
#pragma once

#include "kernels/cuda/attention/score_mod/bias_term.cuh"
#include "kernels/cuda/attention/score_mod/panel_scores.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace fulmen::kernels::cuda {

template <typename T>
class BiasBlock {
 public:
  using Term = BiasTerm<kBiasTile, PanelScores<T>::kExact>;

  struct Shared {
    typename Term::Mod mods[kPanelWarps];
    union {
      typename PanelScores<T>::Stages stages;
      float sums[kBiasTile][kBiasTile + 1];
    };
  };

  FULMEN_DEVICE explicit BiasBlock(const BiasArguments& arguments)
      : arguments_(arguments),
        problem_(arguments.problem),
        mod_params_(arguments.mod_params),
        shared_(dynamic_shared<Shared>()),
        warp_(uniform(static_cast<int>(threadIdx.x / 32))),
        gemm_(shared_.stages) {}

  FULMEN_DEVICE void run(std::int64_t item) {
    const ScoreAxes tile = arguments_.tiles.at(item / arguments_.parts);
    const auto part = static_cast<int>(item % arguments_.parts);
    sums_.clear();
    for (std::int64_t number = part; number < arguments_.terms.count();
         number += arguments_.parts) {
      const ScoreAxes term = arguments_.terms.at(number);
      add_term(tile.batch + term.batch, tile.heads + term.heads,
               (tile.queries + term.queries) * kBiasTile, (tile.keys + term.keys) * kBiasTile);
    }
    store(tile, part);
  }

 private:
  using Scores = Accumulator<kBiasTile>;
  using Rows = HeadRows<T>;

  FULMEN_DEVICE void add_term(int batch, int head, int query, int key) {
    const Sequence sequence = sequence_at(problem_, batch);
    if (!Term::exists(sequence, query, key)) return;
    const int kv_head = head / (problem_.heads / problem_.kv_heads);
    const Rows scored[] = {
        Rows::template of<false>(arguments_.q, sequence, head, problem_.head_dim).from(query),
        Rows::template of<true>(arguments_.k, sequence, kv_head, problem_.head_dim).from(key)};
    const Rows weighed[] = {
        Rows::template of<false>(arguments_.dout, sequence, head, mod_params_.value_dim)
            .from(query),
        Rows::template of<true>(arguments_.v, sequence, kv_head, mod_params_.value_dim).from(key)};
    gemm_.start(scored);
    Term term(arguments_, shared_.mods[warp_], batch, head, query + 16 * warp_, key);
    Scores scores[1] = {}, dprobs[1] = {};
    gemm_.template multiply<ScoreProduct<>>(scores, scored, [&] { gemm_.start(weighed); });
    gemm_.template multiply<ValueProduct>(dprobs, weighed, [] {});
    term.to_probs(scores[0]);
    term.add_to(sums_, scores[0], dprobs[0]);
  }

  /// Adds so many sums, `stride` apart, to the first. Each of kBiasTile threads takes one line.
  FULMEN_DEVICE void merge(int line_stride, int stride) {
    if (threadIdx.x < kBiasTile) {
      float* line = &shared_.sums[0][0] + threadIdx.x * line_stride;
      float sum = 0.0F;
      for (int i = 0; i < kBiasTile; ++i) sum += line[i * stride];
      line[0] = sum;
    }
    __syncthreads();
  }

  FULMEN_DEVICE void store(const ScoreAxes& tile, int part) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < sums_.kSize; ++i) {
      shared_.sums[16 * warp_ + fragment_row(lane_index(), fragment_half(i))]
                  [fragment_column(lane_index(), i)] = sums_[i];
    }
    __syncthreads();
    if (arguments_.queries == 1) merge(1, kBiasTile + 1);
    if (arguments_.keys == 1) merge(kBiasTile + 1, 1);
    const int query = tile.queries * kBiasTile;
    const int key = tile.keys * kBiasTile;
    const int rows = min(arguments_.queries - query, int{kBiasTile});
    const int columns = arguments_.keys - key;
    const int column = static_cast<int>(threadIdx.x % kBiasTile);
    const ScoreTensor& target = arguments_.target;
    const std::int64_t start =
        part * arguments_.part_stride + target.offset(tile.batch, tile.heads, query, key + column);
    for (int row = static_cast<int>(threadIdx.x / kBiasTile); row < rows && column < columns;
         row += kPanelThreads / kBiasTile) {
      store_float(target.data, target.dtype, start + row * target.query_stride,
                  shared_.sums[row][column]);
    }
    __syncthreads();
  }

  const BiasArguments& arguments_;
  const AttentionProblem& problem_;
  const ScoreModParams& mod_params_;
  Shared& shared_;
  int warp_;
  PanelScores<T> gemm_;
  Scores sums_;
};

template <typename T>
__global__ void __launch_bounds__(kPanelThreads, sizeof(T) == 2 ? 3 : 2)
    bias_gradient_kernel(const __grid_constant__ BiasArguments arguments) {
  if constexpr (FULMEN_ARCHITECTURE >= 80) {
    pdl_trigger();
    pdl_wait();
    BiasBlock<T> block(arguments);
    for (std::int64_t item = blockIdx.x; item < arguments.tiles.count() * arguments.parts;
         item += gridDim.x) {
      block.run(item);
    }
  }
}

}  // namespace fulmen::kernels::cuda
