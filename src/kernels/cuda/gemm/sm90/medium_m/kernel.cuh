// The medium-M GEMM on Hopper: for results of a few waves, which fixed tiles would fill badly.
//
// Algorithm. The operands are swapped as in the small-M kernel, so a tile has 64 or 128 rows of b,
// 64 for each consumer warpgroup, and any multiple of 16 rows of a. As in the large-M kernel, a
// block is persistent, may pair up with another to multicast an operand, and stores by TMA. K is
// never split, and the epilogue has only a scale and a bias for each column.
//
// Shared memory. Two buffers of results for each warp, and a ring of as many stages as fit.
//
// Barriers. The ring has a full and an empty one for each stage. A warpgroup's warps transpose
// their results through each other's buffers, between named barriers.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/gemm/sm90/k_tiles.cuh"

namespace fulmen::kernels::sm90 {

struct MediumMArguments {
  OperandMap a, b;
  CUtensorMap out_map;
  GemmParams params;
  TileOrder order;
  GemmPlan plan;
  int stage_bytes;
  int panels;  ///< A stage's loads. Unless a is transposed, one brings all its rows.
  bool has_scale_bias;
};

template <typename T>
struct MediumMShared {
  SharedTile<PlainResult<T>, 16, kPanelRows> out[2][2][4];  ///< [warpgroup, turn, warp]
  alignas(1024) unsigned char ring[kMediumMRingBytes];
  Pipeline<kMediumMStages> pipeline;
};

template <typename Object>
FULMEN_DEVICE Object& shared_at(std::uint32_t address) {
  return *static_cast<Object*>(__cvta_shared_to_generic(address));
}

/// A place in a ring whose stages are sized at launch. Each has its panels of b, and then a. A
/// small tile's K tile lasts no longer than a few dozen dependent instructions, so this steps
/// through addresses, which shuffles keep the compiler from working out again.
class MediumMCursor {
 public:
  /// For a whole warp.
  template <typename T>
  FULMEN_DEVICE MediumMCursor(const MediumMArguments& arguments, MediumMShared<T>& shared)
      : first_stage_(cuda::uniform(shared_address(shared.ring))),
        first_barrier_(first_stage_ + kMediumMRingBytes),
        last_barrier_(first_barrier_ + (arguments.plan.stages - 1) * sizeof(Barrier)),
        stage_bytes_(arguments.stage_bytes) {
    static_assert(offsetof(MediumMShared<T>, pipeline) == sizeof shared.out + kMediumMRingBytes);
  }

  FULMEN_DEVICE std::uint32_t stage() const { return stage_; }
  FULMEN_DEVICE Barrier& full() const { return shared_at<Barrier>(barrier_); }
  FULMEN_DEVICE std::uint32_t empty() const { return barrier_ + kMediumMStages * sizeof(Barrier); }
  FULMEN_DEVICE void wait_full() const { full().wait(parity_); }
  FULMEN_DEVICE void wait_empty() const { shared_at<Barrier>(empty()).wait(parity_ ^ 1); }

  FULMEN_DEVICE void advance() {
    const bool wraps = barrier_ == last_barrier_;
    stage_ = wraps ? first_stage_ : stage_ + stage_bytes_;
    barrier_ = wraps ? first_barrier_ : barrier_ + sizeof(Barrier);
    parity_ ^= int{wraps};
  }

 private:
  std::uint32_t first_stage_, first_barrier_, last_barrier_, stage_bytes_;
  std::uint32_t stage_ = first_stage_, barrier_ = first_barrier_;
  int parity_ = 0;
};

/// Hands a stage back for a warp, with one instruction in which lane i arrives in block i of the
/// pair.
class StageRelease {
 public:
  FULMEN_DEVICE StageRelease(const GemmPlan& plan, std::uint32_t own)
      : arrives_(cuda::lane_index() <= plan.paired()) {
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
                 : "=r"(offset_)
                 : "r"(own), "r"(cuda::lane_index() & plan.paired()));
    offset_ -= own;
  }

  FULMEN_DEVICE void operator()(std::uint32_t empty, bool condition = true) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
            "r"(empty + offset_),
        "r"(int{arrives_ && condition})
        : "memory");
  }

 private:
  bool arrives_;
  std::uint32_t offset_;
};

