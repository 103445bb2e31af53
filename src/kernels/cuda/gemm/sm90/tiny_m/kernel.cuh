// The GEMM of a decode step on Hopper: a few rows of a, where reading b is all that counts.
//
// Algorithm. Memory is fastest when every multiprocessor reads the same amount without a pause. So
// each has one persistent block, a tile has as few rows of b as makes the shares equal, and K is
// never split between blocks. The operands are swapped, as in the small-M kernel. wgmma takes 64
// rows whatever a panel has: the rest are whatever follows it in shared memory, and their sums are
// dropped. With two panels each consumer warpgroup takes one, and with one each takes half of a
// stage's K tiles. Blocks may pair up to multicast a.
//
// Experts that have rows share the blocks in the same way. Where their rows would have to be
// gathered, each multiplies all the tokens and keeps the sums of its own.
//
// Shared memory. A tile's sums, and a ring of stages (layout.h).
//
// Barriers. The ring is a Pipeline. A named barrier comes before and after the writing of the sums.
#pragma once

#include <array>

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/gemm/row_epilogue.cuh"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/gemm/sm90/k_tiles.cuh"
#include "kernels/cuda/gemm/sm90/tiny_m/layout.h"

namespace fulmen::kernels::sm90 {

/// Its axes are a K tile's elements, the rows, the K tiles and the groups.
inline CUtensorMap k_tiles_map(const Matrix& operand, int groups, int rows, int k_tiles, Box box) {
  const int size = size_of(operand.dtype);
  box.columns = kKTileBytes / size;
  const std::array<std::int64_t, 4> extents{box.columns, rows, k_tiles, groups};
  const std::array<std::int64_t, 3> strides{stride_bytes(operand.row_stride, rows, size),
                                            kKTileBytes,
                                            stride_bytes(operand.batch_stride, groups, size)};
  return encode_map(operand.data, size, extents, strides, box);
}

struct KTilesPlace {
  const CUtensorMap& map;
  int row, k_tile, group;

  FULMEN_DEVICE void prefetch() const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, %3}];" ::"l"(&map),
                 "r"(row), "r"(k_tile), "r"(group)
                 : "memory");
  }
  FULMEN_DEVICE void load(std::uint32_t target, Barrier& barrier, Reuse reuse) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {0, %2, %3, %4}], [%5], %6;" ::"r"(target),
        "l"(&map), "r"(row), "r"(k_tile), "r"(group), "r"(barrier.address()),
        "l"(static_cast<std::uint64_t>(reuse))
        : "memory");
  }
  /// To both blocks of a cluster of two.
  FULMEN_DEVICE void multicast(std::uint32_t target, Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {0, %2, %3, %4}], [%5], %6;" ::"r"(target),
        "l"(&map), "r"(row), "r"(k_tile), "r"(group), "r"(barrier.address()), "h"(std::uint16_t{3})
        : "memory");
  }
};

struct TinyMArguments {
  CUtensorMap a, b;      ///< By k_tiles_map.
  GemmParams params;     ///< Without the scales of a,
  OperandScale a_scale;  ///< which go by its rows, and not by the result's.
  GemmPlan plan;
  TinyMLayout layout;
  Divisor across;  ///< The tiles of a group.
  cuda::RowEpilogueOptions epilogue;
};

struct TinyMGroup {
  int index;
  Range rows;  ///< Of the result.
};

/// The ring follows it.
template <int kTokens>
struct alignas(1024) TinyMShared {
  float sums[kTokens][2 * kPanelRows + 4];  ///< Padded against bank conflicts.
  Pipeline<TinyMLayout::kMostStages> pipeline;
  TinyMGroup groups[kTinyMGroups];
  int group_count;
};

template <typename T, int kTokens>
class TinyMBlock {
 public:
  FULMEN_DEVICE explicit TinyMBlock(const TinyMArguments& arguments)
      : arguments_(arguments),
        params_(arguments.params),
        plan_(arguments.plan),
        layout_(arguments.layout) {}

