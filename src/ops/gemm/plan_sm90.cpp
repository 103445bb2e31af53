// The candidates of Hopper's small-, medium- and large-M kernels. cost_sm90.h estimates their
// times.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <utility>

#include "kernels/cuda/gemm/sm90/large_m/split_k.h"
#include "ops/gemm/cost_sm90.h"
#include "ops/gemm/plan.h"

namespace fulmen::ops {
namespace {

using namespace kernels;        // NOLINT(google-build-using-namespace)
using namespace kernels::sm90;  // NOLINT(google-build-using-namespace)

constexpr int kLeastSplitKTiles = 2;
constexpr int kMostLargeMSplits = 16;

struct Pairing {
  int m = 1;
  int n = 1;
};
constexpr Pairing kPairings[] = {{1, 1}, {2, 1}, {1, 2}};

class Planner {
 public:
  Planner(const GemmParams& params, const GemmDevice& device)
      : params_(params),
        multiprocessors_(device.multiprocessors),
        k_tiles_(cuda::k_tile_count(params)),

        cost_(params, device.multiprocessors) {}

  GemmCandidates run() {
    if (params_.is_packed() && !params_.is_grouped() && !params_.batch_invariant) {
      add_small_m();
      return std::move(candidates_);
    }
    if (params_.a.dtype != params_.b.dtype) return {{dequantizing_plan()}};
    if (params_.is_grouped()) return {{grouped_plan()}};
    const bool scaled_integers = params_.a.dtype == DType::kInt8 && params_.has_k_scales();
    // Swapped, a thread reads a scale along K for each of its columns, which only few rows can
    // afford.
    const bool too_many_scales = params_.has_k_scales() && params_.m > kScaledCapacity;
    const bool may_swap =
        !scaled_integers && !too_many_scales &&
        cuda::layout_of(params_, params_.a, params_.m) == cuda::OperandLayout::kPlain;
    if (may_swap) add_small_m();
    // Its tiles would be mostly empty, and planning takes the host's time.
    if (may_swap && params_.m <= kPanelRows / 2) return std::move(candidates_);

    if (suits_medium_m()) add_medium_m();
    const int serial_splits = params_.batch_invariant ? invariant_splits() : 1;
    const auto tiles = scaled_integers || serial_splits > 1
                           ? std::span(&kGemmTiles[kPromotingTile], 1)
                           : std::span<const GemmTile>(kGemmTiles);
    for (const GemmTile& tile : tiles) {
      if (params_.is_gated() && tile.columns % (2 * kPanelRows) != 0) continue;
      for (const Pairing pair : kPairings) {
        if (can_pair(pair, tile.rows(), tile.columns)) add_large_m(tile, pair, serial_splits);
      }
    }
    return std::move(candidates_);
  }

 private:
  void add(const GemmPlan& plan) { candidates_.push_back({plan, cost_.cycles_of(plan)}); }

  [[nodiscard]] bool can_pair(Pairing pair, int rows, int columns) const {
    if (params_.is_packed()) return pair.m * pair.n == 1;
    return (pair.m == 1 || params_.m > rows) && (pair.n == 1 || column_tiles(params_, columns) > 1);
  }

  /// As many as make up to so many blocks.
  [[nodiscard]] int splits_to_fill(int tiles, int blocks) const {
    return clamped(min(blocks / tiles, k_tiles_ / kLeastSplitKTiles), 1, kLargestCluster);
  }

  /// About as many multiprocessors as clusters of any size can fill.
  [[nodiscard]] int clustered_blocks() const { return multiprocessors_ * 7 / 8; }

  /// With `batch_invariant`, a 16-bit K is always split as suits a single row, and no other is
  /// split. The cost model has no say here, so that a new fit doesn't change those bits.
  [[nodiscard]] int invariant_splits() const {
    if (size_of(params_.b.dtype) != 2) return 1;
    return splits_to_fill(column_tiles(params_, kSmallMWeights), clustered_blocks());
  }