/// One of four producer threads' whole job. One alone couldn't keep up with a small tile, and each
/// has at most two panels of a stage.
template <typename T>
FULMEN_DEVICE void load_operands(const MediumMArguments& arguments, MediumMCursor ring, int panel) {
  constexpr int kK = kKTileBytes / sizeof(T);
  const GemmPlan& plan = arguments.plan;
  const int b_panels = plan.tile_n / kPanelRows;
  const int place = place_in_pair(plan);
  const bool is_b = panel < b_panels;
  const OperandMap& operand = is_b ? arguments.b : arguments.a;
  const int first_row = (is_b ? panel : panel - b_panels) * kPanelRows;
  const bool has_second = !is_b && panel + 4 - b_panels < arguments.panels;
  const int second = 4 - b_panels;  // In panels from the first.
  const int bytes = (is_b || operand.transposed ? kPanelRows : plan.tile_m) * kKTileBytes
                    << int{has_second};
  const bool is_shared = (is_b ? plan.pair_m : plan.pair_n) > 1;
  const int inner_step = operand.transposed ? 0 : kK;
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x) >> plan.paired(); index < plan.tiles;
       index += plan.blocks) {
    const TileOrder::Place tile = own_tile(plan, arguments.order.at(index));
    const int row = first_row + (is_b ? tile.column * plan.tile_n : tile.row * plan.tile_m);
    KTilePlace at(operand, tile.batch, row, 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < plan.k_tiles; ++k_tile, ring.advance()) {
      const auto load = [&](int further) {
        const std::uint32_t target = ring.stage() + (panel + further) * kPanelBytes;
        KTilePlace own = at;
        own.inner += further * kPanelRows;
        if (!is_shared) return load_panel(target, operand, own, ring.full(), Reuse::kNormal);
        if (((k_tile + panel) & 1) == place)
          multicast_panel(target, operand, own, ring.full(), Reuse::kNormal);
      };
      ring.wait_empty();
      ring.full().arrive_expecting(bytes);
      // As late as can be: the first reading of the arguments and of this code is slow.
      if (k_tile == 0) cuda::pdl_wait();
      load(0);
      if (has_second) load(second);
      at.inner += inner_step;
      at.outer += kK - inner_step;
    }
  }
#pragma unroll 1
  for (int i = 0; plan.paired() && i < plan.stages; ++i, ring.advance()) ring.wait_empty();
}