  FULMEN_DEVICE void run() {
    const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
    if (warp == 0 && cuda::lane_index() < plan_.stages) {
      shared_.pipeline.full[cuda::lane_index()].init(1);
      shared_.pipeline.empty[cuda::lane_index()].init(stage_releases(plan_, 8));
    }
    if (warp == 8 && elect_one()) {
      prefetch_map(arguments_.b);
      prefetch_map(arguments_.a);
    }
    if (warp == 1) list_groups();
    publish_barriers(plan_.paired());
    if (warp < 8) {
      consume(warp);
    } else if (elect_one()) {
      produce();
    }
  }

 private:
  static constexpr int kDepth = TinyMLayout::kOwnKTiles;
  using Sums = Accumulator<kTokens>;

  /// What a row of the result is made from.
  struct Token {
    int place;  ///< Among the rows of a that were loaded.
    float scale;
  };

  /// For a whole warp. The ends are read past L1, which may hold an earlier layer's.
  FULMEN_DEVICE void list_groups() {
    constexpr int kInFlight = 8;
    const int lane = cuda::lane_index();
    int count = params_.is_grouped() ? 0 : 1;
    if (!params_.is_grouped() && lane == 0) shared_.groups[0] = {0, {0, params_.m}};
    if (params_.is_grouped() && !params_.knows_ends) cuda::pdl_wait();
    const auto end_of = [&](int group) {
      const IndexList& ends = params_.ends;
      return group < 0 ? 0 : __ldcg(ends.data + min(group, params_.groups - 1) * ends.stride);
    };
#pragma unroll 1
    for (int first = 0; params_.is_grouped() && first < params_.groups; first += 32 * kInFlight) {
      Range rows[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        rows[i] = {end_of(first + 32 * i + lane - 1), end_of(first + 32 * i + lane)};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned listed = __ballot_sync(cuda::kWholeWarp, !rows[i].empty());
        const int place = count + __popc(listed & ((1U << lane) - 1));
        if (!rows[i].empty()) shared_.groups[place] = {first + 32 * i + lane, rows[i]};
        count += __popc(listed);
      }
    }
    if (lane == 0) shared_.group_count = count;
  }

