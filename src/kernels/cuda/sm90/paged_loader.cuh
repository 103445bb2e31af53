// The paged kernel's loading warpgroup. Each warp brings a quarter of every block's rows.
#pragma once

#include "kernels/cuda/sm90/paged_layout.cuh"
#include "kernels/cuda/sm90/tma.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, int kHeadDim>
class PagedLoader {
 public:
  using Shared = PagedShared<T, kHeadDim>;

  FULMEN_DEVICE PagedLoader(const PagedArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  FULMEN_DEVICE void run() {
    cudaGridDependencySynchronize();
    if (warp_ == 0) start_scheduler();
    for (int step = 0;; ++step) {
      if (threadIdx.x == 0) shared_.queue.push(step, next_piece());
      __syncwarp();
      PieceQueue::Reader reader(shared_.queue.pipeline, step);
      const cuda::Piece& piece = shared_.queue.wait(reader);
      if (piece.blocks.empty()) break;
      if (is_fp8()) {
        load_piece<true>(piece);
      } else {
        load_piece<false>(piece);
      }
      reader.release();
    }
    wait_chunks<0>();
    if (!is_fp8()) return;
#pragma unroll 1
    for (int turn = greater(turn_ - kRawStages, 0); turn < turn_; ++turn) widen(turn);
  }

 private:
  using Block = typename Shared::Block;
  static constexpr int kKeys = Block::kRows;
  static constexpr int kRows = kKeys / 4;
  static constexpr int kRawStages = Shared::kConfig.raw_stages;
  static constexpr int kRawChunks = kHeadDim / 16;

  FULMEN_DEVICE bool is_fp8() const { return arguments_.k.element_bytes == 1; }

  /// Blocks of keys and of values take turns.
  FULMEN_DEVICE auto cursor_at(int turn) const {
    return Cursor(shared_.pipelines[turn & 1], turn >> 1);
  }

  FULMEN_DEVICE void start_scheduler() {
    const int lane = cuda::lane_index();
    cuda::PagedWork total = cuda::PieceScheduler::work_of_run(arguments_.plan, lane);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const cuda::PagedWork before{__shfl_up_sync(cuda::kWholeWarp, total.shared_blocks, distance),
                                   __shfl_up_sync(cuda::kWholeWarp, total.whole_tiles, distance)};
      if (lane >= distance) total = total.plus(before);
    }
    shared_.scheduler.set_total(lane, total);
    __syncwarp();
    if (lane == 0) shared_.scheduler.start(arguments_.plan, static_cast<int>(blockIdx.x));
  }

  FULMEN_DEVICE cuda::Piece next_piece() {
    return shared_.scheduler.next(arguments_.plan, arguments_.results.tasks,
                                  [&] { return atomicAdd(arguments_.counter, 1); });
  }

