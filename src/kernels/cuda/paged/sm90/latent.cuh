// Latent attention (MLA): keys of up to 576 that start with their values, of up to 512.
//
// Algorithm. A persistent, warp-specialised block works through work items (paged/split_kv.h) of 64
// rows. The output fills the registers of two warpgroups, so a third computes the scores and the
// softmax, once for both, and hands them P through shared memory. One warp loads pages by TMA.
//
// Shared memory. Q; two blocks of keys; P, with what rescales each row before it is added; the
// scheduler and a ring of work items.
//
// Barriers. Every ring is a Pipeline. A block of keys is free once both halves of P V are done.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tile_queue.cuh"
#include "kernels/cuda/device/sm90/tma.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"
#include "kernels/cuda/paged/prefetch.cuh"
#include "kernels/cuda/paged/sm90/latent.h"
#include "kernels/cuda/paged/split_results.cuh"
#include "kernels/cuda/paged/work_loop.cuh"

namespace fulmen::kernels::sm90 {

inline constexpr int kLatentKeys = 1 << kLatentKeyShift;

struct LatentArguments {
  CUtensorMap map;
  cuda::PagedCall call;
};

/// A block of keys. A TMA instruction takes about as long to issue for one panel as for all, so
/// each eight rows lie together with all their panels, and come as one box.
template <typename T>
struct alignas(1024) LatentBlock {
  using Element = T;
  using Box = TileLayout<kLatentBoxRows, kMaxWideKeyDim>;
  static constexpr int kRows = kLatentKeys;
  static constexpr int kColumns = Box::kColumns;
  static constexpr int kBytes = kRows / Box::kRows * Box::kBytes;
  static constexpr std::uint32_t kDescriptorLow = Box::kDescriptorLow;
  static constexpr std::uint32_t kDescriptorHigh = Box::kBytes / 16U | 1U << 30;

  static FULMEN_DEVICE constexpr int plain_offset(int row, int column) {
    return row / Box::kRows * Box::kBytes + Box::plain_offset(row % Box::kRows, column);
  }
  static FULMEN_DEVICE constexpr int offset(int row, int column) {
    return row / Box::kRows * Box::kBytes + Box::offset(row % Box::kRows, column);
  }
  FULMEN_DEVICE std::uint32_t address() const { return shared_address(bytes); }

  /// The map's axes are the columns of a panel, slots, panels, heads and pages.
  FULMEN_DEVICE void load_box(int row, const CUtensorMap& map, MapPlace place, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {0, %2, 0, %3, %4}], [%5];" ::"r"(address() + plain_offset(row, 0)),
        "l"(&map), "r"(place.row), "r"(place.head), "r"(place.batch), "r"(barrier.address())
        : "memory");
  }

  static FULMEN_DEVICE void prefetch_box(const CUtensorMap& map, MapPlace place) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, 0, %2, %3}];" ::"l"(&map),
                 "r"(place.row), "r"(place.head), "r"(place.batch));
  }

  static CUtensorMap map_of(const HeadTensor& pool, const HeadShape& shape) {
    const std::int64_t extents[] = {Box::kPanelColumns, shape.rows,
                                    shape.head_dim / Box::kPanelColumns, shape.heads, shape.batch};
    const std::int64_t strides[] = {stride_bytes(pool.row_stride, shape.rows), Box::kRowBytes,
                                    stride_bytes(pool.head_stride, shape.heads),
                                    stride_bytes(pool.batch_stride, shape.batch)};
    return encode_map(pool.data, sizeof(T), extents, strides,
                      {Box::kRows, Box::kPanelColumns, Box::kPanels});
  }

  unsigned char bytes[kBytes];
};

template <typename T>
struct LatentShared {
  using Block = LatentBlock<T>;
  using Queue = TileQueue<cuda::WorkItem>;

  SharedTile<T, kLatentRows, kMaxWideKeyDim> q;
  Block blocks[2];
  SharedTile<T, kLatentRows, kLatentKeys> probs;
  float factors[kLatentRows];
  cuda::RowProbs totals[kLatentRows];  ///< They come with a work item's last P.

  cuda::SplitKvScheduler scheduler;
  Queue queue;
  Pipeline<2> block_pipeline;
  Pipeline<1> prob_pipeline;

  FULMEN_DEVICE void init_barriers() {
    queue.pipeline.init(1, arrivals_of(13));
    block_pipeline.init(1, arrivals_of(8));
    prob_pipeline.init(arrivals_of(4), arrivals_of(8));
  }
};

