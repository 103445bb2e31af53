// The candidates of the mma.sync kernel, and their costs.
#include <cstdint>

#include "kernels/cuda/device/sm80/limits.h"
#include "kernels/cuda/gemm/sm80/config.h"
#include "ops/gemm/plan.h"

namespace fulmen::ops {
namespace {

using namespace kernels;        // NOLINT(google-build-using-namespace)
using namespace kernels::sm80;  // NOLINT(google-build-using-namespace)

constexpr int kMostSplits = 16;
constexpr int kLeastSplitKTiles = 4;
constexpr int kMostStages = 8;

class Planner {
 public:
  Planner(const GemmParams& params, const GemmDevice& device)
      : params_(params),
        device_(device),
        k_tiles_(params.is_packed() ? ceil_div(params.k, kFourBitK) : cuda::k_tile_count(params)) {}

  /// Memory sets the pace, and wants a few blocks on every multiprocessor.
  [[nodiscard]] GemmPlan for_small_m() const {
    const int tiles = tile_count(kSmallMTile);
    const int splits = tiles >= device_.multiprocessors ? 1 : 2 * device_.multiprocessors / tiles;
    return plan_of(kSmallMTile, min(splits, most_splits()));
  }

  [[nodiscard]] GemmCandidates for_large_m() const {
    GemmCandidates candidates;
    for (int tile = 0; tile < kSmallMTile; ++tile) {
      if (!has_room_for(tile)) continue;
      // The parts of the last wave's tiles may take up to three short waves. Blocks that share
      // multiprocessors don't end in waves, so there only a first wave is split.
      const int leftover = tile_count(tile) % device_.multiprocessors;
      const bool splits_k = leftover > 0 && (neighbours(tile) == 1 || leftover == tile_count(tile));
      const int room = splits_k ? 3 * device_.multiprocessors / leftover : 1;
      for (int splits = 1; splits <= min(room, most_splits()); ++splits) {
        const GemmPlan plan = plan_of(tile, splits);
        candidates.push_back({plan, cycles_of(tile, plan)});
      }
    }
    return candidates;
  }

 private:
  [[nodiscard]] int tile_count(int tile) const {
    const GemmTile& shape = kGemmTiles[tile];
    return params_.is_grouped() ? cuda::most_group_tiles(params_, shape.tokens, shape.weights)
                                : cuda::tile_count(params_, shape.tokens, shape.weights);
  }

  [[nodiscard]] int most_splits() const {
    if (params_.batch_invariant || params_.is_grouped() || params_.is_k_grouped()) return 1;
    return clamped(k_tiles_ / kLeastSplitKTiles, 1, kMostSplits);
  }

  /// Without cp.async a K tile waits in registers, and more than two stages would gain nothing.
  [[nodiscard]] int usual_stages() const { return device_.architecture >= 80 ? kUsualStages : 2; }

  [[nodiscard]] int usual_bytes(int tile) const {
    if (params_.is_packed()) return kFourBitBytes;
    return kGemmTiles[tile].shared_bytes(token_panels(params_), usual_stages());
  }

  [[nodiscard]] bool has_room_for(int tile) const {
    if (params_.is_packed()) return tile == kFourBitTile;
    if (tile >= kFirstFlexibleTile) return true;
    const bool is_direct = params_.a.dtype == params_.b.dtype &&
                           params_.a.dtype != DType::kFloat8E4M3 && !params_.has_k_scales();
    return (tile != kLargestTile || is_direct) && usual_bytes(tile) <= device_.shared_bytes;
  }

  [[nodiscard]] int neighbours(int tile) const {
    return clamped((device_.shared_bytes + kReservedBytes) / (usual_bytes(tile) + kReservedBytes),
                   1, kGemmTiles[tile].neighbours);
  }

  [[nodiscard]] GemmPlan plan_of(int tile, int splits) const {
    const GemmTile& shape = kGemmTiles[tile];
    const int tiles = tile_count(tile);
    const int split_tiles = splits == 1 ? 0 : tiles % device_.multiprocessors;
    const int blocks = tiles + split_tiles * (splits - 1);
    // The ring is as deep as the blocks that share a multiprocessor allow.
    const int together = min(ceil_div(blocks, device_.multiprocessors), neighbours(tile));
    const int room = (device_.shared_bytes + kReservedBytes) / together - kReservedBytes;
    const bool flexible = tile >= kFirstFlexibleTile && device_.architecture >= 80;
    return {.kernel = GemmKernel::kSm80,
            .tile_m = shape.tokens,
            .tile_n = shape.weights,
            .tiles = tiles,
            .k_tiles = k_tiles_,
            .blocks = blocks,
            .whole_tiles = tiles - split_tiles,
            .splits = splits,
            .stages = min(room / shape.stage_bytes(token_panels(params_)),
                          flexible ? kMostStages : usual_stages()),
            .workspace_bytes = sizeof(float) * split_tiles * splits * shape.sum_count()};
  }

  [[nodiscard]] float cycles_of(int tile, const GemmPlan& plan) const {
    constexpr int kEpilogueKTiles = 3;
    constexpr int kLaunchCycles = 4000;
    constexpr int kSplitBytesInACycle = 1000;
    const GemmTile& shape = kGemmTiles[tile];
    const int whole_tiles = params_.is_grouped()
                                ? cuda::likely_group_tiles(params_, shape.tokens, shape.weights)
                                : plan.whole_tiles;
    const std::int64_t waves = ceil_div(whole_tiles, device_.multiprocessors);
    const std::int64_t short_waves =
        ceil_div(plan.split_tiles() * plan.splits, device_.multiprocessors);
    const std::int64_t mainloop =
        shape.cycles * (waves * (k_tiles_ + kEpilogueKTiles) +
                        short_waves * (ceil_div(k_tiles_, plan.splits) + kEpilogueKTiles));
    // Four warps alone on a multiprocessor can't hide their own waits.
    const bool lonely = shape.neighbours > 1 && (waves + short_waves == 1 || neighbours(tile) == 1);
    const auto moved = static_cast<std::int64_t>(plan.workspace_bytes);
    return static_cast<float>((lonely ? mainloop * 5 / 4 : mainloop) +
                              (plan.splits > 1 ? kLaunchCycles + moved / kSplitBytesInACycle : 0));
  }

  const GemmParams& params_;
  const GemmDevice& device_;
  int k_tiles_;
};

}  // namespace

GemmCandidates sm80_candidates(const GemmParams& params, const GemmDevice& device) {
  const Planner planner(params, device);
  const bool small_m = params.m <= kGemmTiles[kSmallMTile].tokens && !params.is_packed() &&
                       !params.is_grouped() &&
                       cuda::layout_of(params, params.a, params.m) == cuda::OperandLayout::kPlain;
  return small_m ? GemmCandidates{{planner.for_small_m()}} : planner.for_large_m();
}

}  // namespace fulmen::ops
