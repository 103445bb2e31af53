// How Hopper's warps wait for each other and for TMA: barriers, and the pipelines made of them.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/cluster.cuh"

namespace fulmen::kernels::sm90 {

inline constexpr int kWarpgroup = 128;

using cuda::load_from_block;
using cuda::meet_cluster;
using cuda::shared_address;
using cuda::sync_cluster;

/// True in one lane of a converged warp.
FULMEN_DEVICE bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

FULMEN_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// Makes freshly initialised barriers usable by all threads of the block, or of its cluster.
FULMEN_DEVICE void publish_barriers(bool clustered) {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (clustered) meet_cluster();
}

/// Orders this thread's writes to shared memory before later reads by wgmma or TMA.
FULMEN_DEVICE void fence_shared_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A producer warpgroup, then the consumers.
constexpr int block_threads(int consumers) { return (consumers + 1) * kWarpgroup; }

// A warpgroup's registers for each thread: the producer gives its own up for consumers to take.
constexpr int producer_registers(int consumers) { return consumers == 2 ? 40 : 32; }
constexpr int consumer_registers(int consumers) {
  const int at_launch = 512 / (consumers + 1) / 8 * 8;
  return (at_launch * (consumers + 1) - producer_registers(consumers)) / consumers / 8 * 8;
}
template <int kCount>
FULMEN_DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
FULMEN_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Named barriers; id 0 is __syncthreads's. `threads` counts those that sync and those that arrive.
FULMEN_DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
FULMEN_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// One lane arrives for its warp. compute-sanitizer's racecheck doesn't follow the order that
/// __syncwarp gives the other lanes, so in a debug build they all arrive.
#ifdef FULMEN_DEBUG_BARRIERS
inline constexpr int kArrivingLanes = 32;
#else
inline constexpr int kArrivingLanes = 1;
#endif
constexpr int arrivals_of(int warps) { return warps * kArrivingLanes; }

/// An mbarrier in shared memory. A phase ends when all arrivals and expected bytes are in.
class Barrier {
 public:
  FULMEN_DEVICE std::uint32_t address() const { return shared_address(&state_); }

  FULMEN_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  /// The condition is a predicate rather than a branch, which keeps the warp converged.
  FULMEN_DEVICE void arrive(bool condition = true) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(static_cast<int>(condition))
        : "memory");
  }

  /// Counts as arrivals_of(1).
  FULMEN_DEVICE void arrive_as_warp() {
    __syncwarp();
    arrive(cuda::lane_index() < kArrivingLanes);
  }

  /// Arrives on this barrier's twin in block `rank` of the cluster.
  FULMEN_DEVICE void arrive_at(int rank, bool condition) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 twin; setp.ne.b32 p, %2, 0;"
        "  mapa.shared::cluster.u32 twin, %0, %1;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank), "r"(static_cast<int>(condition))
        : "memory");
  }

  FULMEN_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  FULMEN_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits until the phase of this parity has ended.
  FULMEN_DEVICE void wait(int parity) {
#ifdef FULMEN_DEBUG_BARRIERS
    // Traps after ten seconds, which even a kernel under the sanitizer doesn't wait.
    asm volatile(
        "{ .reg .pred p; .reg .b64 now, limit; mov.b64 now, %%globaltimer;\n"
        "  add.s64 limit, now, 10000000000;\n"
        "RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
        "  nanosleep.u32 1000; mov.b64 now, %%globaltimer; setp.lt.s64 p, now, limit;\n"
        "  @p bra RETRY; trap;\n"
        "DONE: }" ::"r"(address()),
        "r"(parity)
        : "memory");
#else
    asm volatile(
        "{ .reg .pred p;\n"
        "RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY; }" ::"r"(
            address()),
        "r"(parity)
        : "memory");
#endif
  }

 private:
  std::uint64_t state_;
};

/// The barriers of a ring of buffers that one side fills and the other empties.
template <int kStages>
struct Pipeline {
  Barrier full[kStages];
  Barrier empty[kStages];

  FULMEN_DEVICE void init(int fillers, int emptiers) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(fillers);
      empty[stage].init(emptiers);
    }
  }
};

/// A thread's place in a pipeline. Both sides visit every stage in the same order.
template <int kStages>
class Cursor {
 public:
  FULMEN_DEVICE explicit Cursor(Pipeline<kStages>& pipeline, unsigned visited = 0)
      : pipeline_(&pipeline),
        count_(kPowerOfTwo ? visited : visited / kStages * 0x100 + visited % kStages) {}

  FULMEN_DEVICE int stage() const { return kPowerOfTwo ? count_ % kStages : count_ & 0xff; }
  FULMEN_DEVICE Barrier& full() const { return pipeline_->full[stage()]; }
  FULMEN_DEVICE Barrier& empty() const { return pipeline_->empty[stage()]; }

  FULMEN_DEVICE void wait_full() const { full().wait(parity()); }
  /// Passes at once on the first lap.
  FULMEN_DEVICE void wait_empty() const { empty().wait(parity() ^ 1); }

  FULMEN_DEVICE void advance() {
    count_ += kPowerOfTwo || stage() + 1 < kStages ? 1 : 0x100 - stage();
  }

  FULMEN_DEVICE Cursor next() const {
    Cursor cursor = *this;
    cursor.advance();
    return cursor;
  }

  /// Hands the stage back for the warp, and moves on.
  FULMEN_DEVICE void release() {
    empty().arrive_as_warp();
    advance();
  }

  /// The same for a stage that all `blocks` of the cluster fill together, and that only wgmma
  /// reads. It is one arrival in each block.
  FULMEN_DEVICE void release_to_cluster(int blocks) {
    empty().arrive_at(cuda::lane_index() & (blocks - 1), cuda::lane_index() < blocks);
    advance();
  }

  /// Waits until every stage has come back. A block must outlive its neighbour's arrivals.
  FULMEN_DEVICE void drain() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i, advance()) wait_empty();
  }

 private:
  static constexpr bool kPowerOfTwo = (kStages & (kStages - 1)) == 0;

  FULMEN_DEVICE int parity() const { return count_ / (kPowerOfTwo ? kStages : 0x100) % 2; }

  Pipeline<kStages>* pipeline_;
  unsigned count_;  ///< The lap and the stage, in one register.
};

/// Warpgroups take turns to issue their products, in a circle. Left to themselves they fall into
/// step, and then all do their arithmetic at once while the tensor cores stand idle.
template <int kGroups>
class PingPong {
 public:
  /// Uses named barriers 1 to kGroups. Group 0 goes first.
  FULMEN_DEVICE explicit PingPong(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }
  FULMEN_DEVICE void wait() const { named_sync(1 + group_, 2 * kWarpgroup); }
  FULMEN_DEVICE void pass() const {
    named_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroup);
  }

 private:
  int group_;
};

}  // namespace fulmen::kernels::sm90
