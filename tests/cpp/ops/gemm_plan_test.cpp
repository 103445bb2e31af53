// The GPU's plans for GEMM, which need no GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "fulmen/weight.h"
#include "kernels/cuda/gemm/sm80/config.h"
#include "kernels/cuda/gemm/sm90/large_m/split_k.h"
#include "kernels/cuda/gemm/sm90/tiny_m/layout.h"
#include "ops/gemm/plan.h"
#include "ops/gemm/plan_cache.h"

namespace fulmen::kernels::sm90 {
namespace {

using ops::GemmDevice;
using ops::GemmKernel;

constexpr int kMultiprocessors = 132;
constexpr GemmDevice kH100{true, kMultiprocessors, 90, 227 << 10};
constexpr GemmDevice kA100{false, 108, 80, 163 << 10};
constexpr GemmDevice kRtx4090{false, 128, 89, 99 << 10};
constexpr GemmDevice kT4{false, 40, 75, 64 << 10};

/// As a linear layer has it.
GemmParams product(int m, int n, int k, DType dtype = DType::kBFloat16) {
  GemmParams params;
  params.m = m;
  params.n = n;
  params.k = k;
  params.a = params.b = {.row_stride = k, .column_stride = 1, .dtype = dtype};
  params.out = {.row_stride = n, .column_stride = 1, .dtype = DType::kBFloat16};
  return params;
}

GemmParams weight_gradient(int m, int n, int k) {
  GemmParams params = product(m, n, k);
  params.a = {.row_stride = 1, .column_stride = m, .dtype = DType::kBFloat16};
  params.b = {.row_stride = 1, .column_stride = n, .dtype = DType::kBFloat16};
  return params;
}

GemmParams quantized(GemmParams params, WeightFormat format) {
  params.format = traits_of(format);
  params.b = {nullptr, 0, params.k / params.format.packing, 1, params.format.storage};
  if (params.format.group > 0) {
    params.block_scales = {nullptr, 0, params.k / params.format.group, 1, params.format.scale_type};
  }
  return params;
}

GemmParams grouped(GemmParams params, int groups, int tokens = 0) {
  static constexpr std::int32_t kUnread = 0;
  params.groups = groups;
  params.tokens = tokens;
  params.ends = {&kUnread};
  params.b.batch_stride = params.n * params.b.row_stride;
  return params;
}

GemmParams invariant(GemmParams params) {
  params.batch_invariant = true;
  return params;
}

std::vector<GemmParams> random_products() {
  std::mt19937 random(1);
  const auto draw = [&](double least, double most, int multiple) {
    const double size = least * std::pow(most / least, std::uniform_real_distribution<>()(random));
    return round_up(static_cast<int>(size), multiple);
  };
  std::vector<GemmParams> all;
  for (int i = 0; i < 120; ++i) {
    all.push_back(product(draw(1, 8000, 1), draw(1, 16000, 2), draw(1, 32000, 16),
                          i % 3 == 0 ? DType::kFloat8E4M3 : DType::kBFloat16));
    if (i % 4 == 0) all.back().activation = Activation::kSwiglu;
    if (i % 7 == 0) all.back().batch = 3;
  }
  return all;
}

std::string text_of(const GemmPlan& plan) {
  constexpr const char* kKernels[] = {"simt",    "gemv",     "sm80",  "large M",
                                      "small M", "medium M", "tiny M"};
  std::string text = kKernels[static_cast<int>(plan.kernel)];
  if (plan.tile_m > 0) text += concat(" ", plan.tile_m, "x", plan.tile_n);
  if (plan.paired() == 1) text += plan.pair_m > 1 ? ", paired along M" : ", paired along N";
  if (plan.splits > 1) text += concat(", ", plan.split_tiles(), " tiles in ", plan.splits);
  return text;
}

TEST(TileOrder, VisitsEveryTileOnce) {
  for (const int m : {1, 257, 2048, 2049, 7000}) {
    for (const int n : {1, 256, 1300}) {
      GemmParams params = product(m, n, 64);
      params.batch = 3;
      const TileOrder order(params, 256, 256);
      const int down = ceil_div(m, 256);
      const int across = ceil_div(n, 256);
      std::vector<int> counts(3 * down * across);
      for (int index = 0; index < order.count(); ++index) {
        const TileOrder::Place place = order.at(index);
        ASSERT_TRUE(place.row < down && place.column >= 0 && place.column < across);
        ++counts.at((place.batch * down + place.row) * across + place.column);
      }
      EXPECT_THAT(counts, ::testing::Each(1)) << m << " x " << n;
    }
  }
}

TEST(TileOrder, KeepsTheTilesThatRunTogetherNearASquare) {
  const TileOrder order(product(16384, 16384, 64), 256, 256);
  std::set<int> rows, columns;
  for (int index = 0; index < kMultiprocessors / 2; ++index) {
    rows.insert(order.at(index).row);
    columns.insert(order.at(index).column);
  }
  EXPECT_LE(rows.size() + columns.size(), 17);
}

TEST(GemmTiles, PutsEachGateInATileWithWhatItMultiplies) {
  GemmParams params = product(1, 1000, 64);
  params.activation = Activation::kSwiglu;
  EXPECT_EQ(column_tiles(params, 256), 4);
  for (const int k_tile : {0, 1}) {
    EXPECT_EQ(panel_row(params, 3, k_tile, 4), 384 + 64 * k_tile);
    EXPECT_EQ(panel_row(params, 3, k_tile + 2, 4), 500 + 384 + 64 * k_tile);
  }
}

TEST(GemmPlan, ChoosesAKernelATileAndASplit) {
  struct Row {
    GemmDevice device;
    GemmParams params;
    const char* plan;
  };
  const Row rows[] = {
      {kH100, product(1, 4096, 4096), "tiny M 16x32"},
      {kH100, product(1, 28672, 4096), "tiny M 16x112"},
      {kH100, product(32, 6144, 4096), "tiny M 32x48"},
      {kH100, product(64, 4096, 4096), "tiny M 64x32, paired along N"},
      {kH100, product(1, 96, 5120), "small M 16x128, 1 tiles in 8"},
      {kH100, invariant(product(1, 4096, 4096)), "small M 16x128, 32 tiles in 3"},
      {kH100, invariant(product(1, 28672, 4096)), "tiny M 16x112"},
      {kH100, grouped(product(8, 1536, 2048), 128, 1), "tiny M 16x96"},
      {kH100, product(96, 2048, 1024), "medium M 48x64"},
      {kH100, product(200, 4096, 14336), "small M 208x128, paired along N, 16 tiles in 3"},
      {kH100, product(320, 4096, 12288), "small M 160x128, 64 tiles in 2"},
      {kH100, product(1024, 1024, 512), "large M 64x128, paired along M"},
      {kH100, product(3000, 4608, 3584), "large M 128x256, paired along M, 18 tiles in 3"},
      {kH100, product(4096, 4096, 4096), "large M 128x256, paired along M"},
      {kH100, weight_gradient(768, 768, 32768), "large M 128x192, paired along M, 12 tiles in 5"},
      {kH100, product(64, 64, 64, DType::kFloat32), "simt"},
      {kH100, product(64, 64, 63), "simt"},
      {kH100, quantized(product(1, 4096, 4096), WeightFormat::kMxfp4), "gemv"},
      {kH100, quantized(product(16, 4096, 4096), WeightFormat::kNvfp4),
       "small M 16x128, 32 tiles in 3"},
      {kH100, invariant(quantized(product(1, 4096, 4096), WeightFormat::kMxfp4)), "small M 64x128"},
      {kH100, quantized(product(40, 4096, 4096), WeightFormat::kFp8),
       "small M 64x128, 32 tiles in 3"},
      {kH100, grouped(product(8, 1536, 2048), 128), "gemv"},
      {kH100, grouped(product(32768, 1536, 2048), 128), "large M 128x256"},
      {kH100, grouped(quantized(product(4096, 1536, 2048), WeightFormat::kFp8), 128),
       "small M 64x128"},
      {kH100, quantized(product(1, 4096, 4096), WeightFormat::kInt4), "gemv"},
      {kH100, quantized(product(16, 4096, 4096), WeightFormat::kInt4),
       "small M 16x128, 32 tiles in 3"},
      {kH100, invariant(quantized(product(1, 4096, 4096), WeightFormat::kInt4)), "small M 64x128"},
      {kH100, grouped(quantized(product(4096, 1536, 2048), WeightFormat::kInt8Groups), 128),
       "small M 64x128"},
      {kA100, quantized(product(40, 4096, 4096), WeightFormat::kInt8Groups), "gemv"},
      {kA100, quantized(product(40, 4096, 4096), WeightFormat::kInt4),
       "sm80 64x128, 32 tiles in 3"},
      {kA100, invariant(quantized(product(40, 4096, 4096), WeightFormat::kInt4)), "gemv"},
      {kA100, grouped(product(512, 1536, 2048), 128), "gemv"},
      {kA100, grouped(product(131072, 1536, 2048), 128), "sm80 128x256"},
      {kRtx4090, grouped(quantized(product(4096, 1536, 2048), WeightFormat::kMxfp4), 128),
       "sm80 64x128"},
      {kA100, product(1, 4096, 4096), "sm80 16x64, 64 tiles in 3"},
      {kA100, weight_gradient(768, 768, 32768), "sm80 128x256, 18 tiles in 6"},
      {kA100, quantized(product(1, 4096, 4096), WeightFormat::kMxfp4), "gemv"},
  };
  for (const Row& row : rows) {
    EXPECT_EQ(text_of(ops::plan_gemm(row.params, row.device)), row.plan)
        << row.params.m << " x " << row.params.n << " x " << row.params.k;
  }
}

TEST(GemmPlan, OnlyManyRowsPayForDequantisingAWeightFirst) {
  for (const GemmDevice& device : {kH100, kA100}) {
    for (const WeightFormat format :
         {WeightFormat::kInt4, WeightFormat::kInt8Groups, WeightFormat::kMxfp4}) {
      const GemmParams many = quantized(product(8192, 4096, 4096), format);
      ASSERT_TRUE(ops::dequantizes_first(many, device));
      EXPECT_EQ(text_of(ops::plan_gemm(ops::dequantized(many, nullptr), device)),
                text_of(ops::plan_gemm(product(8192, 4096, 4096), device)));
      for (const GemmParams& other :
           {quantized(product(64, 4096, 4096), format), invariant(many), grouped(many, 2),
            quantized(many, WeightFormat::kFp8), quantized(product(8192, 151936, 4096), format),
            quantized(product(8192, 64, 4096, DType::kFloat32), format)}) {
        EXPECT_FALSE(ops::dequantizes_first(other, device));
      }
    }
  }
}

TEST(GemmPlan, InvariantSplitsDependOnTheWeightAlone) {
  struct Row {
    GemmParams params;
    int splits;
  };
  for (Row row : {Row{product(0, 4096, 4104), 3}, Row{product(0, 1024, 4096), 8},
                  Row{product(0, 1024, 320), 2}, Row{product(0, 14336, 4096), 1},
                  Row{product(0, 1024, 4096, DType::kFloat8E4M3), 1}}) {
    for (const int m : {1, 17, 200, 700, 9000}) {
      row.params.m = m;
      for (const auto& [plan, cycles] : ops::gemm_candidates(invariant(row.params), kH100)) {
        EXPECT_EQ(plan.kernel == GemmKernel::kSmallM ? plan.splits : plan.serial_splits,
                  row.splits);
        EXPECT_EQ(plan.workspace_bytes, 0);
      }
      EXPECT_EQ(ops::plan_gemm(invariant(row.params), kA100).splits, 1);
    }
  }
}

TEST(GemmPlan, ScalesAlongKGetOnlyTheSmallMTilesThatApplyThem) {
  static constexpr float kUnread = 1;
  for (const int m : {1, 40, 100, 128, 129, 180, 600}) {
    GemmParams params = product(m, 2048, 4096, DType::kFloat8E4M3);
    params.b_scale = {.values = &kUnread, .k_stride = 1};
    for (const auto& [plan, cycles] : ops::gemm_candidates(params, kH100)) {
      if (plan.kernel != GemmKernel::kSmallM) continue;
      EXPECT_EQ(plan.tile_m, small_m_capacity(plan.tile_m));
      EXPECT_LE(plan.tile_m, kScaledCapacity);
    }
  }
}

TEST(GemmPlan, TheCacheTellsApartWhatThePlannerDoes) {
  alignas(256) static char memory[512];
  static constexpr float kUnread = 1;
  const std::function<void(GemmParams&)> changes[] = {
      [](GemmParams&) {},
      [](GemmParams& params) { params.a.data = params.b.data = memory + 256; },
      [](GemmParams& params) { params.b.data = memory + 2; },
      [](GemmParams& params) { params.c.data = memory; },
      [](GemmParams& params) { params.out.dtype = DType::kFloat32; },
      [](GemmParams& params) { params.batch_invariant = true; },
      [](GemmParams& params) { params.a_scale = {.values = &kUnread, .row_stride = 1}; },
      [](GemmParams& params) { params = grouped(params, 8); },
  };
  for (const GemmParams& usual : random_products()) {
    for (int round = 0; round < 2; ++round) {
      for (const auto& change : changes) {
        GemmParams params = usual;
        change(params);
        for (const GemmDevice& device : {kH100, kA100}) {
          const GemmPlan cached = ops::cached_plan(params, device);
          const GemmPlan fresh = ops::plan_gemm(params, device);
          ASSERT_EQ(text_of(cached), text_of(fresh));
          ASSERT_EQ(cached.blocks, fresh.blocks);
        }
      }
    }
  }
}

/// Walks every block's steps, as the kernel does.
void check_schedule(const GemmPlan& plan) {
  const SplitKSchedule schedule(plan);
  std::vector<std::vector<Range>> parts(plan.tiles, std::vector<Range>(plan.splits));
  std::vector<int> writers(SplitKSchedule::slots(plan), -1);
  for (int block = 0; block < plan.blocks; ++block) {
    for (int step = block; step < schedule.end(block); step = schedule.next(step)) {
      const TilePart part = schedule.at(block, step);
      const int split = part.role == SplitRole::kHelper ? 1 + part.slot / plan.split_tiles() : 0;
      ASSERT_TRUE(parts.at(part.tile).at(split).empty() && !part.k_tiles.empty());

      parts[part.tile][split] = part.k_tiles;
      if (part.role == SplitRole::kHelper) writers.at(part.slot) = part.tile;
      for (int i = 1; part.role == SplitRole::kOwner && i < plan.splits; ++i) {
        // An earlier block has written it.
        ASSERT_EQ(writers.at(part.slot + (i - 1) * plan.split_tiles()), part.tile);
      }
    }
  }
  for (const std::vector<Range>& tile : parts) {
    int end = 0;
    for (const Range part : tile) end = part.begin == end && !part.empty() ? part.end : end;
    ASSERT_EQ(end, plan.k_tiles);
  }
}

TEST(GemmPlan, EveryCandidateOnHopperCoversTheProblemOnce) {
  for (const GemmParams& params : random_products()) {
    for (const auto& [plan, cycles] : ops::gemm_candidates(params, kH100)) {
      SCOPED_TRACE(concat(params.m, " x ", params.n, " x ", params.k, ": ", text_of(plan)));
      ASSERT_TRUE((cycles > 0 || plan.kernel == GemmKernel::kTinyM) && std::isfinite(cycles));
      ASSERT_EQ(plan.tiles,
                TileOrder(params, plan.tile_m * plan.pair_m, plan.tile_n * plan.pair_n).count());
      ASSERT_LE(plan.workspace_bytes, 36 << 20);
      if (plan.kernel == GemmKernel::kLargeM) {
        ASSERT_LE(plan.blocks << plan.paired(), kMultiprocessors);
        check_schedule(plan);
      } else if (plan.kernel == GemmKernel::kTinyM) {
        const TinyMLayout layout(params, plan.tile_n);
        ASSERT_LE(plan.blocks << plan.paired(), kMultiprocessors);
        ASSERT_LE(plan.stages, TinyMLayout::kMostStages);
        ASSERT_TRUE(layout.panel_rows % 8 == 0 && layout.panel_rows <= kPanelRows);
        ASSERT_TRUE(plan.stages > 0 && plan.stages * layout.stage_bytes <= 180 << 10);
      } else if (plan.kernel == GemmKernel::kMediumM) {
        ASSERT_LE(plan.blocks << plan.paired(), min(plan.tiles << plan.paired(), kMultiprocessors));
        ASSERT_GE(plan.stages, 4);
        ASSERT_LE(plan.stages * medium_m_stage_bytes(plan.tile_m, plan.tile_n, false),
                  kMediumMRingBytes);
      } else {
        ASSERT_LE(plan.splits, min(plan.k_tiles, kLargestCluster >> plan.paired()));
        ASSERT_LE(plan.tile_m, small_m_limit(params.a.dtype));
      }
    }
  }
}

TEST(GemmPlan, EveryCandidateOnOlderGpusFitsTheirSharedMemory) {
  for (const GemmDevice& device : {kA100, kRtx4090, kT4}) {
    for (const GemmParams& params : random_products()) {
      for (const auto& [plan, cycles] : ops::gemm_candidates(params, device)) {
        const sm80::GemmTile tile{plan.tile_m, plan.tile_n};
        ASSERT_GE(plan.stages, 2);
        ASSERT_LE(tile.shared_bytes(sm80::token_panels(params), plan.stages), device.shared_bytes);
        ASSERT_EQ(plan.blocks, plan.whole_tiles + plan.split_tiles() * plan.splits);
        ASSERT_LE(plan.splits, plan.k_tiles);
      }
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels::sm90
