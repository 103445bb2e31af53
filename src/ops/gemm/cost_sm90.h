// The cost model of Hopper's GEMM kernels.
#pragma once

#include "ops/gemm/plan.h"

namespace fulmen::ops {

/// For dense operands of one dtype.
class Sm90Cost {
 public:
  Sm90Cost(const kernels::GemmParams& params, int multiprocessors);

  /// The time of a plan for kSmallM or kLargeM, in cycles.
  [[nodiscard]] float cycles_of(const GemmPlan& plan) const;

  /// How many multiprocessors clusters of so many blocks can fill.
  [[nodiscard]] int room_for(int cluster) const;

 private:
  /// What overlaps the reading of memory, and what doesn't.
  struct Time {
    float mainloop, ends;
  };

  [[nodiscard]] float k_tile_cycles(const GemmPlan& plan, int stages, int running,
                                    float sharing) const;
  [[nodiscard]] Time small_m(const GemmPlan& plan) const;
  [[nodiscard]] Time large_m(const GemmPlan& plan) const;
  [[nodiscard]] int rows_of(const GemmPlan& plan) const;

  int m_;
  int multiprocessors_;
  bool is_8_bit_, is_4_bit_;
  bool has_full_epilogue_;
  float a_requests_, b_requests_;  ///< To L2, for a row of a K tile.
  float memory_cycles_;
};

}  // namespace fulmen::ops
