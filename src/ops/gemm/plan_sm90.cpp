// The candidates of Hopper's two kernels, and their costs.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "kernels/cuda/gemm/sm90/large_m/split_k.h"
#include "ops/gemm/plan.h"

namespace fulmen::ops {
namespace {

using namespace kernels;        // NOLINT(google-build-using-namespace)
using namespace kernels::sm90;  // NOLINT(google-build-using-namespace)

constexpr int kLeastSplitKTiles = 2;
constexpr int kMostLargeMSplits = 16;

float k_tile_cycles(int rows, int columns) {
  const float mma = static_cast<float>(rows * columns) / 32;
  const float load = static_cast<float>(rows + columns) * kKTileBytes / 58;
  return max(mma, load);
}

/// Clusters can't fill every multiprocessor.
int clustered_blocks(int multiprocessors) { return multiprocessors * 7 / 8; }

class Planner {
 public:
  Planner(const GemmParams& params, const GemmDevice& device)
      : params_(params),
        sms_(device.multiprocessors),
        k_tiles_(cuda::k_tile_count(params)),
        element_bytes_(size_of(params.b.dtype)) {}

  GemmCandidates run() {
    if (params_.a.dtype != params_.b.dtype) return {{dequantizing_plan()}};
    if (params_.is_grouped()) return {{grouped_plan()}};
    const bool scaled_integers = params_.a.dtype == DType::kInt8 && params_.has_k_scales();
    const int serial_splits = params_.batch_invariant ? invariant_splits() : 1;
    if (scaled_integers || serial_splits > 1) {
      add_large_m(kGemmTiles[kPromotingTile], serial_splits);
    } else {
      for (const GemmTile& tile : kGemmTiles) {
        if (!params_.is_gated() || tile.columns % (2 * kPanelRows) == 0) add_large_m(tile, 1);
      }
    }
    if (!scaled_integers &&
        cuda::layout_of(params_, params_.a, params_.m) == cuda::OperandLayout::kPlain) {
      add_small_m();
    }
    return std::move(candidates_);
  }

 private:
  /// As many as make up to so many blocks.
  [[nodiscard]] int splits_to_fill(int tiles, int blocks) const {
    return clamped(min(blocks / tiles, k_tiles_ / kLeastSplitKTiles), 1, kLargestCluster);
  }

  /// With `batch_invariant`, a 16-bit K is always split as suits a single row, and no other is
  /// split. Results are promised to keep these bits, so no cost model has a say here.
  [[nodiscard]] int invariant_splits() const {
    if (element_bytes_ != 2) return 1;
    return splits_to_fill(column_tiles(params_, kSmallMWeights), clustered_blocks(sms_));
  }

  [[nodiscard]] GemmPlan small_m_plan(int tokens, int splits) const {
    const int tiles = params_.is_grouped() ? cuda::most_group_tiles(params_, tokens, kSmallMWeights)
                                           : cuda::tile_count(params_, tokens, kSmallMWeights);
    return {.kernel = GemmKernel::kSmallM,
            .tile_m = tokens,
            .tile_n = kSmallMWeights,
            .tiles = tiles,
            .k_tiles = k_tiles_,
            .blocks = tiles * splits,
            .whole_tiles = splits == 1 ? tiles : 0,
            .splits = splits,
            .early_k_tiles = splits > 1 && k_tiles_ / splits >= 32 ? 12 : 6};
  }

  [[nodiscard]] GemmPlan dequantizing_plan() const {
    // Groups are uneven, so they get room for half as many rows again as their mean.
    const int m = params_.m;
    const int rows = params_.groups > 1 ? min(m, ceil_div(m, params_.groups) / 2 * 3) : m;
    // The smallest tile sums 4-bit weights in an order of its own.
    const int least = params_.is_packed() && params_.batch_invariant ? 64 : 16;
    const int tokens = small_m_capacity(clamped(rows, least, small_m_limit(element_bytes_)));
    if (params_.is_grouped() || params_.batch_invariant) return small_m_plan(tokens, 1);
    // Dequantising takes more warps than memory does, so small blocks run two to a multiprocessor.
    const int neighbours = tokens == 16 ? 2 : 1;
    return small_m_plan(tokens, splits_to_fill(cuda::tile_count(params_, tokens, kSmallMWeights),
                                               neighbours * clustered_blocks(sms_)));
  }

  /// Chooses its tile as if each group ended halfway through one.
  [[nodiscard]] GemmPlan grouped_plan() const {
    const auto cost = [&](const GemmTile& tile) {
      const std::int64_t groups = min(params_.m, params_.groups);
      const std::int64_t rows = max(params_.m + groups * tile.rows() / 2, groups * tile.rows());
      const std::int64_t tiles =
          ceil_div<std::int64_t>(rows, tile.rows()) * column_tiles(params_, tile.columns);
      return static_cast<float>(ceil_div<std::int64_t>(tiles, sms_)) *
             k_tile_cycles(tile.rows(), tile.columns);
    };
    const GemmTile tile = std::ranges::min(std::span(kGemmTiles, kGroupedTiles), {}, cost);
    const int tiles = cuda::most_group_tiles(params_, tile.rows(), tile.columns);
    return {.kernel = GemmKernel::kLargeM,
            .tile_m = tile.rows(),
            .tile_n = tile.columns,
            .tiles = tiles,
            .k_tiles = k_tiles_,
            .blocks = min(tiles, sms_),
            .whole_tiles = tiles,
            .workspace_bytes = sizeof(int)};
  }

