// Finishes a warp's 16 rows of a tile and stores them, 64 columns at a time.
//
// Options and dtypes are branches. The loop over the columns is not unrolled, which keeps all those
// branches to a quarter of the code.
#pragma once

#include "kernels/cuda/attention/backward_softmax.cuh"
#include "kernels/cuda/gemm/sm90/large_m/layout.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, GemmTile kTile, bool kGrouped>
class LargeMEpilogue {
 public:
  using Shared = LargeMShared<T, kTile>;

  FULMEN_DEVICE LargeMEpilogue(const LargeMArguments& arguments, Shared& shared, int warp,
                               const GroupTile& tile)
      : arguments_(arguments),
        params_(arguments.params),
        shared_(shared),
        warp_(warp),
        batch_(kGrouped ? 0 : tile.group),
        column_(tile.column),
        row_(tile.rows.begin + warp * 16),
        end_(tile.rows.end) {}

  /// Whether `run_plain` may stand in for `run`.
  FULMEN_DEVICE bool is_plain() const {
    return arguments_.is_plain && (!kGrouped || row_ + 16 <= end_);
  }

  /// With no branch on an option.
  FULMEN_DEVICE void run_plain(const Accumulator<kTile.columns>& sums) const {
    using Half = PlainResult<T>;
    if (row_ >= end_) return;
    auto* buffers = reinterpret_cast<SharedTile<Half, 16, kPanelRows>*>(shared_.out[warp_]);
#pragma unroll
    for (int index = 0; index < Shared::kPanels; ++index) {
      Chunk x;
#pragma unroll
      for (int i = 0; i < x.kSize; ++i) x[i] = sums[index * x.kSize + i];
      if (arguments_.has_scale_bias) {
        apply_scale_bias(x, index);
      } else if (sizeof(T) == 1 && arguments_.has_one_scale) {
        const float scale = shared_.row_scales[warp_] * shared_.column_scales[warp_];
        x.scale_rows({scale, scale});
      }
      store_by_tma(x, buffers[index % kTile.buffers],
                   (column_ * Shared::kPanels + index) * kPanelRows);
    }
  }

  /// `stored` is the warp's next buffer.
  template <typename Value>
  FULMEN_DEVICE void run(const Accumulator<kTile.columns, Value>& sums, int& stored) {
    const bool gates = Shared::kPanels % 2 == 0 && params_.is_gated();
    const int chunks = gates ? Shared::kPanels / 2 : Shared::kPanels;
#pragma unroll 1
    for (int index = 0; index < chunks; ++index) {
      const int column = (column_ * chunks + index) * kPanelRows;
      if (row_ >= end_ || column >= params_.out_columns()) return;
      if constexpr (std::is_integral_v<Value>) {
        if (params_.out.dtype == DType::kInt32) {
          store_directly<int>(chunk_of(sums, index), column);
          continue;
        }
      }
      const bool clamps = kGrouped && !params_.gate.is_plain();
      Chunk x = with_scale_bias(chunk_of(sums, index), index);
      if (clamps) {
#pragma unroll
        for (float& gate : x.values) gate = params_.gate.gate_of(gate);
      }
      cuda::activate(params_.activation, x.values);
      if (gates)
        multiply_by_up(x, with_scale_bias(chunk_of(sums, chunks + index), chunks + index), clamps);
      if (!kGrouped && params_.c.data != nullptr) add_c(x, column);
      store(x, column, stored);
    }
  }

 private:
  using Chunk = Accumulator<kPanelRows>;

  /// Registers can't be indexed, so this is a branch to one of several runs of moves.
  template <typename Value>
  static FULMEN_DEVICE auto chunk_of(const Accumulator<kTile.columns, Value>& sums, int index) {
    Accumulator<kPanelRows, Value> chunk;
    const auto take = [&](int known) {
      // Keeps the branch: selecting from all the chunks would cost more.
      asm volatile("");
#pragma unroll
      for (int i = 0; i < chunk.kSize; ++i) chunk[i] = sums[known * chunk.kSize + i];
    };
    constexpr int kLast = Shared::kPanels - 1;
    if (index == 0) {
      take(0);
    } else if (kLast == 1 || index == 1) {
      take(1);
    } else if (kLast == 2 || index == 2) {
      take(min(2, kLast));
    } else {
      take(kLast);
    }
    return chunk;
  }

  template <typename Value>
  FULMEN_DEVICE Chunk with_scale_bias(const Accumulator<kPanelRows, Value>& sums, int index) const {
    Chunk x;
#pragma unroll
    for (int i = 0; i < x.kSize; ++i) x[i] = static_cast<float>(sums[i]);
    if (sizeof(T) == 1 && arguments_.has_one_scale) {
      const cuda::ScaleBias column{shared_.column_scales[warp_], -0.0F};
#pragma unroll
      for (float& value : x.values) value = column.apply(value, shared_.row_scales[warp_]);
    }
    if (arguments_.has_scale_bias) apply_scale_bias(x, index);
    return x;
  }

  FULMEN_DEVICE void apply_scale_bias(Chunk& x, int index) const {
    const float* row_scales = &shared_.row_scales[warp_ * 16 + cuda::lane_index() / 4];
    const cuda::ColumnValues scales{&shared_.column_scales[index * kPanelRows]};
    const cuda::ColumnValues biases{&shared_.biases[index * kPanelRows]};
#pragma unroll
    for (int i = 0; i < x.kSize; ++i) {
      x[i] =
          cuda::ScaleBias{scales(i), biases(i)}.apply(x[i], row_scales[8 * cuda::fragment_half(i)]);
    }
  }

