// The cost model of Hopper's GEMM kernels.
#pragma once

#include "ops/gemm/plan.h"

namespace fulmen::ops {

/// For dense operands of one dtype, or with a 4-bit weight.
class Sm90Cost {
 public:
  Sm90Cost(const kernels::GemmParams& params, int multiprocessors);

  /// The time of a plan for kSmallM, kMediumM or kLargeM, in cycles.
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
  [[nodiscard]] Time persistent(const GemmPlan& plan) const;
  [[nodiscard]] int rows_of(const GemmPlan& plan) const;

  int m_;
  int multiprocessors_;
  bool is_8_bit_, is_4_bit_;
  bool has_full_epilogue_;
  bool is_a_transposed_;
  bool a_straddles_, b_straddles_;  ///< Lines of L2.
  float memory_cycles_;
};

}  // namespace fulmen::ops
