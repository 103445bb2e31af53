// How a block of 1,024 threads searches a long row of floats without sorting it.
//
// Floats are compared as ordered integer keys, and what they weigh is an integer too. Sums are then
// exact, so no result depends on the order in which threads or atomics run.
#pragma once

#include <cstdint>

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

/// All threads of the block must make the same calls.
class BlockSearch {
 public:
  static constexpr int kThreads = 1024;
  static constexpr int kBins = 2 * kThreads;

  struct Shared {
    std::uint32_t low[kBins], high[kBins];  ///< Shared memory adds only 32 bits natively.
    Mass warps[32];
    Mass needed;
    int found;
  };

  FULMEN_DEVICE BlockSearch(const float* row, int size, Shared& shared)
      : row_(row), size_(size), shared_(shared) {}

  /// Calls visit(index, value) for the thread's own elements.
  template <typename Visit>
  FULMEN_DEVICE void for_each(const Visit& visit) const {
    for_each_in(thread(), size_, kThreads, visit);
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
    const auto larger = [](Mass a, Mass b) { return max(a, b); };
    return {over_warp(of_each_warp(over_warp(own.bits, larger)), larger)};
  }

  FULMEN_DEVICE Mass sum(Mass own) const { return scan(own).total; }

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
      shared_.low[upper] = shared_.low[upper - 1] = 0;
      shared_.high[upper] = shared_.high[upper - 1] = 0;
      __syncthreads();
      for_each([&](int, float x) {
        const Key key = key_of(x);
        if (key >= least && (key & known) == prefix) add_to_bin((key >> shift) % kBins, weigh(x));
      });
      __syncthreads();

      const Mass first = bin(upper);
      const Mass own = first + bin(upper - 1);
      const Scan sums = scan(own);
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
    int begin = 0;
    for (int end = size_; end - begin > 1;) {
      const int part = ceil_div(end - begin, 32);
      const int first = begin + thread() / 32 * part;
      Mass own = 0;
      for_each_in(first + lane_index(), min(first + part, end), 32,
                  [&](int, float x) { own += weigh(x); });
      const Scan sums = scan(own);
      if (end - begin == size_) needed = goal(sums.total);
      begin = agree(needed > sums.before && needed <= sums.before + own, first,
                    needed - sums.before_warp, needed);
      end = min(begin + part, end);
    }
    return begin;
  }

 private:
  struct Scan {
    Mass before, before_warp, total;
  };

  static FULMEN_DEVICE int thread() { return static_cast<int>(threadIdx.x); }

  /// Loads come in batches, as one block has only its own to hide their latency.
  template <typename Visit>
  FULMEN_DEVICE void for_each_in(int first, int end, int step, const Visit& visit) const {
    constexpr int kBatch = 16;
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

  template <typename Combine>
  static FULMEN_DEVICE Mass over_warp(Mass x, const Combine& combine) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      x = combine(x, __shfl_xor_sync(kWholeWarp, x, distance));
    }
    return x;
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
    const auto low = static_cast<std::uint32_t>(mass);
    const auto high =
        static_cast<std::uint32_t>((mass + atomicAdd(&shared_.low[index], low)) >> 32);
    if (high != 0) atomicAdd(&shared_.high[index], high);
  }

  FULMEN_DEVICE Mass bin(int index) const {
    return Mass{shared_.high[index]} << 32 | shared_.low[index];
  }

  const float* row_;
  int size_;
  Shared& shared_;
};

}  // namespace fulmen::kernels::cuda
