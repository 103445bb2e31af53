// How a cluster of blocks of 1,024 threads searches a long row of floats without sorting it.
//
// Floats are compared as ordered integer keys, and what they weigh is an integer too. Sums are then
// exact, so no result depends on the order in which threads or atomics run, or on the number of
// blocks.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/cluster.cuh"
#include "kernels/cuda/device/numeric.cuh"
#include "kernels/portable.h"

namespace fulmen::kernels::cuda {

using Key = std::uint32_t;
using Mass = unsigned long long;

/// Keys are in the order of their floats. Both zeros have one key, and NaN the largest.
FULMEN_DEVICE Key key_of(float x) {
  const Key bits = __float_as_uint(x == 0.0F ? 0.0F : x);
  return x != x ? ~Key{0} : bits ^ (bits >> 31 != 0 ? ~Key{0} : Key{1} << 31);
}

/// An element's key and index. Larger values rank higher, and among equals the lower index.
struct Rank {
  Mass bits;

  FULMEN_DEVICE static Rank of(int index, float x) {
    return {Mass{key_of(x)} << 32 | ~static_cast<Key>(index)};
  }
  FULMEN_DEVICE int index() const { return static_cast<int>(~static_cast<Key>(bits)); }
  FULMEN_DEVICE float value() const {
    const auto key = static_cast<Key>(bits >> 32);
    return __uint_as_float(key ^ (key >> 31 != 0 ? Key{1} << 31 : ~Key{0}));
  }
};

/// Each block has a slice of the row. All threads of the cluster must make the same calls, and end
/// with `leave`.
class BlockSearch {
 public:
  static constexpr int kThreads = 1024;
  static constexpr int kBins = 2 * kThreads;

  struct Shared {
    /// The low and high halves of two bins' masses: shared memory adds only 32 bits natively.
    uint4 pairs[kThreads];
    uint4 posted[2];  ///< For the other blocks, in turns.
    Mass warps[32];
    Mass needed;
    int found;
  };

  /// A row's size, and how it is cut.
  struct Slices {
    int size;
    int blocks;  ///< A power of two.
    int each;
  };

  FULMEN_DEVICE BlockSearch(const float* row, const Slices& slices, Shared& shared)
      : row_(row), slices_(slices), shared_(shared) {}

  FULMEN_DEVICE bool owns(int index) const { return index >= own_begin() && index < own_end(); }

  /// A block's shared memory must outlast the others' reads.
  FULMEN_DEVICE void leave() const {
    if (slices_.blocks > 1) meet_cluster();
  }

  /// Calls visit(index, value) for the thread's own elements.
  template <typename Visit>
  FULMEN_DEVICE void for_each(const Visit& visit) const {
    for_each_in(own_begin() + thread(), own_end(), kThreads, visit);
  }

  /// The thread's highest rank up to `limit`.
  FULMEN_DEVICE Rank own_best(Rank limit = {~Mass{0}}) const {
    Mass best = 0;
    for_each([&](int index, float x) {
      const Mass rank = Rank::of(index, x).bits;
      if (rank <= limit.bits) best = max(best, rank);
    });
    return {best};
  }

  FULMEN_DEVICE Rank best_of(Rank own) const {
    return {largest(of_each_block(largest(of_each_warp(largest(own.bits)))))};
  }

  FULMEN_DEVICE Mass sum(Mass own) const {
    return __shfl_sync(kWholeWarp, running_sum(of_each_block(scan(own).total)), 31);
  }

  /// The largest key from which up the masses reach goal(total). Keys below `least` don't count,
  /// and the goal is between 1 and the total. It finds 11 bits of the key in each pass.
  template <typename Weigh, typename Goal>
  FULMEN_DEVICE Key edge(Key least, const Weigh& weigh, const Goal& goal) const {
    Key prefix = 0;
    Key known = 0;
    Mass needed = 0;
#pragma unroll 1
    for (int pass = 0; pass < 3; ++pass) {
      const int shift = max(21 - 11 * pass, 0);
      const int upper = kBins - 1 - 2 * thread();  // The thread's bins: this and the one below.
      uint4& pair = shared_.pairs[upper / 2];
      pair = {};
      __syncthreads();
      for_each([&](int, float x) {
        const Key key = key_of(x);
        if (key >= least && (key & known) == prefix) add_to_bin((key >> shift) % kBins, weigh(x));
      });
      slices_.blocks > 1 ? sync_cluster() : __syncthreads();

      Mass first = 0;
      Mass own = 0;
#pragma unroll 2
      for (int other = 0; other < slices_.blocks; ++other) {
        const uint4 bins = slices_.blocks > 1 ? load_from_block(&pair, other, true) : pair;
        first += joined(bins.z, bins.w);
        own += joined(bins.x, bins.y);
      }
      own += first;
      const Scan sums = scan(own);
      if (slices_.blocks > 1) meet_cluster();  // The bins may now be cleared.
      if (pass == 0) needed = goal(sums.total);
      const Mass rest = needed - sums.before;
      const int found =
          agree(needed > sums.before && rest <= own, rest <= first ? upper : upper - 1,
                rest <= first ? rest : rest - first, needed);
      prefix |= static_cast<Key>(found) << shift;
      known |= Key{kBins - 1} << shift;
    }
    return prefix;
  }

