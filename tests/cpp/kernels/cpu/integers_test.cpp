// Products with integer weights on every instruction set, and weights with an order of columns.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "arrays.h"
#include "cpp/ops/host_tensor.h"
#include "fulmen/experts.h"
#include "fulmen/gemm.h"

namespace fulmen::kernels::cpu::test {
namespace {

using ops_test::Floats;

/// Random values and zero points under scales of 1 or 2, in memory that ends with the last of them.
class RandomWeight {
 public:
  RandomWeight(int packing, int rows, int k, int group)
      : packing_(packing),
        k_(k),
        group_(group),
        values_(rows * k / packing),
        words_(rows * k / group) {
    std::mt19937 random(k);
    std::ranges::generate(values_, [&] { return random() % 256; });
    std::ranges::generate(words_, [&] {
      const auto zero = static_cast<int>(random() % (packing == 2 ? 16 : 256));
      return integers::word_of(random() % 2 == 0 ? 1 : 2, zero);
    });
    const DType dtype = packing == 2 ? DType::kUInt8 : DType::kInt8;
    weight.values = TensorView::contiguous(values_.data(), dtype, {rows, k / packing});
    weight.block_scales = TensorView::contiguous(words_.data(), DType::kInt32, {rows, k / group});
  }

  [[nodiscard]] float at(int row, int k) const {
    const std::uint32_t word = words_[(row * k_ + k) / group_];
    const int value = integers::value_at(values_.data(), row * k_ + k, packing_);
    return static_cast<float>(value - integers::zero_of(word)) * integers::scale_of(word);
  }

  Weight weight;

 private:
  int packing_, k_, group_;
  std::vector<std::uint8_t> values_;
  std::vector<std::uint32_t> words_;
};

void make_whole(Floats& floats) {
  for (float& value : floats.values) value = std::round(value);
}

class CpuIntegers : public EveryIsa {};
INSTANTIATE_TEST_SUITE_P(, CpuIntegers, EveryIsa::all(), EveryIsa::name);

TEST_P(CpuIntegers, ProductsOfSmallIntegersAreExact) {
  constexpr int kN = 19;
  for (const int packing : {1, 2}) {
    for (const auto& [k, group] :
         {std::pair{32, 32}, {96, 96}, {224, 32}, {1216, 64}, {2304, 256}}) {
      const RandomWeight b(packing, kN, k, group);
      for (const int m : {1, 2, 3, 35, 40}) {
        Floats x({m, k}, 1);
        const Floats out({m, kN});
        make_whole(x);
        linear(x.view, b.weight, out.view);
        for (int i = 0; i < m * kN; ++i) {
          float sum = 0;
          for (int j = 0; j < k; ++j) sum += x.values[i / kN * k + j] * b.at(i % kN, j);
          ASSERT_EQ(out.values[i], sum) << packing << ", " << m << " x " << k << " at " << i;
        }
      }
    }
  }
}

TEST(InputOrder, SendsEachInputToItsGroupsColumnAndIgnoresThePadding) {
  constexpr int kGroups = 3;
  constexpr int kN = 5;
  constexpr int kInputs = 50;
  RandomWeight b(2, kGroups * kN, 64, 32);
  std::vector<std::int32_t> order;
  std::mt19937 random(1);
  for (int group = 0; group < kGroups; ++group) {
    std::vector<std::int32_t> columns(64);
    std::iota(columns.begin(), columns.end(), 0);
    std::ranges::shuffle(columns, random);
    order.insert(order.end(), columns.begin(), columns.begin() + kInputs);
  }
  const Weight weight{.values = split_first(b.weight.values, kGroups),
                      .block_scales = split_first(*b.weight.block_scales, kGroups),
                      .order = split_first(ops_test::view_of(order), kGroups)};
  std::vector<std::int32_t> ends{2, 2, 5};
  Floats x({6, kInputs}, 1);
  const Floats out({6, kN});
  make_whole(x);
  grouped_gemm(x.view, weight, ops_test::view_of(ends), out.view);
  for (int i = 0; i < 6 * kN; ++i) {
    const int group = i / kN < 2 ? 0 : 2;
    float sum = 0;
    for (int j = 0; j < kInputs && i / kN < 5; ++j) {
      sum += x.values[i / kN * kInputs + j] * b.at(group * kN + i % kN, order[group * kInputs + j]);
    }
    ASSERT_EQ(out.values[i], sum) << i;
  }

  const Floats plain({kN, kInputs}, 2);
  EXPECT_THAT([&] { linear(x.view, {.values = plain.view, .order = weight.order}, out.view); },
              ops_test::fails_with(Error::Kind::kValue, "expected it only for int4"));
}

}  // namespace
}  // namespace fulmen::kernels::cpu::test
