#include "kernels/cuda/gemm/sm80/plan.h"

#include <limits>

#include "kernels/cuda/device/sm80/limits.h"

namespace fulmen::kernels::sm80 {
namespace {

constexpr int kMostSplits = 16;
constexpr int kLeastSplitKTiles = 4;
constexpr int kMostStages = 8;

class Planner {
 public:
  Planner(const GemmParams& params, const cuda::Launch& launch)
      : params_(params),
        launch_(launch),
        k_tiles_(ceil_div(params.k, kKTileBytes / size_of(params.b.dtype))),
        token_panels_(size_of(params.a.dtype) / size_of(params.b.dtype)) {}

  /// Memory sets the pace, and wants a few blocks on every multiprocessor.
  [[nodiscard]] GemmPlan for_few_rows() const {
    const int tiles = tile_count(kSmallMTile);
    const int splits = tiles >= launch_.multiprocessors ? 1 : 2 * launch_.multiprocessors / tiles;
    return plan_of(kSmallMTile, min(splits, most_splits()));
  }

  [[nodiscard]] GemmPlan for_many_rows() const {
    GemmPlan best;
    std::int64_t least = std::numeric_limits<std::int64_t>::max();
    for (int tile = 0; tile < kSmallMTile; ++tile) {
      if (!has_room_for(tile)) continue;
      const int room = launch_.multiprocessors * neighbours(tile) / tile_count(tile);
      for (int splits = 1; splits <= clamped(room, 1, most_splits()); ++splits) {
        const GemmPlan plan = plan_of(tile, splits);
        if (cycles_of(plan) >= least) continue;
        least = cycles_of(plan);
        best = plan;
      }
    }
    return best;
  }

 private:
  [[nodiscard]] int tile_count(int tile) const {
    return cuda::TileOrder(params_, kGemmTiles[tile].tokens, kGemmTiles[tile].weights).count();
  }

  [[nodiscard]] int most_splits() const {
    return params_.batch_invariant ? 1 : clamped(k_tiles_ / kLeastSplitKTiles, 1, kMostSplits);
  }

  /// The ring ends up holding the sums.
  [[nodiscard]] int bytes_of(int tile, int stages) const {
    const GemmTile& shape = kGemmTiles[tile];
    return max(stages * shape.stage_bytes(token_panels_), 4 * shape.tokens * shape.sum_pitch());
  }

  /// Without cp.async a K tile waits in registers, and more than two stages would gain nothing.
  [[nodiscard]] int usual_stages() const { return launch_.architecture >= 80 ? kUsualStages : 2; }

  [[nodiscard]] bool has_room_for(int tile) const {
    if (tile >= kFirstFlexibleTile) return true;
    const bool is_direct = params_.a.dtype == params_.b.dtype &&
                           params_.a.dtype != DType::kFloat8E4M3 &&
                           !params_.a_scale.varies_along_k() && !params_.b_scale.varies_along_k();
    return (tile != kLargestTile || is_direct) &&
           bytes_of(tile, usual_stages()) <= launch_.shared_bytes;
  }

  [[nodiscard]] int neighbours(int tile) const {
    const int bytes = bytes_of(tile, usual_stages()) + kReservedBytes;
    return clamped((launch_.shared_bytes + kReservedBytes) / bytes, 1, kGemmTiles[tile].neighbours);
  }

  /// The ring is as deep as the blocks that share a multiprocessor allow.
  [[nodiscard]] GemmPlan plan_of(int tile, int splits) const {
    const int tiles = tile_count(tile);
    const int together = min(ceil_div(tiles * splits, launch_.multiprocessors), neighbours(tile));
    const int room = (launch_.shared_bytes + kReservedBytes) / together - kReservedBytes;
    const bool flexible = tile >= kFirstFlexibleTile && launch_.architecture >= 80;
    const int stages = min(room / kGemmTiles[tile].stage_bytes(token_panels_),
                           flexible ? kMostStages : usual_stages());
    return {tile, tiles, k_tiles_, splits, stages, bytes_of(tile, stages)};
  }

  [[nodiscard]] std::int64_t cycles_of(const GemmPlan& plan) const {
    constexpr int kEpilogueKTiles = 3;
    constexpr int kLaunchCycles = 4000;
    constexpr int kSplitBytesInACycle = 1000;
    const GemmTile& tile = kGemmTiles[plan.tile];
    const std::int64_t rounds = ceil_div(plan.tiles * plan.splits, launch_.multiprocessors);
    const std::int64_t products =
        rounds * (ceil_div(k_tiles_, plan.splits) + kEpilogueKTiles) * tile.cycles;
    // Four warps alone on a multiprocessor can't hide their own waits.
    const bool lonely = tile.neighbours > 1 && (rounds == 1 || neighbours(plan.tile) == 1);
    const auto moved = static_cast<std::int64_t>(plan.workspace_bytes());
    return (lonely ? products * 5 / 4 : products) +
           (plan.splits > 1 ? kLaunchCycles + moved / kSplitBytesInACycle : 0);
  }

  const GemmParams& params_;
  const cuda::Launch& launch_;
  int k_tiles_;
  int token_panels_;
};

}  // namespace

GemmPlan plan_gemm(const GemmParams& params, const cuda::Launch& launch) {
  const bool few_rows = params.m <= kGemmTiles[kSmallMTile].tokens &&
                        cuda::layout_of(params, params.a, params.m) == cuda::OperandLayout::kPlain;
  const Planner planner(params, launch);
  return few_rows ? planner.for_few_rows() : planner.for_many_rows();
}

}  // namespace fulmen::kernels::sm80