  /// The first index at which the masses reach goal(total). Each pass narrows it to one warp's
  /// part.
  template <typename Weigh, typename Goal>
  FULMEN_DEVICE int first_reaching(const Weigh& weigh, const Goal& goal) const {
    Mass needed = 0;
    int begin = own_begin();
    for (int end = own_end(); needed == 0 || end - begin > 1;) {
      const int part = ceil_div(end - begin, 32);
      const int first = begin + thread() / 32 * part;
      Mass own = 0;
      for_each_in(first + lane_index(), min(first + part, end), 32,
                  [&](int, float x) { own += weigh(x); });
      const Scan sums = scan(own);
      if (needed == 0) {
        const Mass totals = running_sum(of_each_block(sums.total));
        const Mass before = __shfl_sync(kWholeWarp, totals, block()) - sums.total;
        needed = goal(__shfl_sync(kWholeWarp, totals, 31)) - before;
        if (needed - 1 >= sums.total) {  // It lies in another block's slice.
          begin = 0;
          break;
        }
      }
      begin = agree(needed > sums.before && needed <= sums.before + own, first,
                    needed - sums.before_warp, needed);
      end = min(begin + part, end);
    }
    return static_cast<int>(largest(of_each_block(begin)));
  }

 private:
  struct Scan {
    Mass before, before_warp, total;
  };

  static FULMEN_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
  FULMEN_DEVICE int block() const { return static_cast<int>(blockIdx.x) & (slices_.blocks - 1); }
  FULMEN_DEVICE int own_begin() const { return block() * slices_.each; }
  FULMEN_DEVICE int own_end() const { return min(own_begin() + slices_.each, slices_.size); }
  static FULMEN_DEVICE Mass joined(std::uint32_t low, std::uint32_t high) {
    return Mass{high} << 32 | low;
  }

  /// Loads come in batches, as one block has only its own to hide their latency.
  template <typename Visit>
  FULMEN_DEVICE void for_each_in(int first, int end, int step, const Visit& visit) const {
    constexpr int kBatch = 12;
#pragma unroll 1
    for (; first < end; first += kBatch * step) {
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = row_[min(first + i * step, end - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step < end) visit(first + i * step, values[i]);
      }
    }
  }

  /// In the warp.
  static FULMEN_DEVICE Mass largest(Mass x) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      x = max(x, __shfl_xor_sync(kWholeWarp, x, distance));
    }
    return x;
  }

  /// Gives lane i the value of block i, and further lanes 0.
  FULMEN_DEVICE Mass of_each_block(Mass x) const {
    if (slices_.blocks == 1) return lane_index() == 0 ? x : 0;
    uint4& posted = shared_.posted[turn_ ^= 1];
    if (thread() == 0) posted = {static_cast<Key>(x), static_cast<Key>(x >> 32)};
    sync_cluster();
    const uint4 words = load_from_block(&posted, lane_index() & (slices_.blocks - 1),
                                        lane_index() < slices_.blocks);
    return joined(words.x, words.y);
  }

  /// Gives lane i the last lane's value of warp i.
  FULMEN_DEVICE Mass of_each_warp(Mass x) const {
    __syncthreads();
    if (lane_index() == 31) shared_.warps[thread() / 32] = x;
    __syncthreads();
    return shared_.warps[lane_index()];
  }

  static FULMEN_DEVICE Mass running_sum(Mass x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const Mass lower = __shfl_up_sync(kWholeWarp, x, distance);
      if (lane_index() >= distance) x += lower;
    }
    return x;
  }

  FULMEN_DEVICE Scan scan(Mass own) const {
    const Mass in_warp = running_sum(own);
    const Mass warp = of_each_warp(in_warp);
    const Mass warps = running_sum(warp);
    const Mass before_warp = __shfl_sync(kWholeWarp, warps - warp, thread() / 32);
    return {before_warp + in_warp - own, before_warp, __shfl_sync(kWholeWarp, warps, 31)};
  }

  /// Tells all what the one thread that `has_it` found, and the mass still needed inside that.
  FULMEN_DEVICE int agree(bool has_it, int found, Mass rest, Mass& needed) const {
    if (has_it) {
      shared_.found = found;
      shared_.needed = rest;
    }
    __syncthreads();
    needed = shared_.needed;
    return shared_.found;
  }

  FULMEN_DEVICE void add_to_bin(int index, Mass mass) const {
    std::uint32_t* halves = reinterpret_cast<std::uint32_t*>(shared_.pairs) + 2 * index;
    const auto low = static_cast<std::uint32_t>(mass);
    const auto high = static_cast<std::uint32_t>((mass + atomicAdd(halves, low)) >> 32);
    if (high != 0) atomicAdd(halves + 1, high);
  }

  const float* row_;
  const Slices& slices_;
  mutable int turn_ = 0;
  Shared& shared_;
};

}  // namespace fulmen::kernels::cuda