/// One warp's whole job. Each of its first eight lanes brings a box of every block. A box with no
/// key that may be read comes from past the last page, where TMA finds zeros.
template <typename T>
FULMEN_DEVICE void load_latent_blocks(const LatentArguments& arguments, LatentShared<T>& shared) {
  constexpr int kBoxes = kLatentKeys / kLatentBoxRows;
  const cuda::PagedPlan& plan = arguments.call.plan;
  const int lane = cuda::lane_index();
  Cursor ring(shared.block_pipeline);
  for (typename LatentShared<T>::Queue::Reader items(shared.queue.pipeline);; items.release()) {
    const cuda::WorkItem& item = shared.queue.wait(items);
    if (item.blocks.empty()) return;
    const int end = item.blocks.end * kLatentKeys;
    const auto page_of = [&](int key) {
      const bool readable = key < min(item.keys.end, end) &&
                            key + kLatentBoxRows > item.keys.begin && !item.keys.empty();
      return readable ? clamped(*plan.entry_of(item.index, key), 0, plan.table.pages - 1)
                      : plan.table.pages;
    };
    const int row = lane % kBoxes * kLatentBoxRows;
    // Two buffers can't hide the memory's latency, so eight more lanes ask L2 for a later block.
    // Where memory's speed is the limit, that only slows the loads.
    const int lead = lane < kBoxes || item.read_once ? 0 : 2 * kLatentKeys;
    int key = item.blocks.begin * kLatentKeys + row;
#pragma unroll 1
    for (int page = page_of(key + lead); key < end; key += kLatentKeys, ring.advance()) {
      const MapPlace place{(key + lead) % plan.page_size, item.kv_head, page};
      ring.wait_empty();
      if (lane == 0) ring.full().arrive_expecting(LatentShared<T>::Block::kBytes);
      __syncwarp();
      if (lane < kBoxes)
        shared.blocks[ring.stage()].load_box(row, arguments.map, place, ring.full());
      __syncwarp();
      if (lane / kBoxes == 1 && lead > 0 && page < plan.table.pages) {
        LatentShared<T>::Block::prefetch_box(arguments.map, place);
      }
      __syncwarp();
      page = page_of(key + lead + kLatentKeys);
    }
  }
}

template <typename T>
class LatentScorer {
 public:
  FULMEN_DEVICE LatentScorer(const cuda::PagedCall& call, LatentShared<T>& shared, int warp)
      : call_(call),
        shared_(shared),
        row_(16 * warp),
        blocks_(shared.block_pipeline),
        handovers_(shared.prob_pipeline) {}

  FULMEN_DEVICE void run() {
    typename LatentShared<T>::Queue::Reader items(shared_.queue.pipeline);
    for (load_queries(shared_.queue.wait(items));; items.release()) {
      const cuda::WorkItem& item = shared_.queue.at(items);
      int key = cuda::uniform(item.blocks.begin) * kLatentKeys;
      const int end = cuda::uniform(item.blocks.end) * kLatentKeys;
      if (end <= key) return;
      const cuda::ScoreScale scale = call_.score_scale(item.kv_head);
      const cuda::Seen seen = call_.seen_by(item, row_, 16);
      cuda::RowSoftmax softmax;
      cuda::wait_chunks<0>();
      meet();
#pragma unroll 1
      for (; key < end; key += kLatentKeys, blocks_.advance()) {
        auto& block = shared_.blocks[blocks_.stage()];
        Accumulator<kLatentKeys> scores;
        blocks_.wait_full();
        wgmma_fence(scores);
        multiply(scores, rows_of(shared_.q), rows_of(block), Sum::kReplace);
        wgmma_commit();
        wgmma_wait<0>(scores);
        const bool last = key + kLatentKeys == end;
        const bool ragged =
            cuda::uniform(int{key < item.keys.begin || key + kLatentKeys > item.keys.end}) != 0;
        if (last || ragged) meet();
        if (last) load_queries(shared_.queue.wait(items.next()));
        if (ragged) clear_unreadable(block, {item.keys.begin - key, item.keys.end - key});

        // The softmax rescales these ones as it would the output.
        Accumulator<8> factors{{1.0F, 1.0F, 1.0F, 1.0F}};
        Operand<T, kLatentKeys> probs;
        call_.modify_and_mask(scores, item, seen, row_, key, scale);
        softmax.to_probs(scores, scale, probs, factors, call_.slopes.present());
        hand_over(probs, factors, softmax, last);
      }
    }
  }

 private:
  static FULMEN_DEVICE void meet() {
    fence_shared_for_async();
    named_sync(1, kWarpgroup);
  }

  FULMEN_DEVICE void load_queries(const cuda::WorkItem& item) {
    if (cuda::uniform(int{item.blocks.empty()}) != 0) return;
    const int row = row_ + cuda::lane_index() % 16;
    const cuda::TokenHead place = call_.place_of(item.rows, row, item.kv_head);
    const char* start = call_.q.at(item.rows.batch, place.token, place.head);
    cuda::gather_into<16>(shared_.q, row_, call_.q, row < item.rows.count ? start : nullptr);
    cuda::commit_chunks();
  }

  /// A box may have slots that hold anything, and 0 x NaN would reach the output.
  FULMEN_DEVICE void clear_unreadable(typename LatentShared<T>::Block& block, Range readable) {
#pragma unroll 1
    for (int row = row_; row < row_ + 16; ++row) {
      if (row >= readable.begin && row < readable.end) continue;
      for (int column = 8 * cuda::lane_index(); column < kMaxWideHeadDim; column += 256) {
        cuda::store_chunk(block.address() + block.offset(row, column), {});
      }
    }
  }