  template <bool kFp8>
  FULMEN_DEVICE void load_piece(const cuda::Piece& piece) {
    const PageTable& table = arguments_.plan.table;
    const Range keys{cuda::uniform(piece.keys.begin), cuda::uniform(piece.keys.end)};
    const int end = cuda::uniform(piece.blocks.end) * kKeys;
    const int head = cuda::uniform(piece.kv_head);
    const Reuse reuse = cuda::uniform(piece.read_once) ? Reuse::kNone : Reuse::kNormal;
    const int own_row = warp_ * kRows + cuda::lane_index() % kRows;
    const auto readable = [&](int key) { return key >= keys.begin && key < keys.end; };
    // The entry is only fetched here; it is first looked at a block later, when it has come.
    const auto fetch_entry = [&](int key) {
      return readable(key) ? page_entry(table, piece.index, key) : 0;
    };

    int first = cuda::uniform(piece.blocks.begin) * kKeys;
    for (int entry = fetch_entry(first + own_row); first < end; first += kKeys) {
      const int key = first + own_row;
      const MapPlace place{key % table.page_size, head, clamped(entry, 0, table.pages - 1)};
      entry = fetch_entry(key + kKeys);
      const bool whole = first >= keys.begin && first + kKeys <= keys.end;
#pragma unroll
      for (int half = 0; half < 2; ++half, ++turn_) {
        const RowSource& pool = half == 0 ? arguments_.k : arguments_.v;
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
    }
  }

  FULMEN_DEVICE Block& claim(int turn) {
    const auto cursor = cursor_at(turn);
    cursor.wait_empty();
    return shared_.blocks[turn & 1][cursor.stage()];
  }

  /// The first lane of every kPageBoxRows brings them all.
  FULMEN_DEVICE void load_boxes(const CUtensorMap& map, MapPlace place, int row, Reuse reuse) {
    Block& block = claim(turn_);
    Barrier& full = cursor_at(turn_).full();
    if (cuda::lane_index() % kPageBoxRows == 0 && cuda::lane_index() < kRows) {
      full.expect(kPageBoxRows * kHeadDim * sizeof(T));
      load_tile(block, map, place, full, reuse, row);
    }
    full.arrive_as_warp();
  }

  FULMEN_DEVICE void load_rows(const RowSource& pool, const char* start) {
    gather_into<kRows>(claim(turn_), warp_ * kRows, pool, start);
    Barrier& full = cursor_at(turn_).full();
    expect_chunks(full);
    full.arrive_as_warp();
  }

  /// A thread widens the very chunks that it loaded, so raw blocks need no barrier.
  FULMEN_DEVICE void load_raw(const RowSource& pool, const char* start) {
    if (turn_ >= kRawStages) {
      wait_chunks<kRawStages - 1>();
      widen(turn_ - kRawStages);
    }
    const std::uint32_t own = shared_address(&shared_.raw[turn_ % kRawStages][0][threadIdx.x]);
    gather_rows<kRows, kRawChunks>(
        pool, start, [&](int step, auto) { return own + step * kWarpgroup * sizeof(uint4); });
    commit_chunks();
  }

  FULMEN_DEVICE void widen(int turn) {
    const auto& raw = shared_.raw[turn % kRawStages];
    constexpr int kSteps = kRows * kRawChunks / 32;
    constexpr int kAhead = lesser(kSteps, 2);
    uint4 chunks[kSteps];
#pragma unroll
    for (int step = 0; step < kAhead; ++step) chunks[step] = raw[step][threadIdx.x];

    const unsigned lane = fresh_lane();
    const std::uint32_t block = claim(turn).address();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step + kAhead < kSteps) chunks[step + kAhead] = raw[step + kAhead][threadIdx.x];
      const ChunkPlace<kRawChunks> place(step, lane);
      uint4 bytes = chunks[step];
      // Lanes that write one row of two panels would meet in the same banks, so in every second
      // panel they start with the chunk's second half.
      const bool swapped = kRawChunks > 4 && (place.chunk & 4) != 0;
      if (swapped) bytes = {bytes.z, bytes.w, bytes.x, bytes.y};
      const std::uint32_t first =
          block + Block::offset(warp_ * kRows + place.row, 16 * place.chunk + (swapped ? 8 : 0));
      store_chunk(first, widened(bytes.x, bytes.y));
      store_chunk(first ^ 16, widened(bytes.z, bytes.w));
    }
    cursor_at(turn).full().arrive_as_warp();
  }

  static FULMEN_DEVICE uint4 widened(std::uint32_t low, std::uint32_t high) {
    const uint2 first = cuda::widen_fp8<T>(low);
    const uint2 second = cuda::widen_fp8<T>(high);
    return {first.x, first.y, second.x, second.y};
  }

  const PagedArguments& arguments_;
  Shared& shared_;
  int warp_;
  int turn_ = 0;  ///< The blocks loaded so far, keys and values each counted.
};

}  // namespace fulmen::kernels::sm90
