// A block's 64 x 64 products of rows with rows, such as Q K^T, in any dtype and at any head dim.
//
// It goes panel by panel (device/panel.cuh), with one barrier for each: the panel has landed, and
// the other stage is free.
#pragma once

#include "kernels/cuda/device/panel.cuh"
#include "kernels/cuda/device/split_float.cuh"

namespace fulmen::kernels::cuda {

inline constexpr int kPanelRows = 16 * kPanelWarps;

template <typename T>
class PanelScores {
 public:
  /// Whether the products keep fp32's accuracy.
  static constexpr bool kExact = std::is_same_v<T, float>;
  using Sides = HeadRows<T>[2];

  struct Stages {
    alignas(16) char panels[2][2][kPanelRows * Panel<T>::kRowBytes];
  };

  FULMEN_DEVICE explicit PanelScores(Stages& stages) : stages_(stages) {}

  /// Starts to copy the first panels of the next `multiply`.
  FULMEN_DEVICE void start(const Sides& sides, int column = 0) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      copy_panel<kPanelRows>(panel(next_, side), sides[side], 0, column);
    }
  }

  /// Adds the warp's 16 rows to `result`. `then` may start the next product's copies.
  template <typename Product, typename Then>
  FULMEN_DEVICE void multiply(Accumulator<kPanelRows> (&result)[1], const Sides& sides,
                              const Then& then) {
#pragma unroll 1
    for (int column = 0; column < sides[0].dim; column += kPanelColumns) {
      wait_for_all_chunks();
      __syncthreads();
      const int stage = next_;
      next_ ^= 1;
      if (column + kPanelColumns < sides[0].dim) {
        start(sides, column + kPanelColumns);
      } else {
        then();
      }
      const Panel<T> own = panel(stage, 0).from_row(16 * static_cast<int>(threadIdx.x / 32));
      if constexpr (kExact) {
        add_rounded_row_products<Product>(result, own, panel(stage, 1), sides[0].dim - column);
      } else {
        add_row_products<HalfProduct<T>>(result, own, panel(stage, 1), sides[0].dim - column);
      }
    }
  }

 private:
  FULMEN_DEVICE Panel<T> panel(int stage, int side) const {
    return {shared_address(stages_.panels[stage][side])};
  }

  Stages& stages_;
  int next_ = 0;  ///< The stage that copies go to.
};

}  // namespace fulmen::kernels::cuda