/// For tiles of kTokens rows of a.
template <typename T, int kTokens>
class MediumMConsumer {
 public:
  FULMEN_DEVICE MediumMConsumer(const MediumMArguments& arguments, MediumMShared<T>& shared,
                                int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        ring_(arguments, shared),
        release_(arguments.plan, ring_.empty()),
        tokens_(cuda::uniform(arguments.plan.tile_n * kKTileBytes)) {}

  FULMEN_DEVICE void run() {
    const GemmParams& params = arguments_.params;
    const GemmPlan& plan = arguments_.plan;
#pragma unroll 1
    for (int index = static_cast<int>(blockIdx.x) >> plan.paired(); index < plan.tiles;
         index += plan.blocks) {
      const TileOrder::Place tile = own_tile(plan, arguments_.order.at(index));
      const int column = tile.column * plan.tile_n + warp_ / 4 * kPanelRows;
      cuda::ScaleBias columns[2] = {};
      float row_scale = 1;
      cuda::pdl_wait();
      if (arguments_.has_scale_bias) {
        const int own = column + warp_ % 4 * 16 + cuda::lane_index() / 4;
        for (const int half : {0, 1}) {
          columns[half] =
              cuda::ScaleBias::of(params, tile.batch, min(own + 8 * half, params.n - 1));
        }
        row_scale = params.a_scale.at(tile.batch, 0, 0);
      }
      Accumulator<kTokens> sums;
      sum_tile(sums);
      if (arguments_.has_scale_bias) {
#pragma unroll
        for (int i = 0; i < sums.kSize; ++i) {
          const cuda::ScaleBias& own = columns[cuda::fragment_half(i)];
          sums[i] = fmaf(sums[i], params.alpha * row_scale * own.scale, own.bias);
        }
      }
      store(sums, {tile.row * kTokens, 0, tile.batch}, column);
    }
    wait_stores_read();
  }

 private:
  template <bool kTransposedA = false, bool kTransposedB = false, typename Sums>
  FULMEN_DEVICE void issue(Sums& sums, const MediumMCursor& ring, int token, Sum sum) const {
    using Weights = KTiles<T, kPanelRows>;
    using Tokens = std::conditional_t<kTransposedA, SharedTile<T, kPanelRows, kLargestCapacity>,
                                      KTiles<T, kLargestCapacity>>;
    multiply(sums,
             Factor<Weights, kTransposedB>(
                 shared_at<Weights>(ring.stage() + warp_ / 4 * kPanelBytes), 0, 0),
             Factor<Tokens, kTransposedA>(shared_at<Tokens>(ring.stage() + tokens_), token, 0),
             sum);
    wgmma_commit();
  }

  FULMEN_DEVICE void sum_tile(Accumulator<kTokens>& sums) {
    if constexpr (sizeof(T) == 1) {
      static_assert(kFp8Span == 2);
      sums.clear();
      int left = arguments_.plan.k_tiles;
#pragma unroll 1
      for (; left >= 2; left -= 2) sum_span<2>(sums);
      if (left == 1) sum_span<1>(sums);
    } else if (kTokens % 32 == 0 && arguments_.a.transposed) {
      sum_directly<true, true>(sums);
    } else {
      arguments_.b.transposed ? sum_directly<false, true>(sums) : sum_directly<false, false>(sums);
    }
  }

  /// A K tile's wgmmas are issued before those of the one before are waited for.
  template <bool kTransposedA, bool kTransposedB>
  FULMEN_DEVICE void sum_directly(Accumulator<kTokens>& sums) {
    define_before_loop(sums);
    std::uint32_t running = ring_.empty();
    int k_tile = 0;
#pragma unroll 1
    do {
      ring_.wait_full();
      wgmma_fence(sums);
      issue<kTransposedA, kTransposedB>(sums, ring_, 0, k_tile == 0 ? Sum::kReplace : Sum::kAdd);
      wgmma_wait<1>();
      release_(running, k_tile > 0);
      running = ring_.empty();
      ring_.advance();
    } while (++k_tile < arguments_.plan.k_tiles);
    wgmma_wait<0>(sums);
    release_(running);
  }

  /// Multiplies one K tile or two, and promotes, for the tokens from kFirst on. Registers hold the
  /// part of a high tile only in two halves.
  template <int kKTiles, int kFirst = 0>
  FULMEN_DEVICE void sum_span(Accumulator<kTokens>& sums) {
    constexpr int kCount = kTokens > 192 && kFirst == 0 ? kTokens / 32 * 16 : kTokens - kFirst;
    constexpr bool kLast = kFirst + kCount == kTokens;
    MediumMCursor second = ring_;
    second.advance();
    Accumulator<kCount> part;
    if (kFirst == 0) ring_.wait_full();
    wgmma_fence(part);
    issue(part, ring_, kFirst, Sum::kReplace);
    if constexpr (kKTiles == 2) {
      if (kFirst == 0) second.wait_full();
      wgmma_fence();
      issue(part, second, kFirst, Sum::kAdd);
      if constexpr (kLast) {
        wgmma_wait<1>();
        release_(ring_.empty());
        ring_ = second;
      }
    }
    wgmma_wait<0>(part);
    if constexpr (kLast) {
      release_(ring_.empty());
      ring_.advance();
    }
    promote(sums, kFirst, part);
    hold(sums);
    if constexpr (!kLast) sum_span<kKTiles, kCount>(sums);
  }

  /// 64 tokens at a time. Each warp then stores 16 of them, by all 64 columns.
  FULMEN_DEVICE void store(const Accumulator<kTokens>& sums, MapPlace place, int column) {
    const int group = warp_ / 4;
    const int own = warp_ % 4;
#pragma unroll
    for (int first = 0; first < kTokens; first += kPanelRows, turn_ ^= 1) {
      auto& buffers = shared_.out[group][turn_];
      wait_stores_read<1>();
      named_sync(1 + group, kWarpgroup);
#pragma unroll
      for (int token = first; token < min(first + kPanelRows, kTokens); token += 16) {
        Operand<PlainResult<T>, 16> rounded;
        rounded.round_from(sums, token);
        write_transposed(buffers[token / 16 % 4], 16 * own, rounded);
      }
      fence_shared_for_async();
      named_sync(1 + group, kWarpgroup);
      if (!elect_one()) {
      } else if (first + 16 * own < kTokens) {
        store_tile(buffers[own], arguments_.out_map, place.below(first + 16 * own), column,
                   Reuse::kNormal);
      } else {
        commit_stores();
      }
    }
  }

  /// The operand's rows become the tile's columns from `column` on.
  template <typename Tile, typename Half>
  static FULMEN_DEVICE void write_transposed(Tile& tile, int column,
                                             const Operand<Half, 16>& source) {
    const int lane = cuda::lane_index();
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(
                     source.pairs[0]),
                 "r"(source.pairs[1]), "r"(source.pairs[2]), "r"(source.pairs[3]),
                 "r"(tile.address() + Tile::offset(lane / 16 * 8 + lane % 8, column + (lane & 8)))
                 : "memory");
  }