  FULMEN_DEVICE void multiply_by_up(Chunk& x, Chunk up, bool clamps) const {
    if (clamps) {
#pragma unroll
      for (float& value : up.values) value = params_.gate.up_of(value);
    }
#pragma unroll
    for (int i = 0; i < x.kSize; ++i) x[i] = __fmul_rn(x[i], up[i]);
  }

  /// Calls visit(i, address, count) for the lane's registers i and i + 1, of which `count` exist if
  /// it is above 0.
  template <typename Element, typename Visit>
  FULMEN_DEVICE void for_each_pair(const Matrix& matrix, int column, const Visit& visit) const {
    const int first = column + cuda::fragment_column(cuda::lane_index(), 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + cuda::fragment_row(cuda::lane_index(), half);
      const int left = row < end_ ? params_.out_columns() - first : 0;
      Element* start = static_cast<Element*>(matrix.data) + matrix.offset(batch_, row, first);
#pragma unroll
      for (int step = 0; step < kPanelRows / 8; ++step) {
        visit(4 * step + 2 * half, start, left - 8 * step);
        start += 8 * matrix.column_stride;
        // Otherwise the compiler works out every address first, and runs out of registers.
        asm volatile("" : "+l"(start));
      }
    }
  }

  template <typename Element>
  struct alignas(2 * sizeof(Element)) Pair {
    Element first, second;
  };

  template <typename Element>
  FULMEN_DEVICE void add_c_as(Chunk& x, int column) const {
    Pair<Element> pairs[Chunk::kSize / 2] = {};
    if (arguments_.c_in_pairs) {
      for_each_pair<Element>(params_.c, column, [&](int i, const Element* source, int count) {
        if (count > 0) pairs[i / 2] = *reinterpret_cast<const Pair<Element>*>(source);
      });
    } else {
      for_each_pair<Element>(params_.c, column, [&](int i, const Element* source, int count) {
        if (count > 0) pairs[i / 2].first = source[0];
        if (count > 1) pairs[i / 2].second = source[params_.c.column_stride];
      });
    }
#pragma unroll
    for (int i = 0; i < x.kSize; i += 2) {
      x[i] = fmaf(params_.beta, static_cast<float>(pairs[i / 2].first), x[i]);
      x[i + 1] = fmaf(params_.beta, static_cast<float>(pairs[i / 2].second), x[i + 1]);
    }
  }

  FULMEN_DEVICE void add_c(Chunk& x, int column) const {
    if (params_.c.dtype == DType::kFloat32) return add_c_as<float>(x, column);
    if (params_.c.dtype == DType::kFloat16) return add_c_as<__half>(x, column);
    add_c_as<__nv_bfloat16>(x, column);
  }

  template <typename Element, typename Value>
  FULMEN_DEVICE void store_directly(const Accumulator<kPanelRows, Value>& x, int column) const {
    if (sizeof(Element) == 4 && arguments_.out_in_pairs) {
      for_each_pair<Element>(params_.out, column, [&](int i, Element* target, int count) {
        if (count > 0) *reinterpret_cast<Pair<Element>*>(target) = {x[i], x[i + 1]};
      });
    } else {
      for_each_pair<Element>(params_.out, column, [&](int i, Element* target, int count) {
        if (count > 0) target[0] = x[i];
        if (count > 1) target[params_.out.column_stride] = x[i + 1];
      });
    }
  }

  template <typename Half>
  FULMEN_DEVICE void store_halves(const Chunk& x, int column, int& stored) const {
    // TMA stops at the end of the matrix, but not at that of a group.
    if (!arguments_.out_by_tma || (kGrouped && row_ + 16 > end_)) {
      return store_directly<Half>(x, column);
    }
    auto& buffer = reinterpret_cast<SharedTile<Half, 16, kPanelRows>&>(shared_.out[warp_][stored]);
    stored = stored + 1 == kTile.buffers ? 0 : stored + 1;
    store_by_tma(x, buffer, column);
  }

  /// Each warp has its own buffers and stores, so warps never wait for each other.
  template <typename Half>
  FULMEN_DEVICE void store_by_tma(const Chunk& x, SharedTile<Half, 16, kPanelRows>& buffer,
                                  int column) const {
    Operand<Half, kPanelRows> rounded;
    rounded.round_from(x);
    wait_stores_read<kTile.buffers - 1>();
    __syncwarp();
    buffer.write(0, 0, rounded);
    fence_shared_for_async();
    __syncwarp();
    if (elect_one()) {
      store_tile(buffer, arguments_.out_map, {row_, 0, batch_}, column, Reuse::kNormal);
    }
  }

  FULMEN_DEVICE void store(const Chunk& x, int column, int& stored) const {
    if (params_.out.dtype == DType::kFloat32) return store_directly<float>(x, column);
    if (params_.out.dtype == DType::kFloat16) return store_halves<__half>(x, column, stored);
    store_halves<__nv_bfloat16>(x, column, stored);
  }

  const LargeMArguments& arguments_;
  const GemmParams& params_;
  Shared& shared_;
  int warp_;
  int batch_;
  int column_;  ///< In tiles.
  int row_;     ///< The warp's first.
  int end_;
};

}  // namespace fulmen::kernels::sm90
