// The unified kernel for a paged cache, with mma.sync: decode and prefill in one arithmetic.
//
// Algorithm. Blocks work through work items (paged/split_kv.h). Each warp computes 16 of a tile's
// rows, and gathers a quarter of every block of keys and of values, with zeros for the slots that
// must not be read. An FP8 cache is dequantised on its way.
//
// Shared memory. The scheduler; the tile's Q; a ring of blocks, keys and values by turns, as deep
// as the GPU has room for.
//
// Barriers. The block's, once for each of those blocks: it has landed, and the one before is free.
#pragma once

#include "kernels/cuda/device/sm80/ring.cuh"
#include "kernels/cuda/device/sm80/shared_tile.cuh"
#include "kernels/cuda/paged/sm80/plan.h"
#include "kernels/cuda/paged/split_results.cuh"
#include "kernels/cuda/paged/work_loop.cuh"

namespace fulmen::kernels::sm80 {

struct PagedArguments {
  cuda::PagedCall call;
  float4* merged;
  int stages;
};

template <typename T, int kHeadDim>
struct PagedShared {
  using Block = SharedTile<T, 1 << paged_key_shift(kHeadDim), kHeadDim>;

  alignas(kSchedulerBytes) cuda::WorkLoop items;
  alignas(kSchedulerBytes) SharedTile<T, kPagedRows, kHeadDim> q;
  Block first_block;

  FULMEN_DEVICE Block& block(int stage) { return (&first_block)[stage]; }
};

/// Fills the ring with a work item's blocks.
template <typename T, int kHeadDim>
class PagedLoader {
 public:
  FULMEN_DEVICE PagedLoader(const PagedArguments& arguments, const cuda::WorkItem& item, int warp)
      : call_(arguments.call),
        item_(item),
        stages_(arguments.stages),
        row_(warp * kRows),
        key_(item.blocks.begin * Block::kRows + row_ + cuda::lane_index() % kRows),
        turns_left_(2 * item.blocks.size()),
        entry_(fetch_entry(key_)) {}

  /// Starts the next block, if there is one, as a group of chunks.
  FULMEN_DEVICE void load() {
    if (turns_left_ > 0) {
      const bool values = turns_left_-- % 2 != 0;
      const cuda::RowSource& pool = values ? call_.v : call_.k;
      const int page = clamped(entry_, 0, call_.plan.table.pages - 1);
      const char* start =
          readable(key_) ? pool.at(page, key_ % call_.plan.page_size, item_.kv_head) : nullptr;
      if (values) entry_ = fetch_entry(key_ += Block::kRows);
      const std::uint32_t block = dynamic_shared<Shared>().block(stage_).address();
      const auto target = [&](int, auto place) {
        return block + Block::offset(row_ + place.row, place.chunk);
      };
      if (pool.element_bytes == 1) {
        cuda::gather_dequantized<T, kRows, Block::kChunks>(pool, start, target);
      } else {
        cuda::gather_rows<kRows, Block::kChunks>(pool, start, target);
      }
      stage_ = stage_ + 1 < stages_ ? stage_ + 1 : 0;
    }
    cuda::commit_chunks();
  }

 private:
  using Shared = PagedShared<T, kHeadDim>;
  using Block = typename Shared::Block;
  static constexpr int kRows = Block::kRows / kPagedWarps;

  FULMEN_DEVICE bool readable(int key) const {
    return key >= item_.keys.begin && key < item_.keys.end;
  }
  FULMEN_DEVICE int fetch_entry(int key) const {
    return readable(key) ? *call_.plan.entry_of(item_.index, key) : 0;
  }

  const cuda::PagedCall& call_;
  const cuda::WorkItem& item_;
  int stages_;
  int row_;  ///< The warp's first in a block.
  int key_;  ///< The lane's, in the next block.
  int turns_left_;
  int entry_;
  int stage_ = 0;
};

template <typename T, int kHeadDim>
class PagedBlock {
 public:
  FULMEN_DEVICE PagedBlock(const PagedArguments& arguments, const cuda::WorkItem& item)
      : arguments_(arguments),
        call_(arguments.call),
        item_(item),
        warp_(cuda::uniform(static_cast<int>(threadIdx.x / 32))),
        loader_(arguments, item, warp_) {}

