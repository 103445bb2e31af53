// The paged kernel's loading warpgroup. Each warp brings a quarter of every block's rows.
#pragma once

#include "kernels/cuda/device/sm90/tma.cuh"
#include "kernels/cuda/paged/prefetch.cuh"
#include "kernels/cuda/paged/sm90/layout.cuh"

namespace fulmen::kernels::sm90 {

/// Holds the barrier's phase open until this thread's chunks have landed. It is not an arrival.
FULMEN_DEVICE void expect_chunks(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

template <typename T, int kHeadDim>
class PagedLoader {
 public:
  using Shared = PagedShared<T, kHeadDim>;

  FULMEN_DEVICE PagedLoader(const PagedArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), call_(arguments.call), shared_(shared), warp_(warp) {}

  FULMEN_DEVICE void run() {
    cudaGridDependencySynchronize();
    if (warp_ == 0 && !arguments_.direct) cuda::start_scheduler(shared_.scheduler, call_.plan);
    announce(0);
    for (int step = 0;; ++step) {
      WorkQueue::Reader reader(shared_.queue.pipeline, step);
      const cuda::WorkItem& item = shared_.queue.wait(reader);
      if (item.blocks.empty()) break;
      if (step > 0) prefetch_queries(item);
      if (is_fp8()) {
        load_item<true>(item, step);
      } else {
        load_item<false>(item, step);
      }
      reader.release();
    }
    cuda::wait_chunks<0>();
    if (!is_fp8()) return;
#pragma unroll 1
    for (int turn = max(turn_ - kRawLead, 0); turn < turn_; ++turn) dequantize(turn);
  }

 private:
  using Block = typename Shared::Block;
  static constexpr int kKeys = Block::kRows;
  static constexpr int kRows = kKeys / 4;
  static constexpr int kRawLead = Shared::kConfig.raw_lead();
  static constexpr int kRawChunks = Block::kColumns / 16;
  static constexpr int kRawSteps = kRows * kRawChunks / 32;
  static constexpr int kBoxRows = Shared::kConfig.box_rows();
  static constexpr bool kWide = Shared::kConfig.wide();
  using RawPlace = cuda::ChunkPlace<kRawChunks>;

  FULMEN_DEVICE bool is_fp8() const { return call_.k.element_bytes == 1; }
  FULMEN_DEVICE auto cursor_at(int turn) const { return Cursor(shared_.pipeline, turn); }

  FULMEN_DEVICE cuda::WorkItem direct_item() const {
    const auto [sequence, kv_head, part] = arguments_.direct_place();
    const cuda::WorkItem tile = call_.plan.tile_of(sequence, kv_head);
    return arguments_.direct_parts == 1 ? tile : call_.plan.split_item(tile, part, call_.tasks);
  }

  FULMEN_DEVICE cuda::WorkItem next_item(int step) {
    if (arguments_.direct) return step == 0 ? direct_item() : cuda::WorkItem{};
    return shared_.scheduler.next(call_.plan, call_.tasks,
                                  [&] { return atomicAdd(call_.counter, 1); });
  }

  FULMEN_DEVICE void announce(int step) {
    if (threadIdx.x == 0) shared_.queue.push(step, next_item(step));
    __syncwarp();
  }

  /// The consumers have only one softmax's time to load them.
  FULMEN_DEVICE void prefetch_queries(const cuda::WorkItem& item) const {
    if (!call_.q.chunked) return;
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x); row < item.rows.count; row += kWarpgroup) {
      const cuda::TokenHead place = call_.place_of(item.rows, row, item.kv_head);
      cuda::prefetch_row(call_.q, item.rows.batch, place.token, place.head);
    }
  }

  template <bool kFp8>
  FULMEN_DEVICE void load_item(const cuda::WorkItem& item, int step) {
    const PageTable& table = call_.plan.table;
    const Range keys{cuda::uniform(item.keys.begin), cuda::uniform(item.keys.end)};
    const int end = cuda::uniform(item.blocks.end) * kKeys;
    const int head = cuda::uniform(item.kv_head);
    const bool shares_keys = call_.plan.kv_heads > 1 && call_.k.tensor.head_stride == 0;
    const Reuse reuse =
        cuda::uniform(item.read_once) && !shares_keys ? Reuse::kNone : Reuse::kNormal;
    const int own_row = warp_ * kRows + cuda::lane_index() % kRows;
    const auto readable = [&](int key) { return key >= keys.begin && key < keys.end; };
    // The entry is only fetched here; it is first looked at a block later, when it has come.
    const auto fetch_entry = [&](int key) {
      return readable(key) ? *call_.plan.entry_of(item.index, key) : 0;
    };

    int first = cuda::uniform(item.blocks.begin) * kKeys;
    // The consumers need the next work item as soon as they have this one's last scores.
    const int announce_after = max(first, end - 2 * kKeys);
    for (int entry = fetch_entry(first + own_row); first < end; first += kKeys) {
      const int key = first + own_row;
      const MapPlace place{key % call_.plan.page_size, head, clamped(entry, 0, table.pages - 1)};
      entry = fetch_entry(key + kKeys);
      const bool whole = first >= keys.begin && first + kKeys <= keys.end;
#pragma unroll
      for (int half = 0; half < 2; ++half, ++turn_) {
        if (kWide && half == 1 && arguments_.values_in_keys) break;
        const cuda::RowSource& pool = half == 0 ? call_.k : call_.v;
        if (!kFp8 && whole && arguments_.by_tma) {
          load_boxes(half == 0 ? arguments_.k_map : arguments_.v_map, place, own_row, reuse);
          continue;
        }
        const char* start = readable(key) ? pool.at(place.batch, place.row, head) : nullptr;
        if constexpr (kFp8) {
          load_raw(pool, start);
        } else {
          load_rows(pool, start);
        }
      }
      if (first == announce_after) announce(step + 1);
    }
  }

