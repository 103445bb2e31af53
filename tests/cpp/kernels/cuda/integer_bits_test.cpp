// How GPUs dequantise integer weights, and which group each register's elements belong to.
#include "kernels/cuda/quant/integer_bits.h"

#include <gtest/gtest.h>

#include <bit>
#include <cstdint>
#include <random>

#include "cpp/kernels/cpu/arrays.h"
#include "kernels/cuda/device/fragment_layout.h"
#include "kernels/cuda/device/sm90/tile_layout.h"

namespace fulmen::kernels::cuda {
namespace {

using cpu::test::decode;

TEST(IntegerBits, AWordHoldsEveryZeroPointBesideEvery16BitScale) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (int bits = 0; bits < 1 << 16; ++bits) {
      const auto scale = static_cast<float>(decode(bits, dtype));
      if (!std::isfinite(scale)) continue;
      const int zero = bits * 7 % 256 - 128;
      const std::uint32_t word = integers::word_of(scale, zero);
      ASSERT_EQ(integers::scale_of(word), scale);
      ASSERT_EQ(integers::zero_of(word), zero);
    }
  }
}

TEST(IntegerBits, EveryByteInEveryPlaceBecomesItsTwoValues) {
  std::mt19937 random(1);
  for (int place = 0; place < 4; ++place) {
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      for (const std::uint32_t others : {0U, ~0U, static_cast<std::uint32_t>(random())}) {
        const std::uint32_t word = (others & ~(0xFFU << 8 * place)) | byte << 8 * place;
        for (const int half : {0, 1}) {
          const auto of = [&](std::uint32_t pair, DType dtype) {
            return decode(pair >> 16 * half & 0xFFFF, dtype);
          };
          const double value = byte >> 4 * half & 15;
          ASSERT_EQ(of(biased_nibbles(word, place), DType::kFloat16), kNibbleBias + value);
          ASSERT_EQ(of(subnormal_nibbles(word, place), DType::kBFloat16) *
                        of(kNibbleUnits, DType::kBFloat16),
                    value / 64);
        }
      }
    }
  }
}

TEST(IntegerBits, DifferencesNeedNoRoundingInBf16) {
  for (int difference = -255; difference <= 255; ++difference) {
    ASSERT_EQ(std::bit_cast<std::uint32_t>(static_cast<float>(difference)) & 0xFFFF, 0);
  }
}

TEST(IntegerBits, AShiftFindsTheGroupAlsoInWholeRows) {
  for (const int group : {32, 64, 128, 1024}) {
    for (int k = 0; k < 4096; ++k) ASSERT_EQ(k >> integers::group_shift(group), k / group);
  }
  for (int k = 32; k < 40000; k += 32) ASSERT_EQ((k - 1) >> integers::group_shift(k), 0);
}

/// Follows FourBitMainloop::sum_by_mma through the swizzled tiles of 256 elements.
TEST(IntegerBits, WithMmaSyncALaneSelectsTheGroupOfTheWeightsThatItLoads) {
  using Weights = sm90::TileLayout<64, 64>;  // Its columns are four values each.
  for (int row = 0; row < 64; ++row) {
    for (int quarter = 0; quarter < 4; ++quarter) {
      const auto word = [&](int i) { return 0x04030201U + 0x10101010U * (2 * quarter + i); };
      for (int step = 0; step < 4; ++step) {
        const int place = Weights::offset(row, 80 * quarter / 4) ^ 8 * step;
        int k = 0;
        while (k < 256 && Weights::offset(row, k / 4) != place) k += 16;
        ASSERT_EQ(k / 64, quarter);
        ASSERT_EQ(
            permute_bytes(word(0), word(1), group_selector(quarter) ^ group_selector_step(step)),
            word(k / 32 % 2));
      }
    }
  }
}

TEST(IntegerBits, EachRegisterOfAWgmmaOperandGetsItsOwnRowAndGroup) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < 64; ++element) {
      const GroupHolder holder = group_holder(element / 2);
      ASSERT_EQ(holder.half, fragment_half(element));
      ASSERT_EQ(holder.quarter, fragment_column(lane, element) / integers::kLeastGroup);
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels::cuda
