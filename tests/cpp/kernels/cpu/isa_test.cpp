#include "kernels/cpu/simd/isa.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "arrays.h"
#include "fulmen/error.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scratch.h"

namespace fulmen::kernels::cpu::test {
namespace {

class CpuIsa : public EveryIsa {
 protected:
  std::uint16_t round_to(DType dtype, float value) {
    std::uint16_t bits = 0;
    *lanes_ = value;
    isa().store(lanes_, 1, {&bits, 1, 1, dtype});
    return bits;
  }

  /// Small whole numbers, whose products and sums are exact.
  Tile numbered_tile(int rows, int columns) {
    const Tile tile = scratch_.tile(rows, columns);
    for (int i = 0; i < rows * tile.stride; ++i) tile.data[i] = static_cast<float>(i * 7 % 23 - 11);
    return tile;
  }

  Scratch scratch_;
  float* lanes_ = scratch_.array<float>(kMaxLanes);
};
INSTANTIATE_TEST_SUITE_P(, CpuIsa, EveryIsa::all(), EveryIsa::name);

TEST_P(CpuIsa, IsFoundByName) {
  EXPECT_STREQ(instruction_set(), isa().name);
  EXPECT_EQ(&find_isa(isa().name), &isa());
  EXPECT_THROW(find_isa("abacus"), Error);
}

TEST_P(CpuIsa, ReadsEveryHalfPrecisionValue) {
  std::vector<std::uint16_t> bits(65536);
  std::iota(bits.begin(), bits.end(), 0);
  float* values = scratch_.array<float>(65536);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    isa().load({bits.data(), 1, 65536, dtype}, values);
    for (const std::uint16_t i : bits) {
      const double expected = decode(i, dtype);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(values[i]) : values[i] == expected) << i;
    }
  }
}

TEST_P(CpuIsa, ReadsEveryE4m3Value) {
  std::vector<std::uint8_t> bits(256);
  std::iota(bits.begin(), bits.end(), 0);
  float* values = scratch_.array<float>(256);
  isa().load({bits.data(), 1, 256, DType::kFloat8E4M3}, values);
  for (const std::uint8_t i : bits) {
    const double expected = decode_e4m3(i);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(values[i]) : values[i] == expected) << int{i};
  }
}

TEST_P(CpuIsa, RoundsE4m3ToNearestEvenAndSaturates) {
  const auto round = [&](float value) -> int {
    std::uint8_t bits = 0;
    *lanes_ = value;
    isa().store(lanes_, 1, {&bits, 1, 1, DType::kFloat8E4M3});
    return bits;
  };
  for (int bits = 0; bits < 0x7E; ++bits) {
    const auto low = static_cast<float>(decode_e4m3(bits));
    const auto tie = static_cast<float>(low + decode_e4m3(bits + 1)) / 2;
    ASSERT_EQ(round(low), bits);
    ASSERT_EQ(round(-low), bits | 0x80);
    ASSERT_EQ(round(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(round(tie), bits + bits % 2);
    ASSERT_EQ(round(std::nextafter(tie, kInfinity)), bits + 1);
  }
  for (const float large : {448.0F, 465.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(round(large), 0x7E);
    EXPECT_EQ(round(-large), 0xFE);
  }
  EXPECT_EQ(round(NAN) & 0x7F, 0x7F);
}

TEST_P(CpuIsa, RoundsToNearestEven) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (std::uint16_t i = 0; std::isfinite(decode(i, dtype)); ++i) {
      const double value = decode(i, dtype);
      const double next = decode(i + 1, dtype);
      const double gap = std::isfinite(next) ? next - value : value - decode(i - 1, dtype);
      const auto tie = static_cast<float>(value + gap / 2);
      ASSERT_EQ(round_to(dtype, std::nextafter(tie, 0.0F)), i);
      ASSERT_EQ(round_to(dtype, -tie), 0x8000 + i + i % 2);
      ASSERT_EQ(round_to(dtype, std::nextafter(tie, INFINITY)), i + 1);
    }
    EXPECT_EQ(decode(round_to(dtype, -INFINITY), dtype), -kInf);
    for (const std::uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
      EXPECT_TRUE(std::isnan(decode(round_to(dtype, std::bit_cast<float>(nan)), dtype)));
    }
  }
}

TEST_P(CpuIsa, MultipliesEveryShapeOfBlock) {
  constexpr int kDepth = 5;
  const Tile a = numbered_tile(16, 16);
  const Tile b = numbered_tile(kDepth, 9 * kMaxLanes);
  const Tile c = scratch_.tile(16, 9 * kMaxLanes);
  for (int rows = 1; rows < 16; ++rows) {
    for (int columns = isa().lanes; columns <= 9 * isa().lanes; columns += isa().lanes) {
      for (const bool flags : {false, true}) {
        std::fill(c.row(0), c.row(16), 3.0F);
        isa().multiply({a, b, c, rows, columns, kDepth, flags, flags});
        for (int i = 0; i <= rows; ++i) {
          for (int j = 0; j <= columns; ++j) {
            float sum = flags ? 3 : 0;
            for (int n = 0; n < kDepth && j < columns; ++n) {
              sum += (flags ? a.row(n)[i] : a.row(i)[n]) * b.row(n)[j];
            }
            if (j < c.stride) {
              ASSERT_EQ(c.row(i)[j], i < rows && j < columns ? sum : 3);
            }
          }
        }
      }
    }
  }
}

TEST_P(CpuIsa, ExponentialIsAccurateAndNeverDenormal) {
  constexpr int kCount = 100 * 1024;
  const Range keys{0, kCount};
  const Tile scores = scratch_.tile(1, kCount);
  for (int j = 0; j < kCount; ++j) scores.data[j] = static_cast<float>(j) / -1024;
  float max = 0;
  float sum = 0;
  isa().softmax_step({scores, 1, keys, &keys, 1}, {&max, &sum, {}, 0});
  EXPECT_EQ(scores.data[0], 1);
  for (int j = 0; j < kCount; ++j) {
    const double x = j / -1024.0;
    // The second term is the rounding of x log2(e).
    ASSERT_NEAR(scores.data[j], std::exp(x), std::exp(x) * (3e-7 - 8e-8 * x) + 2e-38) << x;
    ASSERT_NE(std::fpclassify(scores.data[j]), FP_SUBNORMAL) << x;
  }
}

}  // namespace
}  // namespace fulmen::kernels::cpu::test
