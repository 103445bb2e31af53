// A block's K tile takes as long as the slowest of the tensor cores, L2 and the latency of its
// loads. Waves of those overlap the bytes from memory; the launch, the last epilogue and the sums
// of split-K come on top.
//
// The constants were fitted on an H100, to choose well among the measured plans of 1,200 random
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
constexpr float kMmaPerArea = 0.0193F;
constexpr float kMmaIssue = 121;
constexpr float kPairing = 66;
constexpr float kSlowerWhenAllRun = 0.2F;  // Power holds the clock down.
constexpr float kL2PerRequest = 0.0186F;   // For each block that runs.
constexpr float kLoadLatency = 1640;

// Memory.
constexpr float kBytesPerCycle = 2190;
constexpr float kWrittenShare = 0.38F;  // L2 holds back the rest of the result.
constexpr float kRereading = 0.46F;     // When blocks apart from each other read the same b.

/// Limits never overlap perfectly, so where they are near each other this is above the largest.
float slowest_of(float x, float y, float z = 0) {
  const auto fourth = [](double value) { return value * value * value * value; };
  return static_cast<float>(std::sqrt(std::sqrt(fourth(x) + fourth(y) + fourth(z))));
}

/// A row that doesn't start on a line of L2 straddles two.
float requests_for(const kernels::Matrix& operand) {
  const std::int64_t stride = max(operand.row_stride, operand.column_stride);
  return stride * size_of(operand.dtype) % kernels::cuda::kKTileBytes == 0 ? 1 : 1.87F;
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
      a_requests_(requests_for(params.a)),
      b_requests_(requests_for(params.b)) {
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
    return slowest_of(sharing * (600 + 14 * real(plan.tile_m)), plan.tile_m == 16 ? 1100 : 1650);
  }
  const float mma =
      kMmaPerArea * real(plan.tile_m * plan.tile_n) + kMmaIssue + kPairing * real(plan.paired());
  const float busy = min(real(running) / real(multiprocessors_), 1.0F);
  const float requests = a_requests_ * real(rows_of(plan)) / real(plan.pair_n) +
                         b_requests_ * real(plan.tile_n) / real(plan.pair_m);
  return slowest_of(mma * sharing * (1 + kSlowerWhenAllRun * busy),
                    kL2PerRequest * requests * real(running), kLoadLatency / real(stages));
}

Sm90Cost::Time Sm90Cost::small_m(const GemmPlan& plan) const {
  constexpr float kLaunch = 3780;
  constexpr float kLaunchWithoutOverlap = 1780;  // No room beside the kernel before.
  constexpr float kCrowding = 4480;              // Nor is there when blocks share multiprocessors.
  constexpr float kNewWave = 4510;
  constexpr float kEpiloguePerArea = 0.114F;
  constexpr float kFullEpiloguePerArea = 0.377F;
  constexpr float kReducePerArea = 0.242F;
  constexpr float kReducePerSplit = 32;
  constexpr float kSideBySide =
      0.19F;  // A cluster's blocks may share a multiprocessor while others idle.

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
      area * (has_full_epilogue_ ? kFullEpiloguePerArea : kEpiloguePerArea) / real(plan.splits);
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
  return {mainloop, kLaunch + late + epilogue};
}

Sm90Cost::Time Sm90Cost::large_m(const GemmPlan& plan) const {
  constexpr float kLaunch = 3590;
  constexpr float kEpilogue = 515;
  constexpr float kEpiloguePerArea = 0.0995F;
  constexpr float kFullEpiloguePerArea = 0.272F;
  constexpr float kScalingPerArea = 0.0575F;
  constexpr float kPublishPerArea = 0.195F;
  constexpr float kAddPart = 837;
  constexpr float kAddPartPerArea = 0.0246F;

  const float each = k_tile_cycles(plan, plan.stages, plan.blocks << plan.paired(), 1);
  const float epilogue =
      kEpilogue + real(plan.tile_m * plan.tile_n) *
                      ((has_full_epilogue_ ? kFullEpiloguePerArea : kEpiloguePerArea) +
                       (is_8_bit_ ? kScalingPerArea : 0));
  const float whole =
      real(ceil_div(plan.whole_tiles, plan.blocks)) * (real(plan.k_tiles) * each + epilogue);
  if (plan.splits == 1) return {whole - epilogue, kLaunch + epilogue};

  const int parts = plan.splits - 1;
  const int turns = ceil_div(plan.split_tiles() * parts, plan.blocks - plan.split_tiles());
  const float area = real(rows_of(plan) * plan.tile_n);
  const float owner = real(plan.k_tiles - parts * plan.helper_k_tiles) * each;
  const float helper = real(turns) * (real(plan.helper_k_tiles) * each + kPublishPerArea * area);
  return {whole + max(owner, helper),
          kLaunch + epilogue + real(parts) * (kAddPart + kAddPartPerArea * area)};
}

float Sm90Cost::cycles_of(const GemmPlan& plan) const {
  constexpr float kClusterLaunch = 547;
  constexpr float kLargeMReading =
      0.27F;  // It leaves b in L2, where the small-M kernel evicts it first.
  const bool is_small = plan.kernel == GemmKernel::kSmallM;
  const Time time = is_small ? small_m(plan) : large_m(plan);
  const float memory = memory_cycles_ * (1 + (m_ > plan.tile_m * plan.pair_m ? kRereading : 0) +
                                         (is_small ? 0 : kLargeMReading));
  if (plan.kernel == GemmKernel::kMediumM)
    return 8 * (time.ends + slowest_of(time.mainloop, memory));
  return time.ends + kClusterLaunch * real(plan.paired()) + slowest_of(time.mainloop, memory);
}

}  // namespace fulmen::ops