  [[nodiscard]] GemmPlan small_m_plan(int tokens, int splits, Pairing pair = {}) const {
    const int tiles = params_.is_grouped()
                          ? cuda::most_group_tiles(params_, tokens, kSmallMWeights)
                          : cuda::tile_count(params_, tokens * pair.m, kSmallMWeights * pair.n);
    const int blocks = tiles * splits;
    const int length = k_tiles_ / splits;
    const bool only_streams = params_.m <= tokens && tokens <= 64;
    // Blocks that share a multiprocessor end far apart, and the last few can't keep memory busy. So
    // long blocks take turns, if the second turn has enough. And the blocks of a cluster are put
    // side by side if they fit, which leaves other multiprocessors with none.
    const bool crowded =
        params_.is_packed() ? splits > 2 && blocks <= cost_.room_for(splits)
        : splits > 1
            ? tokens == 16 && length >= 16 && blocks <= cost_.room_for(splits)
            : length >= 32 && 2 * blocks > 3 * multiprocessors_ && blocks <= 2 * multiprocessors_;
    // A block's first load queues behind its prefetches, and 4 bits are too slow to catch up.
    const int early_k_tiles = params_.is_packed()                          ? (tokens == 16 ? 2 : 1)
                              : only_streams && splits > 1 && length >= 32 ? 12
                                                                           : 6;
    return {.kernel = GemmKernel::kSmallM,
            .tile_m = tokens,
            .tile_n = kSmallMWeights,
            .pair_m = pair.m,
            .pair_n = pair.n,
            .tiles = tiles,
            .k_tiles = k_tiles_,
            .blocks = blocks,
            .whole_tiles = splits == 1 ? tiles : 0,
            .splits = splits,
            .early_k_tiles = early_k_tiles,
            .exclusive = only_streams && crowded && pair.n == 1 &&
                         (params_.a.dtype == params_.b.dtype || params_.is_packed())};
  }

  /// Each height of a tile is the least that covers M in some number of them.
  void add_small_m() {
    const bool any_height = size_of(params_.a.dtype) == 2 ||
                            (params_.a.dtype == DType::kFloat8E4M3 && !params_.has_k_scales());
    const std::int64_t across = std::int64_t{params_.batch} * column_tiles(params_, kSmallMWeights);
    const int most_blocks = 4 * multiprocessors_;
    const int fewest = ceil_div(params_.m, small_m_limit(params_.a.dtype));
    // 4 bits have no other kernel.
    for (int down = fewest;
         down == (params_.is_packed() ? fewest : 1) || down * across <= most_blocks;) {
      const int rows = ceil_div(params_.m, down);
      const int tokens = any_height ? round_up(rows, 16) : small_m_capacity(rows);
      const int least = params_.batch_invariant ? invariant_splits() : 1;
      const int most =
          params_.batch_invariant
              ? least
              : splits_to_fill(cuda::tile_count(params_, tokens, kSmallMWeights), most_blocks);
      for (const Pairing pair : kPairings) {
        if (!can_pair(pair, tokens, kSmallMWeights) || (pair.n > 1 && tokens < 64)) continue;
        for (int splits = least; splits <= min(most, kLargestCluster / (pair.m * pair.n));
             ++splits) {
          add(small_m_plan(tokens, splits, pair));
        }
      }
      if (tokens == 16) break;
      down = ceil_div(params_.m, max(tokens - (any_height ? 16 : 64), 16));
    }
  }

  [[nodiscard]] bool is_transposed(const Matrix& operand, int rows) const {
    return cuda::layout_of(params_, operand, rows) == cuda::OperandLayout::kTransposed;
  }

  [[nodiscard]] bool suits_medium_m() const {
    return has_plain_result(params_) && !params_.batch_invariant && !params_.is_k_grouped() &&
           !params_.has_k_scales() && params_.a_scale.row_stride == 0 &&
           (!is_transposed(params_.a, params_.m) || is_transposed(params_.b, params_.n));
  }

  void add_medium_m() {
    const bool transposed = is_transposed(params_.a, params_.m);
    const int step = transposed ? 32 : 16;
    for (int tokens = kLeastMediumM; tokens <= kLargestCapacity; tokens += step) {
      const int down = ceil_div(params_.m, tokens);
      if (tokens > kLeastMediumM && down * (tokens - step) >= params_.m) continue;
      for (const int weights : {kPanelRows, 2 * kPanelRows}) {
        // Small tiles only pay in filling few waves, and planning takes the host's time.
        const int waves = ceil_div(cuda::tile_count(params_, tokens, weights), multiprocessors_);
        if (weights == kPanelRows ? waves > 1 : tokens < 128 && down > 1 && waves > 3) continue;
        for (const Pairing pair : kPairings) {
          if (!can_pair(pair, tokens, weights)) continue;
          GemmPlan plan = persistent_plan(
              tokens, weights, cuda::tile_count(params_, tokens * pair.m, weights * pair.n), pair);
          plan.kernel = GemmKernel::kMediumM;
          plan.stages = min(kMediumMRingBytes / medium_m_stage_bytes(tokens, weights, transposed),
                            kMediumMStages);
          add(plan);
        }
      }
    }
  }

