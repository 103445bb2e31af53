// A block's K tile takes as long as the slowest of the tensor cores, L2, the multiprocessor's
// intake and the latency of its loads. Waves of those overlap the bytes from memory; the launch,
// the last epilogue and the sums of split-K come on top.
//
// The constants were fitted on an H100, to choose well among the measured plans of about 700 random
// shapes. So they rank plans better than they predict a time, and are not the hardware's rates.
#include "ops/gemm/cost_sm90.h"

#include <cmath>

#include "kernels/cuda/gemm/sm90/config.h"

namespace fulmen::ops {
namespace {

using kernels::ceil_div;
using kernels::GemmParams;
using kernels::max;
using kernels::min;

// One K tile. An area counts the results of a tile.
constexpr float kMmaPerArea = 0.0187F;
constexpr float kPromotionPerArea = 0.00171F;
constexpr float kLonePromotionPerArea = 0.00457F;  // With no second warpgroup to fill the gaps.
constexpr float kLoneWarpgroup = 9.11F;
constexpr float kSlowerWhenAllRun = 0.64F;  // Power holds the clock down.
constexpr float kL2PerRequest = 0.0201F;    // For each block that runs.
constexpr float kIntakePerRequest = 0.921F;
constexpr float kStraddling = 0.625F;  // A row that doesn't start on a line of L2 has two.
constexpr float kOverhang = 250;       // When the last tile loads a whole panel past the end of a.
constexpr float kLoadLatency = 1400;

// Memory.
constexpr float kBytesPerCycle = 2550;
constexpr float kWrittenShare = 0.323F;  // L2 holds back the rest of the result.
constexpr float kRereading = 0.288F;     // When blocks apart from each other read the same b.

struct KernelCost {
  float launch;
  float k_tile, paired_k_tile;  ///< The second comes on top.
  float epilogue_per_area;      ///< If it is plain.
  float reading;                ///< Memory is slower if b stays in L2, and is not evicted first.
};

constexpr KernelCost cost_of(GemmKernel kernel) {
  if (kernel == GemmKernel::kSmallM) return {3220, 113, 3.77F, 0.0446F, 0};
  if (kernel == GemmKernel::kMediumM) return {2570, 34, 59.1F, 0.0912F, 0.368F};
  return {2430, 10.8F, 59.1F, 0.0926F, 0.368F};
}

/// Limits never overlap perfectly, so where they are near each other this is above the largest.
float slowest_of(float x, float y, float z = 0, float w = 0) {
  const auto fourth = [](double value) { return value * value * value * value; };
  return static_cast<float>(std::sqrt(std::sqrt(fourth(x) + fourth(y) + fourth(z) + fourth(w))));
}

bool straddles(const kernels::Matrix& operand) {
  const std::int64_t stride = max(operand.row_stride, operand.column_stride);
  return stride * size_of(operand.dtype) % kernels::cuda::kKTileBytes != 0;
}

float real(int count) { return static_cast<float>(count); }

}  // namespace

Sm90Cost::Sm90Cost(const GemmParams& params, int multiprocessors)
    : m_(params.m),
      multiprocessors_(multiprocessors),
      is_8_bit_(size_of(params.a.dtype) == 1),
      is_4_bit_(params.is_packed()),
      has_full_epilogue_(params.activation != kernels::Activation::kNone ||
                         params.c.data != nullptr || size_of(params.out.dtype) != 2),
      is_a_transposed_(kernels::cuda::layout_of(params, params.a, params.m) ==
                       kernels::cuda::OperandLayout::kTransposed),
      a_straddles_(straddles(params.a)),
      b_straddles_(straddles(params.b)) {
  const float read =
      real(params.m) * real(params.k) * real(size_of(params.a.dtype)) +
      real(params.n) * real(params.k / params.format.packing) * real(size_of(params.b.dtype));
  const float written =
      real(params.batch) * real(params.m) * real(params.n) * real(size_of(params.out.dtype));
  memory_cycles_ =
      (read * real(params.is_k_grouped() ? 1 : params.batch) + kWrittenShare * written) /
      kBytesPerCycle;
}

int Sm90Cost::room_for(int cluster) const {
  // A cluster lies within a GPC, and those have about 16 multiprocessors. In 132nds.
  constexpr int kShares[] = {132, 132, 117, 120, 110, 102, 105, 120};
  return max(multiprocessors_ * kShares[cluster - 1] / 132, cluster);
}

int Sm90Cost::rows_of(const GemmPlan& plan) const { return min(plan.tile_m, m_); }

/// With so many blocks `running`, and so many `sharing` each one's tensor cores.
float Sm90Cost::k_tile_cycles(const GemmPlan& plan, int stages, int running, float sharing) const {
  if (is_4_bit_) {
    // Dequantising hardly overlaps the tensor cores' work, and one block can't hide its own waits.
    return slowest_of(sharing * (762 + 13.6F * real(plan.tile_m)), plan.tile_m == 16 ? 876 : 1400);
  }
  using kernels::sm90::kPanelRows;
  const KernelCost own = cost_of(plan.kernel);
  const bool is_lone =
      (plan.kernel == GemmKernel::kLargeM ? plan.tile_m : plan.tile_n) == kPanelRows;
  const float promotion = is_8_bit_ ? kPromotionPerArea + (is_lone ? kLonePromotionPerArea : 0) : 0;
  const float mma = (kMmaPerArea + promotion) * real(plan.tile_m * plan.tile_n) + own.k_tile +
                    own.paired_k_tile * real(plan.paired()) + (is_lone ? kLoneWarpgroup : 0);
  const float busy = min(real(running) / real(multiprocessors_), 1.0F);
  const int rows = is_a_transposed_ ? kernels::round_up(plan.tile_m, kPanelRows) : plan.tile_m;
  const float a = real(min(rows, m_)) * (a_straddles_ || rows != plan.tile_m ? 1 + kStraddling : 1);
  const float b = real(plan.tile_n) * (b_straddles_ ? 1 + kStraddling : 1);
  const bool overhangs =
      m_ > kPanelRows && kernels::round_up(m_, plan.tile_m * plan.pair_m) - m_ >= kPanelRows;
  return slowest_of(mma * sharing * (1 + kSlowerWhenAllRun * busy),
                    kL2PerRequest * (a / real(plan.pair_n) + b / real(plan.pair_m)) * real(running),
                    kIntakePerRequest * (a + b) * sharing + (overhangs ? kOverhang : 0),
                    kLoadLatency / real(stages));
}

Sm90Cost::Time Sm90Cost::small_m(const GemmPlan& plan) const {
  constexpr float kLaunchWithoutOverlap = 2590;  // No room beside the kernel before.
  constexpr float kCrowding = 3240;              // Nor is there when blocks share multiprocessors.
  constexpr float kNewWave = 5290;
  constexpr float kFullEpiloguePerArea = 0.299F;
  constexpr float kReducePerArea = 0.178F;
  constexpr float kReducePerSplit = 31.3F;
  // A cluster's blocks may share a multiprocessor while others idle.
  constexpr float kSideBySide = 0.342F;

  const int capacity = kernels::sm90::small_m_capacity(plan.tile_m);
  const int stage_bytes = (is_4_bit_ ? 2 * capacity + plan.tile_n / 2 : capacity + plan.tile_n) *
                          kernels::cuda::kKTileBytes;
  const int neighbours = kernels::sm90::small_m_neighbours(stage_bytes);
  const int stages = kernels::sm90::small_m_stages(stage_bytes);
  const int cluster = plan.splits << plan.paired();
  const int blocks = plan.blocks << plan.paired();
  const int room = room_for(cluster);
  const int full_waves = (blocks - 1) / (room * neighbours);
  const int last = blocks - full_waves * room * neighbours;

  const float area = real(rows_of(plan) * plan.tile_n);
  float epilogue =
      area * (has_full_epilogue_ ? kFullEpiloguePerArea : cost_of(plan.kernel).epilogue_per_area) /
      real(plan.splits);
  if (plan.splits > 1) epilogue += kReducePerArea * area + kReducePerSplit * real(plan.splits);
  float sharing = last > room ? 2 : 1;
  if (last <= room && neighbours > 1 && cluster > 1 && !(is_4_bit_ && plan.exclusive))
    sharing += kSideBySide * real(last) / real(room);

  const float k_tiles = real(ceil_div(plan.k_tiles, plan.splits));
  float mainloop = k_tiles * k_tile_cycles(plan, stages, last, sharing);
  if (full_waves > 0) {
    mainloop += real(full_waves) *
                (k_tiles * k_tile_cycles(plan, stages, room * neighbours, real(neighbours)) +
                 epilogue + kNewWave);
  }
  const float late = neighbours == 1 ? kLaunchWithoutOverlap : blocks > room ? kCrowding : 0;
  return {mainloop, late + epilogue};
}

Sm90Cost::Time Sm90Cost::persistent(const GemmPlan& plan) const {
  constexpr float kEpilogue = 94;
  constexpr float kFullEpiloguePerArea = 0.272F;
  constexpr float kIdleShare = 0.122F;  // A wave that is part empty runs faster.
  constexpr float kPublishPerArea = 0.246F;
  constexpr float kAddPart = 334;
  constexpr float kAddPartPerArea = 0.0317F;

  const float each = k_tile_cycles(plan, plan.stages, plan.blocks << plan.paired(), 1);
  const float epilogue =
      kEpilogue +
      real(plan.tile_m * plan.tile_n) *
          (has_full_epilogue_ ? kFullEpiloguePerArea : cost_of(plan.kernel).epilogue_per_area);
  const float waves = std::lerp(real(ceil_div(plan.whole_tiles, plan.blocks)),
                                real(plan.whole_tiles) / real(plan.blocks), kIdleShare);
  const float whole = waves * (real(plan.k_tiles) * each + epilogue);
  if (plan.splits == 1) return {whole - epilogue, epilogue};

  const int parts = plan.splits - 1;
  const int turns = ceil_div(plan.split_tiles() * parts, plan.blocks - plan.split_tiles());
  const float area = real(rows_of(plan) * plan.tile_n);
  const float owner = real(plan.k_tiles - parts * plan.helper_k_tiles) * each;
  const float helper = real(turns) * (real(plan.helper_k_tiles) * each + kPublishPerArea * area);
  return {whole + max(owner, helper), epilogue + real(parts) * (kAddPart + kAddPartPerArea * area)};
}

float Sm90Cost::cycles_of(const GemmPlan& plan) const {
  constexpr float kClusterLaunch = 456;
  const KernelCost own = cost_of(plan.kernel);
  const Time time = plan.kernel == GemmKernel::kSmallM ? small_m(plan) : persistent(plan);
  const float memory =
      memory_cycles_ * (1 + (m_ > plan.tile_m * plan.pair_m ? kRereading : 0) + own.reading);
  return own.launch + time.ends + kClusterLaunch * real(plan.paired()) +
         slowest_of(time.mainloop, memory);
}

}  // namespace fulmen::ops