  FULMEN_DEVICE void hand_over(const Operand<T, kLatentKeys>& probs, const Accumulator<8>& factors,
                               const cuda::RowSoftmax& softmax, bool last) {
    handovers_.wait_empty();
    shared_.probs.write(row_, 0, probs);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + cuda::fragment_row(cuda::lane_index(), half);
      const bool writes = cuda::lane_index() % 4 == 0;
      if (writes) shared_.factors[row] = factors[2 * half];
      if (!last) continue;
      const cuda::RowProbs total = softmax.row(half);
      if (writes) shared_.totals[row] = total;
    }
    fence_shared_for_async();
    handovers_.full().arrive_as_warp();
    handovers_.advance();
  }

  const cuda::PagedCall& call_;
  LatentShared<T>& shared_;
  int row_;  ///< The warp's first.
  Cursor<2> blocks_;
  Cursor<1> handovers_;
};

/// The whole job of a warp of the two warpgroups that hold half of the output's columns each.
template <typename T>
FULMEN_DEVICE void add_latent_values(const cuda::PagedCall& call, LatentShared<T>& shared,
                                     int warp) {
  constexpr int kColumns = kMaxWideHeadDim / 4;
  const int column = warp / 4 * 2 * kColumns;
  const int row = warp % 4 * 16 + cuda::fragment_row(cuda::lane_index(), 0);
  Cursor blocks(shared.block_pipeline);
  Cursor handovers(shared.prob_pipeline);
  for (typename LatentShared<T>::Queue::Reader items(shared.queue.pipeline);; items.release()) {
    const cuda::WorkItem& item = shared.queue.wait(items);
    int left = cuda::uniform(item.blocks.size());
    if (left == 0) return;
    // Two instructions, because a wider one needs more registers than the kernel starts with.
    Accumulator<kColumns> output[2] = {};
#pragma unroll 1
    for (;;) {
      handovers.wait_full();
      const float factors[] = {shared.factors[row], shared.factors[row + 8]};
      if (cuda::any_lane(factors[0] != 1.0F || factors[1] != 1.0F)) {
        output[0].scale_rows(factors);
        output[1].scale_rows(factors);
      }
      Operand<T, kLatentKeys> probs;
      shared.probs.read(warp % 4 * 16, probs);
      if (--left > 0) handovers.release();
      blocks.wait_full();
      const auto& block = shared.blocks[blocks.stage()];
      wgmma_fence(output[0], output[1], probs);
      multiply(output[0], probs, columns_of(block, column), Sum::kAdd);
      multiply(output[1], probs, columns_of(block, column + kColumns), Sum::kAdd);
      wgmma_commit();
      wgmma_wait<0>(output[0], output[1], probs);
      blocks.release();
      if (left == 0) break;
    }
    const cuda::RowProbs totals[] = {shared.totals[row], shared.totals[row + 8]};
    handovers.release();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      cuda::SplitResults<kColumns>::template close_whole<T>(
          call, item, warp % 4 * 16, column + i * kColumns, totals, output[i]);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(block_threads(3), 1)
    latent_kernel(const __grid_constant__ LatentArguments arguments) {
  auto& shared = dynamic_shared<LatentShared<T>>();
  const cuda::PagedCall& call = arguments.call;
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers();
  if (warp == 1 && elect_one()) prefetch_map(arguments.map);
  publish_barriers(false);
  cuda::pdl_trigger();

  if (warp < 4) {
    give_registers<40>();
    if (warp == 1) load_latent_blocks(arguments, shared);
    if (warp != 0) return;
    // Every other warp waits for its first work item from here, and so for the kernel before.
    cuda::pdl_wait();
    cuda::start_scheduler(shared.scheduler, call.plan);
    if (cuda::lane_index() != 0) return;
    for (int step = 0;; ++step) {
      const cuda::WorkItem item =
          shared.scheduler.next(call.plan, call.tasks, [&] { return atomicAdd(call.counter, 1); });
      shared.queue.push(step, item);
      if (item.blocks.empty()) return;
    }
  } else if (warp < 8) {
    cuda::prefetch_first_keys(call, static_cast<int>(threadIdx.x) - kWarpgroup, kWarpgroup);
    give_registers<120>();
    LatentScorer<T>(call, shared, warp - 4).run();
  } else {
    take_registers<176>();
    add_latent_values(call, shared, warp - 8);
  }
}

template <typename T>
void launch_latent(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                   const LatentPlan& plan, const cuda::Launch& launch) {
  using Shared = LatentShared<T>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  LatentArguments arguments{Shared::Block::map_of(params.cache.k, pool_shape(params)),
                            {params, mod_params, plan.schedule, plan.workspace}};
  if (plan.schedule.may_cut_tiles()) arguments.call.start_early(24 << 20, plan.schedule.workers);
  cuda::launch_items<latent_kernel<T>>(arguments, block_threads(3), sizeof(Shared), launch);
}

}  // namespace fulmen::kernels::sm90