  const MediumMArguments& arguments_;
  MediumMShared<T>& shared_;
  int warp_;  ///< Among the consumers.
  MediumMCursor ring_;
  StageRelease release_;
  int tokens_;  ///< Where a lies in a stage.
  int turn_ = 0;
};

template <typename T, int kTokens = kLargestCapacity>
FULMEN_DEVICE void consume(const MediumMArguments& arguments, MediumMShared<T>& shared, int warp) {
  if constexpr (kTokens > kLeastMediumM) {
    if (arguments.plan.tile_m < kTokens) return consume<T, kTokens - 16>(arguments, shared, warp);
  }
  MediumMConsumer<T, kTokens>(arguments, shared, warp).run();
}

template <typename T>
__global__ void __launch_bounds__(block_threads(2), 1)
    medium_m_gemm_kernel(const __grid_constant__ MediumMArguments arguments) {
  auto& shared = dynamic_shared<MediumMShared<T>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  const int consumers = arguments.plan.tile_n / 16;
  if (warp == 0 && threadIdx.x < kMediumMStages) {
    shared.pipeline.full[threadIdx.x].init(min(arguments.panels, 4));
    shared.pipeline.empty[threadIdx.x].init(consumers << arguments.plan.paired());
  }
  if (warp == 1 && elect_one()) {
    prefetch_map(arguments.a.map);
    prefetch_map(arguments.b.map);
    prefetch_map(arguments.out_map);
  }
  publish_barriers(arguments.plan.paired());
  cuda::pdl_trigger();

  if (warp < 4) {
    give_registers<producer_registers(2)>();
    const MediumMCursor ring(arguments, shared);
    if (warp < arguments.panels && elect_one()) load_operands<T>(arguments, ring, warp);
  } else {
    take_registers<consumer_registers(2)>();
    if (warp - 4 < consumers) consume(arguments, shared, warp - 4);
  }
}

template <typename T>
void launch_medium_m(const GemmParams& params, const GemmPlan& plan, const cuda::Launch& launch) {
  static_assert(sizeof(MediumMShared<T>) <= kSharedMemoryLimit);
  const bool transposed = layout_of(params, params.a, params.m) == OperandLayout::kTransposed;
  const MediumMArguments arguments{
      .a = {params, params.a, params.m, transposed ? kPanelRows : plan.tile_m},
      .b = {params, params.b, params.n, kPanelRows},
      .out_map = result_map(params),
      .params = params,
      .order = {params, plan.tile_m * plan.pair_m, plan.tile_n * plan.pair_n},
      .plan = plan,
      .stage_bytes = medium_m_stage_bytes(plan.tile_m, plan.tile_n, transposed),
      .panels = plan.tile_n / kPanelRows + (transposed ? ceil_div(plan.tile_m, kPanelRows) : 1),
      .has_scale_bias = has_scale_bias(params)};
  launch_kernel<medium_m_gemm_kernel<T>>(arguments,
                                         {plan.blocks << plan.paired(), block_threads(2),
                                          sizeof(MediumMShared<T>), 1 << plan.paired()},
                                         launch, "gemm");
}

}  // namespace fulmen::kernels::sm90
