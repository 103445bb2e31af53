// The two products of which all fp32 kernels are made, and the copies that feed them.
//
//   multiply:    [own rows, step] = own · walkedᵀ, summed over the head dim
//   accumulate:  [own rows, width] += probabilities · walked, summed over the step
//
// Both take one panel of the walked rows at a time. Shared memory has two buffers for those, and
// after them the own rows: all of their panels if there is room, or else two buffers too.
//
// Barriers: each panel starts with a wait for its copies and one __syncthreads. That also frees the
// other buffer, into which the next panel is then copied. A product therefore takes a callable,
// `then`, which starts the first panel of the product after it.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/fp32/config.h"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/panel.cuh"
#include "kernels/cuda/device/split_float.cuh"

namespace fulmen::kernels::fp32 {

using cuda::Accumulator;
using cuda::kPanelColumns;
using cuda::kPanelThreads;
using cuda::kStripColumns;
using Panel = cuda::Panel<float>;
using HeadRows = cuda::HeadRows<float>;

FULMEN_HOST_DEVICE constexpr int panels_of(int dim) { return ceil_div(dim, int{kPanelColumns}); }

struct SharedPlan {
  bool resident;  ///< Whether the own rows stay in shared memory.
  int bytes;

  /// `before` bytes come first, and are the kernel's.
  static SharedPlan of(Config config, int own_panels, int before, const cuda::Launch& launch) {
    const auto bytes = [&](int panels) {
      return before + (2 * kStepRows + panels * config.own_rows()) * Panel::kRowBytes;
    };
    // A second block on the multiprocessor is worth more than resident rows.
    const int room = launch.shared_bytes / 2 - 1024;
    const bool resident = own_panels <= 2 || bytes(own_panels) <= room;
    return {resident, bytes(resident ? own_panels : 2)};
  }
};

/// The factors of `multiply`. Both have a `dim` and a copy_panel, as HeadRows does.
template <typename Own, typename Walked>
struct Factors {
  Own own;  ///< From the block's first row.
  Walked walked;
  int first_panel;  ///< The place of `own` among the resident panels.
};

/// 16 rows of a result. Of each strip, a lane has the eight columns from 8 (lane % 4) on, which
/// lets it load four columns of a walked row at once.
template <int kWidth>
struct Sums : Accumulator<kWidth> {
  /// Stores `factor` times one of the lane's two rows. `row` points at the first of `columns`.
  FULMEN_DEVICE void store_row(int half, float factor, float* row, std::int64_t stride,
                               int columns) const {
    const bool whole =
        stride == 1 && columns % 4 == 0 && reinterpret_cast<std::uintptr_t>(row) % 16 == 0;
    const int own = cuda::lane_index() % 4 * 8;
    const auto value = [&](int column) {
      return this->values[column / 32 * 16 + column % 4 * 4 + half * 2 + column / 4 % 2] * factor;
    };
    if (whole) {
#pragma unroll
      for (int i = 0; i < kWidth / 16; ++i) {
        const int at = i / 2 * kStripColumns + i % 2 * 4;
        if (own + at >= columns) continue;
        *reinterpret_cast<float4*>(row + own + at) = {value(at), value(at + 1), value(at + 2),
                                                      value(at + 3)};
      }
      return;
    }
    row += own * stride;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int at = i / 8 * kStripColumns + i % 8;
      if (own + at < columns) row[at * stride] = value(at);
    }
  }
};

template <Config kConfig>
class Mainloop {
 public:
  static constexpr int kTiles = kConfig.tiles;
  static constexpr int kStep = kStepRows;
  using Scores = Accumulator<kStep>[kTiles];
  using Results = Sums<kConfig.width>[kTiles];
  using RowFactors = float[kTiles][2];

  /// The first `before` bytes of shared memory are the kernel's.
  FULMEN_DEVICE Mainloop(int before, bool resident)
      : memory_{cuda::shared_address(&cuda::dynamic_shared<char>()) + before},
        resident_(kConfig.narrow() || resident) {}

  /// The first of the warp's own rows.
  static FULMEN_DEVICE int warp_row() {
    return cuda::uniform(static_cast<int>(threadIdx.x / 32)) * 16 * kTiles;
  }

  /// Call this once for each pair of factors, before their first product.
  template <typename Own, typename Walked>
  FULMEN_DEVICE void keep_own_rows(const Factors<Own, Walked>& factors) const {
    if (!resident_) return;
#pragma unroll 1
    for (int panel = 0; panel < panels_of(factors.own.dim); ++panel) {
      copy_panel<kOwnRows>(own_panel(factors.first_panel + panel), factors.own, 0,
                           panel * kPanelColumns);
    }
  }

  template <typename Own, typename Walked>
  FULMEN_DEVICE void start_multiply(const Factors<Own, Walked>& factors, int row,
                                    int column = 0) const {
    copy_panel<kStep>(walked_panel(next_), factors.walked, row, column);
    if (!resident_) copy_panel<kOwnRows>(own_panel(next_), factors.own, 0, column);
  }