  FULMEN_DEVICE int tiles() const { return shared_.group_count * arguments_.across; }
  FULMEN_DEVICE TinyMGroup group_of(int tile) const {
    return shared_.groups[tile / arguments_.across];
  }
  FULMEN_DEVICE int first_token(const TinyMGroup& group) const {
    return params_.sources.data != nullptr ? 0 : group.rows.begin;
  }
  FULMEN_DEVICE int row_of(int tile, int panel) const {
    return tile % arguments_.across * layout_.columns +
           panel * (params_.is_gated() ? params_.n / 2 : layout_.panel_rows);
  }
  /// A K tile so many bytes into the stage.
  template <int kRows = 8>
  FULMEN_DEVICE const KTiles<T, kRows>& in_stage(int offset) const {
    return *reinterpret_cast<const KTiles<T, kRows>*>(reinterpret_cast<const char*>(&shared_ + 1) +
                                                      stage_ * layout_.stage_bytes + offset);
  }
  FULMEN_DEVICE void advance() {
    if (++stage_ < plan_.stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  FULMEN_DEVICE void produce() {
    const bool has_two = layout_.panels > 1;
    const int count = tiles();
    if (const auto tile = static_cast<int>(blockIdx.x); tile < count) {
      KTilesPlace first{arguments_.b, row_of(tile, 0), 0, group_of(tile).index};
      KTilesPlace second{arguments_.b, row_of(tile, 1), 0, first.group};
#pragma unroll 1
      for (; first.k_tile < plan_.early_k_tiles; second.k_tile = first.k_tile += layout_.depth) {
        first.prefetch();
        if (has_two) second.prefetch();
      }
    }
    cuda::pdl_wait();

    // Each block of a pair loads half of a's K tiles.
    const int own_k_tile = place_in_pair(plan_) * layout_.depth / 2;
    const int own_tokens = layout_.weight_bytes + own_k_tile * layout_.tokens * kKTileBytes;
#pragma unroll 1
    for (auto tile = static_cast<int>(blockIdx.x); tile < count;
         tile += static_cast<int>(gridDim.x)) {
      const TinyMGroup group = group_of(tile);
      const int rows[] = {row_of(tile, 0), row_of(tile, 1), first_token(group)};
#pragma unroll 1
      for (int k_tile = 0; k_tile < plan_.k_tiles; k_tile += layout_.depth, advance()) {
        Barrier& full = shared_.pipeline.full[stage_];
        const std::uint32_t stage = in_stage(0).address();
        shared_.pipeline.empty[stage_].wait(parity_ ^ 1);
        full.arrive_expecting(layout_.stage_bytes);
        KTilesPlace{arguments_.b, rows[0], k_tile, group.index}.load(stage, full, Reuse::kNone);
        if (has_two) {
          KTilesPlace{arguments_.b, rows[1], k_tile, group.index}.load(
              stage + layout_.weight_bytes / 2, full, Reuse::kNone);
        }
        const KTilesPlace tokens{arguments_.a, rows[2], k_tile + own_k_tile, 0};
        plan_.paired() ? tokens.multicast(stage + own_tokens, full)
                       : tokens.load(stage + own_tokens, full, Reuse::kNormal);
      }
    }
    // Any sooner, and the next kernel's prefetches would only slow these loads.
    cuda::pdl_trigger();
    // A block must outlive its neighbour's arrivals.
#pragma unroll 1
    for (int i = 0; plan_.paired() && i < plan_.stages; ++i, advance())
      shared_.pipeline.empty[stage_].wait(parity_ ^ 1);
  }

  /// FP8 is promoted to fp32 after each K tile, with that tile's scales if b has such.
  FULMEN_DEVICE void multiply_stage(Sums& sums, int group, int warpgroup, int row, int first) {
    const int skipped = layout_.panels > 1 ? 0 : warpgroup * kDepth;
    constexpr bool kPromotes = sizeof(T) == 1;
    Sums parts[kDepth];
    float scales[kDepth][2] = {{1, 1}, {1, 1}};
    if (kPromotes && params_.has_k_scales()) {
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        const KTileScales own{params_.b_scale, params_.n, group,
                              min(first + skipped + step, plan_.k_tiles - 1)};
        scales[step][0] = own.at(row);
        scales[step][1] = own.at(row + 8);
      }
    }
    shared_.pipeline.full[stage_].wait(parity_);
    kPromotes ? wgmma_fence(parts[0], parts[1]) : wgmma_fence(sums);
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      const int weights = (warpgroup * kDepth + step) * layout_.panel_rows * kKTileBytes;
      const int tokens = layout_.weight_bytes + (skipped + step) * layout_.tokens * kKTileBytes;
      multiply(kPromotes ? parts[step] : sums, rows_of(in_stage<kPanelRows>(weights)),
               rows_of(in_stage<kTokens>(tokens)), kPromotes ? Sum::kReplace : Sum::kAdd);
    }
    wgmma_commit();
    kPromotes ? wgmma_wait<0>(parts[0], parts[1]) : wgmma_wait<0>(sums);
    release_stage(shared_.pipeline.empty[stage_], plan_.paired());
#pragma unroll
    for (int step = 0; kPromotes && step < kDepth; ++step)
      promote_scaled<kTokens>(sums, 0, parts[step], 0, scales[step], [](int) { return 1.0F; });
  }

  FULMEN_DEVICE void consume(int warp) {
    const int thread = static_cast<int>(threadIdx.x);
    const int lane = cuda::lane_index();
    const int warpgroup = warp / 4;
    const int panel = min(warpgroup, layout_.panels - 1);
    // In the epilogue a thread has four columns, and 16 threads have a panel.
    const int log2_row_threads = layout_.columns > layout_.panel_rows ? 5 : 4;
    const int member = thread & ((1 << log2_row_threads) - 1);
    cuda::pdl_wait();

#pragma unroll 1
    for (auto tile = static_cast<int>(blockIdx.x); tile < tiles();
         tile += static_cast<int>(gridDim.x)) {
      // Nothing hides the last epilogue, so it reads its scales and bias before the mainloop.
      const TinyMGroup group = group_of(tile);
      const int column = member % 16 * 4;
      const cuda::RowEpilogue epilogue(
          params_, arguments_.epilogue, group.index,
          column < layout_.panel_rows ? row_of(tile, member / 16) + column : params_.out_columns());
      const int own_row = group.rows.begin + (thread >> log2_row_threads);
      Token token = token_of(group, min(own_row, group.rows.end - 1));

      Sums sums;
      sums.clear();
      const int row = row_of(tile, panel) + warp % 4 * 16 + lane / 4;
#pragma unroll 1
      for (int first = 0; first < plan_.k_tiles; first += layout_.depth, advance())
        multiply_stage(sums, group.index, warpgroup, row, first);

      named_sync(1, 2 * kWarpgroup);
#pragma unroll
      for (int i = 0; i < sums.kSize; ++i) {
        shared_.sums[cuda::fragment_column(lane, i)]
                    [warp * 16 + cuda::fragment_row(lane, cuda::fragment_half(i))] = sums[i];
      }
      named_sync(1, 2 * kWarpgroup);
      if (!epilogue.has_columns()) continue;
#pragma unroll 1
      for (int i = own_row; i < group.rows.end; i += 2 * kWarpgroup >> log2_row_threads) {
        if (i != own_row) token = token_of(group, i);
        finish(epilogue, i, token, member);
      }
    }
  }

