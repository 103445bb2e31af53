// What the warps of the kernel for wide heads share: its arguments and its shared memory.
#pragma once

#include <type_traits>

#include "kernels/cuda/attention/sm90/d512/tiles.cuh"

namespace fulmen::kernels::sm90::d512 {

/// One of q, k, v and dout. The map's box is one panel.
struct Source {
  CUtensorMap map;
  int slices;
};

template <typename Side>
struct Arguments {
  Source held[2], scored[2];  ///< The factors of S, and of dP.
  Source added;
  Side side;
  cuda::QueryStatistics statistics;  ///< For gradients.
  cuda::RowSink result;
  RowTensor lse;  ///< For the output; optional.
  HeadValues sinks;
};

template <Config kConfig>
using ArgumentsFor =
    Arguments<std::conditional_t<kConfig.holds_keys(), KeySide, QuerySide<kConfig.score_mod>>>;

template <typename T>
using Slice = SharedTile<T, kRows, kSliceColumns>;

/// Two factors for each quad of a warpgroup: one for each of its rows.
struct RowFactors {
  float2 of_quad[kWarpgroup / 4];

  FULMEN_DEVICE float2& own() { return of_quad[threadIdx.x % kWarpgroup / 4]; }
};

template <typename T, Config kConfig>
struct Shared {
  static constexpr bool kForward = kConfig.result == Result::kOut;
  static constexpr int kHandovers = 2;
  static constexpr int kStatisticsStages = 3;

  Slice<T> held[kConfig.shared_slices()];
  Slice<T> scored[kConfig.scored_stages];
  Slice<T> added[kAdders][kConfig.added_stages];
  /// P or dS, on its way from the scorer to the adders.
  SharedTile<T, kRows, kRows> factors[kHandovers];
  /// With P go what multiplies the output before that step, and after a tile's last step.
  Optional<kForward, RowFactors[kHandovers]> rescales, normalisers;
  /// The LSEs of a block of queries, and their deltas.
  alignas(16) Optional<kConfig.holds_keys(), float[kStatisticsStages][2][kRows]> statistics;
  Optional<kConfig.score_mod, cuda::ScoreMod<kRows, kConfig.holds_keys()>[4]> mod;

  Queue queue;
  Pipeline<1> held_pipeline;
  Pipeline<kConfig.scored_stages> scored_pipeline;
  Pipeline<kConfig.added_stages> added_pipelines[kAdders];
  Pipeline<kHandovers> factor_pipeline;
  Pipeline<kStatisticsStages> statistics_pipeline;

  FULMEN_DEVICE void init_barriers(int cluster) {
    // The scorer and each adder have a loading thread.
    queue.pipeline.init(1, (arrivals_of(4) + 1) * (1 + kAdders));
    held_pipeline.init(1, arrivals_of(4));
    scored_pipeline.init(1, 4 * cluster);
#pragma unroll
    for (int adder = 0; adder < kAdders; ++adder) added_pipelines[adder].init(1, 4 * cluster);
    factor_pipeline.init(arrivals_of(4), arrivals_of(4 * kAdders));
    statistics_pipeline.init(1, arrivals_of(4));
  }
};

}  // namespace fulmen::kernels::sm90::d512