  template <typename Walked>
  FULMEN_DEVICE void start_accumulate(const Walked& walked, int row, int column) const {
    copy_panel<kStep>(walked_panel(next_), walked, row, column);
  }

  /// The same for rows that the product before the present one multiplied. A narrow kernel finds
  /// them still in their buffer.
  template <typename Walked>
  FULMEN_DEVICE void start_again(const Walked& walked, int row, int column) const {
    if constexpr (!kConfig.narrow()) start_accumulate(walked, row, column);
  }

  /// A warp that is not `active` only copies.
  template <typename Product, typename Own, typename Walked, typename Then>
  FULMEN_DEVICE void multiply(Scores& scores, const Factors<Own, Walked>& factors, int row,
                              bool active, const Then& then) {
#pragma unroll
    for (auto& tile : scores) tile.clear();
    const int dim = factors.own.dim;
    const int panels = kConfig.narrow() ? 1 : panels_of(dim);
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      const int column = panel * kPanelColumns;
      const int buffer = take_buffer();
      if (panel + 1 < panels) {
        start_multiply(factors, row, column + kPanelColumns);
      } else {
        then();
      }
      if (!active) continue;
      const Panel own =
          own_panel(resident_ ? factors.first_panel + panel : buffer).from_row(warp_row_);
      if constexpr (kConfig.narrow()) {
        cuda::add_row_products<Product>(scores, own, walked_panel(buffer), dim);
      } else {
        cuda::add_rounded_row_products<Product>(scores, own, walked_panel(buffer), dim - column);
      }
    }
  }

  /// results = factors results + probabilities · walked, for the columns of `walked` from
  /// `first_column` on, of which there may be none.
  template <typename Walked, typename Then>
  FULMEN_DEVICE void accumulate(Results& results, const RowFactors& factors, const Scores& probs,
                                const Walked& walked, int row, int first_column, bool active,
                                const Then& then) {
    const int columns = min(walked.dim - first_column, kConfig.width);
    Probs left;
    if (active) split_probs(probs, left);
#pragma unroll
    for (int column = 0; column < kConfig.width; column += kPanelColumns) {
      if (column > 0 && column >= columns) break;
      const Panel panel = walked_panel(take_buffer());
      if (column + kPanelColumns < kConfig.width && column + kPanelColumns < columns) {
        start_accumulate(walked, row, first_column + column + kPanelColumns);
      } else {
        then();
      }
      if (!active) continue;
      add_strip(results, factors, left, panel, column);
      if (column + kStripColumns < columns) {
        add_strip(results, factors, left, panel, column + kStripColumns);
      }
    }
  }

 private:
  static constexpr int kOwnRows = kConfig.own_rows();
  using Product = cuda::ValueProduct;
  using Probs = Product::Left[kTiles][kStep / 8];

  FULMEN_DEVICE Panel walked_panel(int buffer) const { return memory_.from_row(buffer * kStep); }
  FULMEN_DEVICE Panel own_panel(int index) const {
    return memory_.from_row(2 * kStep + index * kOwnRows);
  }

  FULMEN_DEVICE int take_buffer() {
    cuda::wait_for_all_chunks();
    __syncthreads();
    next_ ^= 1;
    return next_ ^ 1;
  }

  /// A lane's neighbouring columns of the probabilities stand for the terms t and t + 4 of the
  /// product, so that they need not change lanes. add_strip takes its rows in the same order.
  static FULMEN_DEVICE void split_probs(const Scores& probs, Probs& left) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kStep / 8; ++i) {
        const auto bits = [&](int j) { return __float_as_uint(probs[tile][4 * i + j]); };
        left[tile][i] = Product::left({bits(0), bits(2), bits(1), bits(3)});
      }
    }
  }

  static FULMEN_DEVICE void load_four(std::uint32_t address, std::uint32_t (&bits)[4]) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
                 : "r"(address));
  }

  static FULMEN_DEVICE void add_strip(Results& results, const RowFactors& factors,
                                      const Probs& left, Panel panel, int column) {
    const int lane = cuda::lane_index();
    const Panel own{panel.at(lane % 4 * 2, column % kPanelColumns + lane / 4 * 4)};
    Accumulator<kStripColumns> parts[kTiles] = {};
#pragma unroll
    for (int row = 0; row < kStep; row += 8) {
      std::uint32_t even[4], odd[4];
      load_four(own.at(row, 0), even);
      load_four(own.at(row + 1, 0), odd);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Product::Right right = Product::right({even[j], odd[j]});
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          Product::add(&parts[tile][4 * j], left[tile][row / 8], right);
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < parts[0].kSize; ++i) {
        float& result = results[tile][column / 2 + i];
        result = fmaf(result, factors[tile][cuda::fragment_half(i)], parts[tile][i]);
      }
    }
  }

  Panel memory_;
  bool resident_;
  int warp_row_ = warp_row();
  int next_ = 0;  ///< The buffer that copies go to.
};

}  // namespace fulmen::kernels::fp32