  FULMEN_DEVICE Block& claim(int turn) {
    const auto cursor = cursor_at(turn);
    cursor.wait_empty();
    return shared_.blocks[cursor.stage()];
  }

  /// The first lane of every kBoxRows brings them all.
  FULMEN_DEVICE void load_boxes(const CUtensorMap& map, MapPlace place, int row, Reuse reuse) {
    Block& block = claim(turn_);
    Barrier& full = cursor_at(turn_).full();
    if (cuda::lane_index() % kBoxRows == 0 && cuda::lane_index() < kRows) {
      full.expect(kBoxRows * Block::kColumns * sizeof(T));
      load_tile(block, map, place, full, reuse, row);
    }
    full.arrive_as_warp();
  }

  FULMEN_DEVICE void load_rows(const cuda::RowSource& pool, const char* start) {
    cuda::gather_into<kRows>(claim(turn_), warp_ * kRows, pool, start);
    Barrier& full = cursor_at(turn_).full();
    expect_chunks(full);
    full.arrive_as_warp();
  }

  /// Lanes that write one row of two panels would meet in the same banks, so in every second panel
  /// they start with the chunk's second half.
  static FULMEN_DEVICE bool swaps(RawPlace place) {
    return kRawChunks > 4 && (place.chunk & 4) != 0;
  }

  /// Where in a block the first half that a lane writes goes. The other lies beside it.
  FULMEN_DEVICE int dequantized_offset(RawPlace place) const {
    return Block::offset(warp_ * kRows + place.row, 16 * place.chunk + (swaps(place) ? 8 : 0));
  }

  FULMEN_DEVICE uint4* raw_chunk(int turn, int step, RawPlace place) const {
    if constexpr (kWide) {
      return reinterpret_cast<uint4*>(shared_.blocks[cursor_at(turn).stage()].bytes +
                                      dequantized_offset(place));
    } else {
      return shared_.raw + turn % kRawLead * kRawSteps * kWarpgroup + threadIdx.x +
             step * kWarpgroup;
    }
  }

  /// A thread dequantises the very chunks that it loaded, so raw blocks need no barrier.
  FULMEN_DEVICE void load_raw(const cuda::RowSource& pool, const char* start) {
    if (turn_ >= kRawLead) {
      cuda::wait_chunks<kRawLead - 1>();
      dequantize(turn_ - kRawLead);
    }
    if (kWide) claim(turn_);
    cuda::gather_rows<kRows, kRawChunks>(pool, start, [&](int step, RawPlace place) {
      return shared_address(raw_chunk(turn_, step, place));
    });
    cuda::commit_chunks();
  }

  FULMEN_DEVICE void dequantize(int turn) {
    constexpr int kAhead = min(kRawSteps, 2);
    const unsigned lane = cuda::fresh_lane();
    uint4 chunks[kRawSteps];
    const auto fetch = [&](int step) { chunks[step] = *raw_chunk(turn, step, {step, lane}); };
#pragma unroll
    for (int step = 0; step < kAhead; ++step) fetch(step);

    if (!kWide) claim(turn);
    const std::uint32_t block = shared_.blocks[cursor_at(turn).stage()].address();
#pragma unroll
    for (int step = 0; step < kRawSteps; ++step) {
      if (step + kAhead < kRawSteps) fetch(step + kAhead);
      const RawPlace place(step, lane);
      uint4 bytes = chunks[step];
      if (swaps(place)) bytes = {bytes.z, bytes.w, bytes.x, bytes.y};
      const std::uint32_t first = block + dequantized_offset(place);
      cuda::store_chunk(first, dequantized(bytes.x, bytes.y));
      cuda::store_chunk(first ^ 16, dequantized(bytes.z, bytes.w));
    }
    cursor_at(turn).full().arrive_as_warp();
  }

  static FULMEN_DEVICE uint4 dequantized(std::uint32_t low, std::uint32_t high) {
    const uint2 first = cuda::dequantize_fp8<T>(low);
    const uint2 second = cuda::dequantize_fp8<T>(high);
    return {first.x, first.y, second.x, second.y};
  }

  const PagedArguments& arguments_;
  const cuda::PagedCall& call_;
  Shared& shared_;
  int warp_;
  int turn_ = 0;  ///< The blocks loaded so far, keys and values each counted.
};

}  // namespace fulmen::kernels::sm90
