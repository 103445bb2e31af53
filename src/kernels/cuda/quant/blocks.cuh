// One way to read every format with block scales, in runs of 32 elements of a row.
#pragma once

#include "kernels/cuda/quant/dequantize_fp4.cuh"
#include "kernels/cuda/quant/dequantize_integers.cuh"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cuda {

inline constexpr int kBlockRun = 32;

template <typename T, WeightElement kElement, int kPacking>
class Blocks {
 public:
  static constexpr bool kFp4 = kElement == WeightElement::kE2m1;
  /// Multiplies what `eight` gives.
  static constexpr float kUnit = kFp4 ? Fp4<T>::kUnit : 1;

  FULMEN_DEVICE explicit Blocks(const GemmParams& params)
      : scales_(params.block_scales),
        is_mx_(params.format.scale_type == DType::kUInt8),
        shift_(kFp4 ? 5 : integers::group_shift(params.format.group)),
        step_(kFp4 ? 2 - is_mx_ : 4 * scales_.column_stride) {}

  /// Where a row's scales start.
  FULMEN_DEVICE const void* row(int group, int row) const {
    return static_cast<const std::uint8_t*>(scales_.data) +
           scales_.offset(group, row, 0) * (kFp4 ? 1 : 4);
  }

  /// Of the stored scales of the run that has element k.
  FULMEN_DEVICE const void* address(const void* row, int k) const {
    return static_cast<const char*>(row) + (static_cast<unsigned>(k) >> shift_) * step_;
  }

  /// Those scales. All zero bits stand for a finite one.
  FULMEN_DEVICE std::uint32_t load(const void* row, int k) const {
    if (!kFp4) return *static_cast<const std::uint32_t*>(address(row, k));
    return is_mx_ ? *static_cast<const std::uint8_t*>(address(row, k))
                  : *static_cast<const std::uint16_t*>(address(row, k));
  }

  FULMEN_DEVICE std::uint32_t decode(std::uint32_t stored) const {
    if constexpr (kFp4) return Fp4<T>::scales_of(stored, is_mx_).x;
    return Integers<T, kPacking>::group_of(stored);
  }

  /// Eight neighbours from one half of a run: those of words[0] in 4 bits, and of two words in 8.
  static FULMEN_DEVICE uint4 eight(const std::uint32_t* words, std::uint32_t decoded, int half) {
    if constexpr (kFp4) {
      const std::uint32_t scale = Fp4<T>::spread(decoded, half);
      const auto pair = [&](int byte) { return Fp4<T>::dequantize(words[0], byte, scale); };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
    return Integers<T, kPacking>::eight(words, decoded);
  }

 private:
  const Matrix& scales_;
  bool is_mx_;
  int shift_;
  std::int64_t step_;  ///< In bytes.
};

}  // namespace fulmen::kernels::cuda
