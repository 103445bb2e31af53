// Decode steps of up to 128 rows for each key/value head over an FP8 cache, as with drafts or large
// groups.
//
// Algorithm. Persistent, warp-specialised blocks work through work items (paged/split_kv.h). The
// operands of both GEMMs are swapped: keys and values are wgmma's left operand, which may lie in
// registers. So each is dequantised to fp16 just once, by the warp that uses it, and the tensor
// cores' time goes with the rows. bf16 queries follow to fp16, scaled by a power of two. A
// warpgroup has up to 64 rows, and overlaps little by itself; a multiprocessor has two.
//
// The warps of a warpgroup have different keys of the same rows, so they share the softmax's
// references. As in attention/softmax.cuh, those stay until they prove too low.
//
// Shared memory (layout.cuh). For each warpgroup Q, P and its rows' state; rings of keys and of
// values; the scheduler and a ring of work items.
//
// Barriers. Every ring is a Pipeline. A warpgroup meets twice for each block of keys: to vote on
// the references, and when P is written.
#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/paged/combine.h"
#include "kernels/cuda/paged/prefetch.cuh"
#include "kernels/cuda/paged/sm90/fp8/consumer.cuh"
#include "kernels/cuda/paged/tuning.h"

namespace fulmen::kernels::sm90 {
namespace {

struct Arguments {
  cuda::PagedCall call;
  int mode;
};

/// One warp's whole job: the keys, or for pool 1 the values. A key that must not be read stands for
/// the nearest that may, and is then masked.
template <int kMode, typename Shared>
FULMEN_DEVICE void load_blocks(const cuda::PagedCall& call, Shared& shared, int pool) {
  using Block = typename Shared::Block;
  constexpr int kKeys = Shared::kKeys;
  constexpr unsigned kLanes = Block::kPanelChunks;
  const unsigned lane = cuda::lane_index();
  Cursor ring(shared.pipelines[pool]);
  shared.for_items([&](const cuda::WorkItem& item) {
    const Range keys = Shared::keys_of(item);
    if (keys.empty()) return;
    const char* start = (pool == 0 ? call.k : call.v).at(0, 0, item.kv_head) + lane % kLanes * 16;
    const auto readable = [&](int key) {
      return clamped<int>(key + lane, item.keys.begin, item.keys.end - 1);
    };
    int entries[kKeys / 32];
    const auto fetch_entries = [&](int key) {
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        entries[i] = *call.plan.entry_of(item.index, readable(key + 32 * i));
      }
    };
    fetch_entries(keys.begin);
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += kKeys, ring.advance()) {
      std::uint32_t chunks[kKeys / 32];
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        chunks[i] = call.chunk_of<1>(entries[i], readable(key + 32 * i));
      }
      fetch_entries(key + kKeys);
      ring.wait_empty();
      const std::uint32_t block = shared.blocks[pool][ring.stage()].address();
#pragma unroll
      for (unsigned row = 0; row < kKeys; row += 32 / kLanes) {
        const std::uint64_t chunk =
            __shfl_sync(cuda::kWholeWarp, chunks[row / 32], row % 32 + lane / kLanes);
        const std::uint32_t target = block + row / 8 * 8 * Block::kPitch +
                                     Block::offset(row % 8 + lane / kLanes, lane % kLanes);
        if (16 * (lane % kLanes) >= Shared::kConfig.head_dim) continue;
#pragma unroll
        for (int panel = 0; panel < Block::kChunks / kLanes; ++panel) {
          const std::uint32_t to = target + panel * Block::kPanelBytes;
          const char* from = start + 16 * (chunk + panel * kLanes);
          if constexpr (kMode == 0) {
            cuda::copy_chunk(to, from, true);
          } else if constexpr (kMode == 1) {
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
                         : "memory");
          } else {
            asm volatile(
                "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(to),
                "l"(from), "l"(0x12f0000000000000)
                : "memory");
          }
        }
      }
      asm volatile(
          "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full().address())
          : "memory");
    }
  });
  cuda::wait_for_all_chunks();
}