  FULMEN_DEVICE void run() {
    const int row = 16 * warp_;
    load_queries(row);
#pragma unroll 1
    for (int i = 1; i < arguments_.stages; ++i) loader_.load();
    const cuda::ScoreScale scale = call_.score_scale(item_.kv_head);
    const cuda::Seen seen = call_.seen_by(item_, row, 16);
    float4* room = arguments_.merged + (blockIdx.x * kPagedWarps + warp_) * Results::kWarpWords;
    Results results;
    results.open_item();

    const int end = item_.blocks.end * kKeys;
#pragma unroll 1
    for (int key = item_.blocks.begin * kKeys; key < end;) {
      Accumulator<kHeadDim> output[1] = {};
      cuda::RowSoftmax softmax;
#pragma unroll 1
      for (const int stop = call_.plan.end_of_split(key, end); key < stop; key += kKeys) {
        HeldRows<T, 1, kKeys> probs;
        const Block& keys = take_block();
        if (seen.meets(key, kKeys)) {
          Accumulator<kKeys> scores[1] = {};
          multiply<kHeadDim>(scores, rows_of(shared().q, row), rows_of(keys));
          call_.modify_and_mask(scores[0], item_, seen, row, key, scale);
          softmax.to_probs(scores[0], scale, probs.slabs[0], output[0], call_.slopes.present());
        }
        const Block& values = take_block();
        if (seen.meets(key, kKeys)) multiply<kKeys>(output, probs, columns_of(values));
      }
      results.template close<T>(call_, item_, row, 0, scale, softmax, output[0], room, key < end);
    }
  }

 private:
  using Shared = PagedShared<T, kHeadDim>;
  using Block = typename Shared::Block;
  using Results = cuda::SplitResults<kHeadDim>;
  static constexpr int kKeys = Block::kRows;

  static FULMEN_DEVICE Shared& shared() { return dynamic_shared<Shared>(); }

  FULMEN_DEVICE void load_queries(int first) const {
    if (first >= item_.rows.count) return;
    const int row = first + cuda::lane_index() % 16;
    const cuda::TokenHead place = call_.place_of(item_.rows, row, item_.kv_head);
    const char* start = call_.q.at(item_.rows.batch, place.token, place.head);
    cuda::gather_rows<16, Block::kChunks>(
        call_.q, row < item_.rows.count ? start : nullptr, [&](int, auto chunk) {
          return shared().q.address() + shared().q.offset(first + chunk.row, chunk.chunk);
        });
  }

  FULMEN_DEVICE const Block& take_block() {
    const int stages = arguments_.stages;
    wait_for_oldest(stages - 1);
    __syncthreads();
    loader_.load();
    if (stages == 1) {
      cuda::wait_chunks<0>();
      __syncthreads();
    }
    const Block& block = shared().block(stage_);
    stage_ = stage_ + 1 < stages ? stage_ + 1 : 0;
    return block;
  }

  const PagedArguments& arguments_;
  const cuda::PagedCall& call_;
  const cuda::WorkItem& item_;
  int warp_;
  PagedLoader<T, kHeadDim> loader_;
  int stage_ = 0;
};

template <typename T, int kHeadDim>
__global__ void __launch_bounds__(32 * kPagedWarps, 2)
    paged_kernel(const __grid_constant__ PagedArguments arguments) {
  if constexpr (has_products<T>()) {
    dynamic_shared<PagedShared<T, kHeadDim>>().items.run(
        arguments.call,
        [&](const cuda::WorkItem& item) { PagedBlock<T, kHeadDim>(arguments, item).run(); });
  }
}

template <typename T, int kHeadDim>
void launch_paged(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                  const UnifiedPlan& plan, const cuda::Launch& launch) {
  static_assert(sizeof(cuda::WorkLoop) <= kSchedulerBytes);
  char* merged = static_cast<char*>(params.workspace) + plan.workspace.bytes;
  const PagedArguments arguments{{params, mod_params, plan.schedule, plan.workspace},
                                 reinterpret_cast<float4*>(merged),
                                 plan.stages};
  cuda::launch_items<paged_kernel<T, kHeadDim>>(arguments, 32 * kPagedWarps, plan.shared_bytes,
                                                launch);
}

}  // namespace fulmen::kernels::sm80