  /// For groups, 8 bits and `batch_invariant`, which the cost model doesn't know.
  [[nodiscard]] GemmPlan dequantizing_plan() const {
    // Groups are uneven, so they get room for half as many rows again as their mean.
    const int m = params_.m;
    const int rows = params_.groups > 1 ? min(m, ceil_div(m, params_.groups) / 2 * 3) : m;
    // The smallest tile sums 4-bit weights in an order of its own.
    const int least = params_.is_packed() && params_.batch_invariant ? 64 : 16;
    const int most = params_.is_packed() ? kLargestCapacity : kScaledCapacity;
    const int tokens = small_m_capacity(clamped(rows, least, most));
    if (params_.is_grouped() || params_.batch_invariant) return small_m_plan(tokens, 1);
    // It takes more warps than memory does, so the smallest blocks run two to a multiprocessor.
    const int neighbours = tokens == 16 ? 2 : 1;
    return small_m_plan(tokens, splits_to_fill(cuda::tile_count(params_, tokens, kSmallMWeights),
                                               neighbours * clustered_blocks()));
  }

  [[nodiscard]] GemmPlan persistent_plan(int rows, int columns, int tiles, Pairing pair) const {
    const int wave = multiprocessors_ / (pair.m * pair.n);
    return {
        .kernel = GemmKernel::kLargeM,
        .tile_m = rows,
        .tile_n = columns,
        .pair_m = pair.m,
        .pair_n = pair.n,
        .tiles = tiles,
        .k_tiles = k_tiles_,
        // Blocks that would only wait in the last wave still draw power, and with it clock speed.
        .blocks = ceil_div(tiles, ceil_div(tiles, wave)),
        .whole_tiles = tiles,
        .early_k_tiles = params_.is_k_grouped() ? 0 : 4};
  }

  [[nodiscard]] GemmPlan large_m_plan(const GemmTile& tile, int tiles, Pairing pair = {}) const {
    GemmPlan plan = persistent_plan(tile.rows(), tile.columns, tiles, pair);
    plan.stages = tile.stages;
    return plan;
  }

  void add_large_m(const GemmTile& tile, Pairing pair, int serial_splits) {
    GemmPlan plan = large_m_plan(
        tile, cuda::tile_count(params_, tile.rows() * pair.m, tile.columns * pair.n), pair);
    plan.serial_splits = serial_splits;
    add(plan);

    const int wave = multiprocessors_ / (pair.m * pair.n);
    const int leftover = plan.tiles % wave;
    if (leftover == 0 || params_.batch_invariant || params_.is_k_grouped()) return;
    plan.whole_tiles = plan.tiles - leftover;
    // A helper takes as long to write its partial sums as to multiply so many K tiles.
    constexpr double kHandover = 3.4;
    int shortest = k_tiles_;
    for (int parts = 1; parts < kMostLargeMSplits && leftover * parts <= 2 * wave; ++parts) {
      const int turns = ceil_div(leftover * parts, wave - leftover);
      const auto length =
          static_cast<int>(std::lround((k_tiles_ - turns * kHandover) / (parts + turns)));
      const int owned = k_tiles_ - parts * length;
      if (length < kLeastSplitKTiles || owned < kLeastSplitKTiles || owned >= shortest) continue;
      shortest = owned;
      plan.splits = parts + 1;
      plan.helper_k_tiles = length;
      plan.blocks = plan.whole_tiles > 0 ? wave : leftover + ceil_div(leftover * parts, turns);
      plan.workspace_bytes = SplitKSchedule::workspace_bytes(plan);
      add(plan);
    }
  }

  [[nodiscard]] GemmPlan grouped_plan() const {
    const auto cycles = [&](const GemmTile& tile) {
      return cost_.cycles_of(
          large_m_plan(tile, cuda::likely_group_tiles(params_, tile.rows(), tile.columns)));
    };
    const GemmTile tile = std::ranges::min(std::span(kGemmTiles, kGroupedTiles), {}, cycles);
    GemmPlan plan = large_m_plan(tile, cuda::most_group_tiles(params_, tile.rows(), tile.columns));
    plan.blocks = min(plan.tiles, multiprocessors_);
    plan.workspace_bytes = sizeof(int);
    return plan;
  }

  const GemmParams& params_;
  int multiprocessors_;
  int k_tiles_;

  Sm90Cost cost_;
  GemmCandidates candidates_;
};

}  // namespace

GemmCandidates sm90_candidates(const GemmParams& params, const GemmDevice& device) {
  return Planner(params, device).run();
}

}  // namespace fulmen::ops
