// One warp's tensor-core instructions, in Ampere's register layout on every GPU.
//
// A step of a product is 32 bytes deep: 16 halves, 8 TF32 or 32 int8. Turing makes it from smaller
// instructions, and Volta, whose layout differs, with shuffles round them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/device/fragment.cuh"

#ifdef __CUDA_ARCH__
#define FULMEN_ARCHITECTURE (__CUDA_ARCH__ / 10)
#else
#define FULMEN_ARCHITECTURE 80
#endif

namespace fulmen::kernels::cuda {

/// Whether the GPU being compiled for has products of T; float stands for TF32. Where it doesn't,
/// the host must refuse the call, and `if constexpr (has_products<T>())` leaves a kernel empty.
template <typename T>
FULMEN_DEVICE constexpr bool has_products() {
  if (std::is_same_v<T, __half>) return true;
  return FULMEN_ARCHITECTURE >= (std::is_same_v<T, std::int8_t> ? 75 : 80);
}

/// What products of T are added up in.
template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, std::int8_t>, std::int32_t, float>;

/// One step of 16 rows of a left factor, or of 16 columns of a right one. Lane l holds bytes
/// 4 (l % 4) on, of each 16 of the depth, in rows or columns l / 4 and l / 4 + 8.
///
///   left:  {first row, second row} of the first 16 bytes, then of the second
///   right: {first 16 bytes, second 16 bytes} of the first column, then of the second
struct Fragment {
  std::uint32_t words[4];
};

template <typename T, int kColumns>
FULMEN_DEVICE Fragment fragment_of(const Operand<T, kColumns>& operand, int step) {
  const std::uint32_t* pairs = &operand.pairs[4 * step];
  return {{pairs[0], pairs[1], pairs[2], pairs[3]}};
}

namespace detail {

/// Each four lanes and those 16 further on multiply 8 x 4 by 4 x 8: a quarter of the result.
FULMEN_DEVICE void mma_on_volta(float* sums, const Fragment& left, const Fragment& right) {
  const int lane = lane_index();
  const bool second_row = (lane & 2) != 0;
  const bool second_column = (lane & 16) != 0;
  const int row = (lane & 1) + (lane >> 2 & 6);
  const int column = (lane & 1) + (lane >> 1 & 2) + (lane << 1 & 4);
  const auto fetch = [](std::uint32_t first, std::uint32_t second, bool wants_second, int from) {
    first = __shfl_sync(kWholeWarp, first, from);
    second = __shfl_sync(kWholeWarp, second, from);
    return wants_second ? second : first;
  };
  float parts[8] = {};
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const std::uint32_t a0 = fetch(left.words[0], left.words[1], second_row, 4 * row + step);
    const std::uint32_t a1 = fetch(left.words[2], left.words[3], second_row, 4 * row + step);
    const std::uint32_t b0 =
        fetch(right.words[0], right.words[2], second_column, 4 * column + step);
    const std::uint32_t b1 =
        fetch(right.words[1], right.words[3], second_column, 4 * column + step);
    asm volatile(
        "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
        "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
        : "+f"(parts[0]), "+f"(parts[1]), "+f"(parts[2]), "+f"(parts[3]), "+f"(parts[4]),
          "+f"(parts[5]), "+f"(parts[6]), "+f"(parts[7])
        : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
  }
  // With that choice of rows and columns, the layouts differ only in two bits of the lane.
  const int holder = (lane & ~5) | (lane >> 2 & 1) | (lane << 2 & 4);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] += __shfl_sync(kWholeWarp, parts[i], holder);
}

template <typename T>
FULMEN_DEVICE void mma_on_turing(SumOf<T>* sums, std::uint32_t first_row, std::uint32_t second_row,
                                 std::uint32_t right) {
  if constexpr (std::is_same_v<T, std::int8_t>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+r"(sums[2 * half]), "+r"(sums[2 * half + 1])
                   : "r"(half == 0 ? first_row : second_row), "r"(right));
    }
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(first_row), "r"(second_row), "r"(right));
  }
}

}  // namespace detail

#define FULMEN_MMA(shape, types, sum)                                                   \
  asm("mma.sync.aligned." shape ".row.col." types                                       \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
      : "+" sum(sums[0]), "+" sum(sums[1]), "+" sum(sums[2]), "+" sum(sums[3])          \
      : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), "r"(left.words[3]), \
        "r"(right_first), "r"(right_second))

/// 16 x 8: adds to four `sums`. TF32 factors are cut short, not rounded.
template <typename T>
FULMEN_DEVICE void mma(SumOf<T>* sums, const Fragment& left, std::uint32_t right_first,
                       std::uint32_t right_second) {
  if constexpr (!has_products<T>()) {
    __trap();
  } else if constexpr (FULMEN_ARCHITECTURE < 75) {
    float wide[8] = {};
    detail::mma_on_volta(wide, left, {{right_first, right_second, 0, 0}});
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += wide[i];
  } else if constexpr (FULMEN_ARCHITECTURE < 80) {
    detail::mma_on_turing<T>(sums, left.words[0], left.words[1], right_first);
    detail::mma_on_turing<T>(sums, left.words[2], left.words[3], right_second);
  } else if constexpr (std::is_same_v<T, __half>) {
    FULMEN_MMA("m16n8k16", "f32.f16.f16.f32", "f");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    FULMEN_MMA("m16n8k16", "f32.bf16.bf16.f32", "f");
  } else if constexpr (std::is_same_v<T, float>) {
    FULMEN_MMA("m16n8k8", "f32.tf32.tf32.f32", "f");
  } else {
    FULMEN_MMA("m16n8k32", "s32.s8.s8.s32", "r");
  }
}

#undef FULMEN_MMA

/// 16 x 16: adds to eight `sums`.
template <typename T>
FULMEN_DEVICE void mma(SumOf<T>* sums, const Fragment& left, const Fragment& right) {
  if constexpr (FULMEN_ARCHITECTURE < 75 && has_products<T>()) {
    detail::mma_on_volta(sums, left, right);
  } else {
    mma<T>(sums, left, right.words[0], right.words[1]);
    mma<T>(sums + 4, left, right.words[2], right.words[3]);
  }
}

/// Word m comes from an 8 x 8 matrix of 16-bit elements in shared memory, whose rows are at the
/// `address` of lanes 8m to 8m + 7.
template <bool kTransposed>
FULMEN_DEVICE Fragment load_matrices(std::uint32_t address) {
  Fragment loaded;
  std::uint32_t(&words)[4] = loaded.words;
  if constexpr (FULMEN_ARCHITECTURE < 75) {
    const int lane = lane_index();
    const auto row = [&](int owner) {
      return __cvta_shared_to_generic(__shfl_sync(kWholeWarp, address, owner));
    };
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      if constexpr (kTransposed) {
        const std::uint32_t low = static_cast<std::uint16_t*>(row(8 * m + lane % 4 * 2))[lane / 4];
        const std::uint32_t high =
            static_cast<std::uint16_t*>(row(8 * m + lane % 4 * 2 + 1))[lane / 4];
        words[m] = low | high << 16;
      } else {
        words[m] = static_cast<std::uint32_t*>(row(8 * m + lane / 4))[lane % 4];
      }
    }
  } else if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
  return loaded;
}

}  // namespace fulmen::kernels::cuda