  void add_small_m() {
    const int step = small_m_step(element_bytes_);
    const auto fitted = [&](int rows) { return rows <= 16 ? 16 : round_up(rows, step); };
    const int across = params_.batch * column_tiles(params_, kSmallMWeights);
    const int fewest = ceil_div(params_.m, small_m_limit(element_bytes_));
    for (int down = fewest; down == fewest || std::int64_t{down} * across <= 4 * sms_;) {
      const int tokens = fitted(ceil_div(params_.m, down));
      if (params_.batch_invariant) {
        add(small_m_plan(tokens, invariant_splits()));
      } else {
        const int most = splits_to_fill(ceil_div(params_.m, tokens) * across, 6 * sms_);
        for (int splits = 1; splits <= most; ++splits) add(small_m_plan(tokens, splits));
      }
      if (tokens == 16) break;
      down = ceil_div(params_.m, max(tokens - step, 16));
    }
  }

  void add_large_m(const GemmTile& tile, int serial_splits) {
    const int span =
        params_.a.dtype == DType::kFloat8E4M3 && !params_.has_k_scales() ? kFp8Span : 1;
    const int tiles = cuda::tile_count(params_, tile.rows(), tile.columns);
    GemmPlan plan{
        .kernel = GemmKernel::kLargeM,
        .tile_m = tile.rows(),
        .tile_n = tile.columns,
        .tiles = tiles,
        .k_tiles = round_up(k_tiles_, span),
        // Blocks that would only wait in the last wave still draw power, and with it clock speed.
        .blocks = ceil_div(tiles, ceil_div(tiles, sms_)),
        .whole_tiles = tiles,
        .serial_splits = serial_splits,
        .early_k_tiles = params_.is_k_grouped() ? 0 : 4};
    add(plan);

    const int leftover = tiles % sms_;
    if (leftover == 0 || params_.batch_invariant || params_.is_k_grouped()) return;
    plan.whole_tiles = tiles - leftover;
    const float handover = (1000 + static_cast<float>(tile.rows() * tile.columns) * 4 / 40) /
                           k_tile_cycles(tile.rows(), tile.columns);
    int shortest = plan.k_tiles;
    for (int parts = 1; parts < kMostLargeMSplits && leftover * parts <= 2 * sms_; ++parts) {
      const int turns = ceil_div(leftover * parts, sms_ - leftover);
      const int length = static_cast<int>(std::lround((static_cast<float>(plan.k_tiles) -
                                                       static_cast<float>(turns) * handover) /
                                                      static_cast<float>((parts + turns) * span))) *
                         span;
      const int owned = plan.k_tiles - parts * length;
      if (length < kLeastSplitKTiles || owned < kLeastSplitKTiles || owned >= shortest) continue;
      shortest = owned;
      plan.splits = parts + 1;
      plan.helper_k_tiles = length;
      plan.blocks = plan.whole_tiles > 0 ? sms_ : leftover + ceil_div(leftover * parts, turns);
      plan.workspace_bytes = SplitKSchedule::workspace_bytes(plan);
      add(plan);
    }
  }

  void add(const GemmPlan& plan) { candidates_.push_back({plan, cycles_of(plan)}); }

  [[nodiscard]] float cycles_of(const GemmPlan& plan) const {
    const float each = k_tile_cycles(plan.tile_m, plan.tile_n);
    const float area = static_cast<float>(plan.tile_m * plan.tile_n);
    const float bytes = (static_cast<float>(params_.m) + params_.n) * params_.k * element_bytes_ +
                        2.0F * params_.m * params_.n;
    float work = 0;
    if (plan.kernel == GemmKernel::kSmallM) {
      const int waves = ceil_div(plan.blocks, plan.splits <= 2 ? sms_ : 126);
      work = waves * (ceil_div(plan.k_tiles, plan.splits) * each + (plan.tile_m > 64 ? 1500 : 300) +
                      area / 12 + (plan.splits > 1 ? 800 : 0));
    } else {
      work = ceil_div(plan.whole_tiles, plan.blocks) * (plan.k_tiles * each + area / 20);
      if (plan.splits > 1)
        work += (plan.k_tiles - (plan.splits - 1) * plan.helper_k_tiles) * each + area / 20 +
                (plan.splits - 1) * (600 + area / 14);
    }
    return 3000 + std::hypot(work, bytes / 1700 * 0.5F) * 0.2F + 0.8F * max(work, bytes / 1700);
  }

  const GemmParams& params_;
  int sms_;
  int k_tiles_;
  int element_bytes_;
  GemmCandidates candidates_;
};

}  // namespace

GemmCandidates sm90_candidates(const GemmParams& params, const GemmDevice& device) {
  return Planner(params, device).run();
}

}  // namespace fulmen::ops
