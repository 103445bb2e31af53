// The epilogue of the kernels whose accumulators pass through memory, and so come in whole rows. A
// thread keeps to four columns and takes a few rows at a time, so that their loads overlap.
#pragma once

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/tiles.h"

namespace fulmen::kernels::cuda {

class RowEpilogue {
 public:
  /// How many threads share a row of a tile. When gated, the second half of its weights are the up
  /// projections of the first half.
  static FULMEN_HOST_DEVICE int row_threads_of(const GemmParams& params, int weights) {
    return params.is_gated() ? weights / 8 : weights / 4;
  }

  /// `column` is the thread's first of the result. With groups, `batch` is the group.
  FULMEN_DEVICE RowEpilogue(const GemmParams& params, const RowEpilogueOptions& options, int batch,
                            int column)
      : params_(params),
        options_(options),
        batch_(batch),
        column_(column),
        count_(params_.out_columns() - column) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = column + min(i, count_ - 1);
      scale_bias_[i] = ScaleBias::of(params_, batch, own);
      if (params_.is_gated())
        up_scale_bias_[i] = ScaleBias::of(params_, batch, params_.n / 2 + own);
    }
  }

  /// False if the thread's columns lie past the result's. Then it must not `run`.
  FULMEN_DEVICE bool has_columns() const { return count_ > 0; }

  /// Takes the rows first + i * step that lie before `end`, as the first does. sums_of(i, half)
  /// gives the bits of their accumulators: the gates', and then the up projections'.
  template <int kRows, typename SumsOf>
  FULMEN_DEVICE void run(int first, int step, int end, const SumsOf& sums_of) const {
    const Rows rows{first, step, end};
    if (params_.out.dtype == DType::kInt32) {
      return store<std::uint32_t, kRows>(rows, [&](int i) { return sums_of(i, 0); });
    }
    float row_scales[kRows];
    float x[4 * kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      row_scales[i] = row_scale(params_, batch_, rows.nearest(i));
      with_scale_bias(sums_of(i, 0), row_scales[i], scale_bias_, &x[4 * i]);
    }
    const bool clamps = !params_.gate.is_plain();
    if (clamps) {
#pragma unroll
      for (float& value : x) value = params_.gate.gate_of(value);
    }
    activate(params_.activation, x);
    if (params_.is_gated()) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float ups[4];
        with_scale_bias(sums_of(i, 1), row_scales[i], up_scale_bias_, ups);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          x[4 * i + j] = __fmul_rn(x[4 * i + j], clamps ? params_.gate.up_of(ups[j]) : ups[j]);
        }
      }
    }
    if (params_.c.data != nullptr) add_c(rows, x);
    store_rounded(rows, x);
  }

  /// The same for one row, with no branch on an option, which is most of a row's time.
  FULMEN_DEVICE void run_plain(int row, float row_scale, uint4 sums) const {
    const Matrix& out = params_.out;
    const std::uint32_t bits[] = {sums.x, sums.y, sums.z, sums.w};
    float x[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) x[j] = scale_bias_[j].apply(__uint_as_float(bits[j]), row_scale);
    const uint2 four{pair_of(x[0], x[1]), pair_of(x[2], x[3])};
    auto* start = static_cast<std::uint16_t*>(out.data) + batch_ * out.batch_stride + column_;
    if (has_columns()) *reinterpret_cast<uint2*>(start + row * out.row_stride) = four;
  }

 private:
  struct Rows {
    int first, step, end;

    FULMEN_DEVICE bool has(int i) const { return first + i * step < end; }
    FULMEN_DEVICE int nearest(int i) const { return has(i) ? first + i * step : first; }
  };

  /// For a 16-bit result.
  FULMEN_DEVICE std::uint32_t pair_of(float first, float second) const {
    return params_.out.dtype == DType::kFloat16 ? pack_pair<__half>(first, second)
                                                : pack_pair<__nv_bfloat16>(first, second);
  }

  FULMEN_DEVICE void with_scale_bias(uint4 sums, float scale, const ScaleBias (&scale_bias)[4],
                                     float* x) const {
    const std::uint32_t bits[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float sum = options_.integer_sums ? static_cast<float>(static_cast<int>(bits[j]))
                                              : __uint_as_float(bits[j]);
      x[j] = scale_bias[j].apply(sum, scale);
    }
  }

  /// Each element's bits are the low ones of a word.
  template <typename Bits, int kRows>
  FULMEN_DEVICE void load_c(Rows rows, uint4 (&words)[kRows]) const {
    const Matrix& c = params_.c;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Bits* row =
          static_cast<const Bits*>(c.data) + c.offset(batch_, rows.nearest(i), column_);
      const auto at = [&](int j) { return row[min(j, count_ - 1) * c.column_stride]; };
      if (!options_.c_in_fours) {
        words[i] = {at(0), at(1), at(2), at(3)};
      } else if constexpr (sizeof(Bits) == 4) {
        words[i] = *reinterpret_cast<const uint4*>(row);
      } else {
        const uint2 pairs = *reinterpret_cast<const uint2*>(row);
        words[i] = {pairs.x, pairs.x >> 16, pairs.y, pairs.y >> 16};
      }
    }
  }

  template <int kCount>
  FULMEN_DEVICE void add_c(Rows rows, float (&x)[kCount]) const {
    const DType dtype = params_.c.dtype;
    uint4 words[kCount / 4];
    dtype == DType::kFloat32 ? load_c<std::uint32_t>(rows, words)
                             : load_c<std::uint16_t>(rows, words);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint4& four = words[i / 4];
      const std::uint32_t bits = i % 4 == 0   ? four.x
                                 : i % 4 == 1 ? four.y
                                 : i % 4 == 2 ? four.z
                                              : four.w;
      const float value = dtype == DType::kFloat16
                              ? unpack_pair<__half>(bits).x
                              : __uint_as_float(bits << (dtype == DType::kFloat32 ? 0 : 16));
      x[i] = fmaf(params_.beta, value, x[i]);
    }
  }

  template <int kCount>
  FULMEN_DEVICE void store_rounded(Rows rows, const float (&x)[kCount]) const {
    if (params_.out.dtype == DType::kFloat32) {
      return store<std::uint32_t, kCount / 4>(rows, [&](int i) {
        return uint4{__float_as_uint(x[4 * i]), __float_as_uint(x[4 * i + 1]),
                     __float_as_uint(x[4 * i + 2]), __float_as_uint(x[4 * i + 3])};
      });
    }
    store<std::uint16_t, kCount / 4>(rows, [&](int i) {
      return uint2{pair_of(x[4 * i], x[4 * i + 1]), pair_of(x[4 * i + 2], x[4 * i + 3])};
    });
  }

  /// four_of(i) gives a row's elements, packed.
  template <typename Bits, int kRows, typename FourOf>
  FULMEN_DEVICE void store(Rows rows, const FourOf& four_of) const {
    const Matrix& out = params_.out;
    Bits* row = static_cast<Bits*>(out.data) + out.offset(batch_, rows.first, column_);
#pragma unroll
    for (int i = 0; i < kRows; ++i, row += rows.step * out.row_stride) {
      if (!rows.has(i)) return;
      auto four = four_of(i);
      if (options_.out_in_fours) {
        *reinterpret_cast<decltype(four)*>(row) = four;
        continue;
      }
      Bits elements[4];
      memcpy(elements, &four, sizeof four);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (j < count_) row[j * out.column_stride] = elements[j];
      }
    }
  }

  const GemmParams& params_;
  const RowEpilogueOptions& options_;
  int batch_, column_;
  int count_;  ///< The columns that exist, from the thread's first on.
  ScaleBias scale_bias_[4], up_scale_bias_[4];
};

}  // namespace fulmen::kernels::cuda
