#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "arrays.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd/isa.h"

namespace fulmen::kernels::cpu::test {
namespace {

/// Random codes, in memory that ends with the last of them. Scales lie two bytes apart.
class Weight {
 public:
  Weight(DType scales, int rows, int blocks, std::mt19937& random)
      : dtype_(scales),
        rows_(rows),
        blocks_(blocks),
        values_(rows * size() / 2),
        scales_(2 * rows * blocks - 1) {
    std::ranges::generate(values_, [&] { return random() % 256; });
    std::ranges::generate(scales_, [&] { return 90 + random() % 37; });
  }

  [[nodiscard]] int size() const { return blocks_ * block(); }

  Fp4Rows view() {
    return {values_.data(), size() / 2, {{scales_.data(), 2, blocks_, dtype_}, 2 * blocks_, rows_}};
  }

  [[nodiscard]] double at(int row, int column) const {
    constexpr std::array kSizes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    const int i = row * size() + column;
    const int code = values_[i / 2] >> i % 2 * 4;
    const std::uint8_t scale = scales_[i / block() * 2];
    return ((code & 8) != 0 ? -1 : 1) * kSizes[code & 7] *
           (dtype_ == DType::kUInt8 ? std::ldexp(1.0, scale - 127) : decode_e4m3(scale));
  }

 private:
  [[nodiscard]] int block() const { return dtype_ == DType::kUInt8 ? 32 : 16; }

  DType dtype_;
  int rows_;
  int blocks_;
  std::vector<std::uint8_t> values_;
  std::vector<std::uint8_t> scales_;
};

class CpuFp4 : public EveryIsa {};
INSTANTIATE_TEST_SUITE_P(, CpuFp4, EveryIsa::all(), EveryIsa::name);

TEST_P(CpuFp4, UnpacksEachValueToItsPlace) {
  std::mt19937 random(1);
  for (const DType scales : {DType::kUInt8, DType::kFloat8E4M3}) {
    for (const int blocks : {1, 2, 7}) {
      Weight weight(scales, 5, blocks, random);
      Scratch scratch;
      const Tile tile = scratch.tile(5, weight.size());
      isa().load_fp4(weight.view(), tile);
      for (int row = 0; row < 5; ++row) {
        for (int column = 0; column < weight.size(); ++column) {
          ASSERT_EQ(tile.row(row)[column], weight.at(row, column)) << row << ", " << column;
        }
      }
    }
  }
}

void check_dots(const Isa& isa, DType scales, int rows, int columns, int blocks) {
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  Weight weight(scales, columns, blocks, random);
  Scratch scratch;
  const Tile a = scratch.tile(rows, weight.size());
  const Tile unpacked = scratch.tile(columns, weight.size());
  const Tile got = scratch.tile(rows, columns);
  const Tile expected = scratch.tile(rows, columns);
  std::generate_n(a.data, rows * a.stride, [&] { return normal(random); });
  std::generate_n(got.data, rows * got.stride, [&] { return normal(random); });
  std::copy_n(got.data, rows * got.stride, expected.data);

  isa.dot_fp4(a, rows, weight.view(), got);
  isa.load_fp4(weight.view(), unpacked);
  isa.dot_streamed(
      {a, {{unpacked.data, 1, weight.size()}, unpacked.stride, columns}, expected, rows});
  EXPECT_TRUE(std::equal(got.data, got.row(rows), expected.data))
      << rows << " x " << columns << " x " << weight.size();
}

TEST_P(CpuFp4, DotsHaveTheBitsOfThoseWithUnpackedWeights) {
  for (const DType scales : {DType::kUInt8, DType::kFloat8E4M3}) {
    for (int rows = 1; rows <= kMostFp4DotRows; ++rows) {
      for (const int columns : {1, 4, 13}) {
        for (const int blocks : {1, 2, 65, 131}) check_dots(isa(), scales, rows, columns, blocks);
      }
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels::cpu::test
