// The cost model by which dense attention's kernels and their plans are chosen.
//
// Times are nanoseconds on an H100: a least-squares fit to every plan's time on random shapes.
// Choices depend on their ratios alone, which change little from card to card.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/cuda/attention/workload.h"

namespace fulmen::kernels::cuda {

/// A tile holds some rows, and in each step meets others that stream past.
struct TileWork {
  int held = 0;
  int streamed = 0;
  int head_dim = 0;
  bool score_mod = false;
};

/// What each part of a tile's work costs in one kernel.
struct Rates {
  double tile = 0;
  double held_element = 0;
  double step = 0;
  double streamed_element = 0;
  double score = 0;
  double score_mod = 0;  ///< On top of `score`.
  double product = 0;    ///< For each score and column of the head.
};

/// The time that a multiprocessor needs for the tiles of `heads` heads, `resident` at a time.
inline double tiles_time(const Rates& rates, const TileWork& work, const Steps& steps, double heads,
                         int resident = 1) {
  const double start = rates.tile + rates.held_element * work.held * work.head_dim;
  const double score =
      rates.score + (work.score_mod ? rates.score_mod : 0) + rates.product * work.head_dim;
  const double step =
      rates.step + work.streamed * (rates.streamed_element * work.head_dim + score * work.held);
  const double mean = start + steps.mean * step;
  const double longest = start + steps.most * step;
  // Equal tiles run in whole waves. The more they differ, the better the short ones fill the last.
  const double waves = heads * steps.tiles / resident;
  const double whole = std::ceil(waves);
  return max(longest, whole * mean - (whole - waves) * min(longest - mean, mean));
}

/// Two limits on one time. Where they are close, neither hides the other completely.
inline double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

inline constexpr double kLaunchTime = 4300;
inline constexpr double kBytesPerTime = 21;

/// A kernel that moves `bytes` while it computes.
inline double kernel_time(double compute, double bytes) {
  return kLaunchTime + overlapped(compute, bytes / kBytesPerTime);
}

inline constexpr double kPartTime = 0.62;
inline constexpr double kPartBytesPerTime = 11;

/// Writing fp32 parts of a 16-bit tensor of `bytes`, and combining them.
inline double parts_time(int parts, double bytes) {
  return parts == 0 ? 0 : kLaunchTime + parts * (kPartTime + 2 * bytes / kPartBytesPerTime);
}

/// Keeps the cheapest of the plans that it is offered.
template <typename Plan>
struct Cheapest {
  Plan plan;
  double time = std::numeric_limits<double>::infinity();

  void offer(const Plan& other, double other_time) {
    if (other_time < time) plan = other, time = other_time;
  }
};

/// Visits the numbers of splits that are worth a thought: 1, and those that just fill a few waves.
template <typename Visit>
void for_splits(double tiles, int resident, int most, const Visit& visit) {
  int last = 1;
  visit(last);
  for (const double waves : {0.5, 1.0, 2.0, 3.0}) {
    const int splits = static_cast<int>(min<double>(waves * resident / tiles, most));
    if (splits > last) visit(last = splits);
  }
}

}  // namespace fulmen::kernels::cuda