  FULMEN_DEVICE Token token_of(const TinyMGroup& group, int row) const {
    const int source = params_.source_of(row);
    return {source - first_token(group), arguments_.a_scale.at(0, source, 0)};
  }

  FULMEN_DEVICE void finish(const cuda::RowEpilogue& epilogue, int row, Token token,
                            int member) const {
    const auto sums_of = [&](int, int half) {
      const auto* fours = reinterpret_cast<const float4*>(shared_.sums[token.place]) + member;
      float4 x = fours[16 * half];
      if (layout_.panels == 1)
        x = {x.x + fours[16].x, x.y + fours[16].y, x.z + fours[16].z, x.w + fours[16].w};
      const auto scaled = [&](float sum) { return __float_as_uint(__fmul_rn(sum, token.scale)); };
      return uint4{scaled(x.x), scaled(x.y), scaled(x.z), scaled(x.w)};
    };
    if (arguments_.epilogue.plain) return epilogue.run_plain(row, params_.alpha, sums_of(0, 0));
    epilogue.run<1>(row, 1, params_.m, sums_of);
  }

  const TinyMArguments& arguments_;
  const GemmParams& params_;
  const GemmPlan& plan_;
  const TinyMLayout& layout_;
  TinyMShared<kTokens>& shared_ = dynamic_shared<TinyMShared<kTokens>>();
  int stage_ = 0, parity_ = 0;
};

inline constexpr int kTinyMThreads = 2 * kWarpgroup + 32;

template <typename T, int kTokens>
__global__ void __launch_bounds__(kTinyMThreads, kTokens <= 32 ? 2 : 1)
    tiny_m_gemm_kernel(const __grid_constant__ TinyMArguments arguments) {
  TinyMBlock<T, kTokens>(arguments).run();
}

template <typename T>
void launch_tiny_m(const GemmParams& params, const GemmPlan& plan, const cuda::Launch& launch) {
  const TinyMLayout layout(params, plan.tile_n);
  const int rows = params.sources.data != nullptr ? params.tokens : params.m;
  TinyMArguments arguments{
      .a = k_tiles_map(params.a, 1, rows, plan.k_tiles,
                       {.rows = layout.tokens, .depth = layout.depth / plan.pair_n}),
      .b = k_tiles_map(params.b, params.groups, params.n, plan.k_tiles,
                       {.rows = layout.panel_rows, .depth = layout.depth}),
      .params = params,
      .a_scale = params.a_scale,
      .plan = plan,
      .layout = layout,
      .across = Divisor(round_up(column_tiles(params, plan.tile_n), plan.pair_n)),
      .epilogue = cuda::RowEpilogueOptions(params)};
  arguments.params.a_scale = {};
  const auto run = [&]<int kTokens>() {
    // wgmma reads up to a panel past the ring.
    const int bytes = sizeof(TinyMShared<kTokens>) + plan.stages * layout.stage_bytes + kPanelBytes;
    launch_kernel<tiny_m_gemm_kernel<T, kTokens>>(
        arguments, {plan.blocks << plan.paired(), kTinyMThreads, bytes, 1 << plan.paired()}, launch,
        "gemm");
  };
  if (plan.tile_m == 16) return run.template operator()<16>();
  if (plan.tile_m == 32) return run.template operator()<32>();
  run.template operator()<kTinyMLimit>();
}

}  // namespace fulmen::kernels::sm90