/// Asks L2 for what a work item starts with, while those before it are worked on.
FULMEN_DEVICE void prefetch_item(const cuda::PagedCall& call, const cuda::WorkItem& item,
                                 Range keys) {
  constexpr int kSectorEntries = 8;
  const int lane = cuda::lane_index();
  const int step = kSectorEntries * min<int>(call.plan.page_size, 256);
#pragma unroll 1
  for (int key = keys.begin + lane * step; key < min(keys.end, item.keys.end); key += 32 * step) {
    cuda::prefetch_at(call.plan.entry_of(item.index, key));
  }
#pragma unroll 1
  for (int row = lane; row < item.rows.count; row += 32) {
    const cuda::TokenHead place = call.place_of(item.rows, row, item.kv_head);
    cuda::prefetch_row(call.q, item.rows.batch, place.token, place.head);
  }
}

template <int kHeadDim, int kRows>
__global__ void __launch_bounds__(block_threads(Fp8DecodeConfig{kHeadDim, kRows}.groups()),
                                  Fp8DecodeConfig{kHeadDim, kRows}.blocks())
    fp8_decode_kernel(const __grid_constant__ Arguments arguments) {
  using Shared = Fp8DecodeShared<kHeadDim, kRows>;
  constexpr int kGroups = Shared::kConfig.groups();
  const cuda::PagedCall& call = arguments.call;
  auto& shared = dynamic_shared<Shared>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers();
  publish_barriers(false);
  cuda::pdl_trigger();

  if (warp >= 4) {
    take_registers<kGroups == 1 ? 216 : 232>();
    cuda::prefetch_first_keys(call, static_cast<int>(threadIdx.x) - kWarpgroup,
                              kGroups * kWarpgroup);
    Fp8DecodeConsumer<kHeadDim, kRows> consumer(call, shared, warp - 4);
    shared.for_items([&](const cuda::WorkItem& item) { consumer.run(item); });
    return;
  }
  give_registers<40>();
  if (warp == 3) {
    return shared.for_items(
        [&](const cuda::WorkItem& item) { prefetch_item(call, item, Shared::keys_of(item)); });
  }
  if (warp > 0) {
    if (arguments.mode == 0) return load_blocks<0>(call, shared, warp - 1);
    if (arguments.mode == 1) return load_blocks<1>(call, shared, warp - 1);
    return load_blocks<2>(call, shared, warp - 1);
  }
  // Every other warp waits for its first work item from here, and so for the kernel before.
  cuda::pdl_wait();
  cuda::start_scheduler(shared.scheduler, call.plan);
  if (cuda::lane_index() != 0) return;
  for (int step = 0;; ++step) {
    const cuda::WorkItem item = shared.scheduler.next_in_share(call.plan, call.tasks);
    shared.queue.push(step, item);
    if (item.blocks.empty()) return;
  }
}

template <int kHeadDim, int kRows>
void try_build(Fp8DecodeConfig config, const Arguments& arguments, const cuda::Launch& launch) {
  using Shared = Fp8DecodeShared<kHeadDim, kRows>;
  static_assert(Shared::kConfig.blocks() * (sizeof(Shared) + 1024) <= kSharedMemoryLimit + 1024);
  if (config.head_dim != kHeadDim || config.rows != kRows) return;
  launch_kernel<fp8_decode_kernel<kHeadDim, kRows>>(
      arguments, {arguments.call.plan.workers, block_threads(config.groups()), sizeof(Shared)},
      launch, "paged_attention");
}

}  // namespace

void launch_fp8_decode(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                       const Fp8DecodePlan& plan, const cuda::Launch& launch) {
  Arguments arguments{{params, mod_params, plan.schedule, plan.workspace},
                      cuda::tuning("PG_MODE", 1)};
  arguments.call.start_early(cuda::tuning("PG_EARLY", 16) << 20, plan.schedule.workers);
  const auto try_rows = [&]<int... kHeadDims>() {
    (try_build<kHeadDims, 16>(plan.config, arguments, launch), ...);
    (try_build<kHeadDims, 32>(plan.config, arguments, launch), ...);
    (try_build<kHeadDims, 64>(plan.config, arguments, launch), ...);
    (try_build<kHeadDims, 128>(plan.config, arguments, launch), ...);
  };
  try_rows.operator()<64, 96, 128, 256>();
  if (plan.schedule.may_cut_tiles()) cuda::merge_partials(arguments.call, launch);
}

}  // namespace fulmen::kernels::sm90
