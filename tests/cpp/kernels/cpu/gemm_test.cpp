#include "kernels/params/gemm.h"

#include <gtest/gtest.h>

#include <bit>
#include <numbers>
#include <utility>

#include "cpp/kernels/cpu/arrays.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/gemm/plan.h"

namespace fulmen::kernels::cpu::test {
namespace {

constexpr std::array kFloats{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr std::array kWeights{DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                              DType::kFloat8E4M3, DType::kInt8};

/// [rows, columns], stored row by row or column by column.
struct Grid {
  Array array;
  int rows;
  int columns;
  bool by_columns;

  Grid(int rows, int columns, DType dtype = DType::kFloat32, bool by_columns = false)
      : array({1, 1, 1, rows * columns}, dtype),
        rows(rows),
        columns(columns),
        by_columns(by_columns) {}

  Matrix view() {
    return {array.view().data, 0, by_columns ? 1 : columns, by_columns ? rows : 1, array.dtype()};
  }
  double at(int i, int j) { return array.get(static_cast<int>(view().offset(0, i, j))); }

  void fill_with_integers(std::mt19937& random, int low, int high) {
    std::uniform_int_distribution<int> integer(low, high);
    for (int i = 0; i < array.size(); ++i) array.set(i, integer(random));
  }
};

GemmParams product(Grid& a, Grid& b, Grid& out) {
  GemmParams params;
  params.m = a.rows;
  params.n = b.rows;
  params.k = a.columns;
  params.a = a.view();
  params.b = b.view();
  params.out = out.view();
  return params;
}

/// `weight(i, j, element)` multiplies each element.
template <typename Weight>
std::vector<double> sums_of(Grid& a, Grid& b, const Weight& weight) {
  const std::vector<double> left = a.array.values();
  const std::vector<double> right = b.array.values();
  const Matrix a_view = a.view();
  const Matrix b_view = b.view();
  std::vector<double> sums;
  for (int i = 0; i < a.rows; ++i) {
    for (int j = 0; j < b.rows; ++j) {
      double sum = 0;
      for (int k = 0; k < a.columns; ++k) {
        sum += left[a_view.offset(0, i, k)] * right[b_view.offset(0, j, k)] * weight(i, j, k);
      }
      sums.push_back(sum);
    }
  }
  return sums;
}

std::vector<double> sums_of(Grid& a, Grid& b) {
  return sums_of(a, b, [](int, int, int) { return 1; });
}

class CpuGemm : public EveryIsa {
 protected:
  std::mt19937 random_{1};
};
INSTANTIATE_TEST_SUITE_P(, CpuGemm, EveryIsa::all(), EveryIsa::name);

TEST_P(CpuGemm, SmallIntegersAreExactInEveryWay) {
  for (const DType dtype : kWeights) {
    for (const int layouts : {0, 1, 2, 3}) {
      Grid b(171, 1083, dtype, layouts % 2 == 1);
      b.fill_with_integers(random_, -3, 3);
      for (const int m : {1, 2, 3, 4, 5, 7, 41}) {
        Grid a(m, b.columns, size_of(dtype) == 1 ? DType::kBFloat16 : dtype, layouts > 1);
        a.fill_with_integers(random_, -3, 3);
        Grid out(m, b.rows);
        gemm(product(a, b, out), 2);
        ASSERT_EQ(out.array.values(), sums_of(a, b)) << name_of(dtype) << layouts << " " << m;
      }
    }
  }
}

TEST_P(CpuGemm, Int8SumsPast24BitsAreExact) {
  for (const int m : {1, 40}) {
    for (const bool by_columns : {false, true}) {
      Grid a(m, 3001, DType::kInt8), b(19, 3001, DType::kInt8, by_columns), unused(0, 0);
      a.fill_with_integers(random_, 110, 127);
      b.fill_with_integers(random_, -127, -110);
      std::vector<std::int32_t> out(m * b.rows, 1);
      GemmParams params = product(a, b, unused);
      params.out = {out.data(), 0, b.rows, 1, DType::kInt32};
      gemm(params, 1);
      EXPECT_EQ(std::vector<double>(out.begin(), out.end()), sums_of(a, b));
    }
  }
}

TEST_P(CpuGemm, BlocksHaveTheirOwnScales) {
  std::vector<float> scales(200);
  for (float& scale : scales) scale = static_cast<float>(1 << random_() % 3);
  for (const int m : {2, 40}) {
    Grid a(m, 300, DType::kFloat8E4M3), b(150, 300, DType::kFloat8E4M3), out(m, 150);
    a.fill_with_integers(random_, -3, 3);
    b.fill_with_integers(random_, -3, 3);
    GemmParams params = product(a, b, out);
    params.a_scale = {.values = scales.data(), .row_stride = 3, .k_stride = 1};
    params.b_scale = {
        .values = scales.data(), .row_stride = 1, .k_stride = 2, .blocked_rows = true};
    gemm(params, 1);
    EXPECT_EQ(out.array.values(), sums_of(a, b, [&](int i, int j, int k) {
                return scales[3 * i + k / 128] * scales[j / 128 + k / 128 * 2];
              }));
  }
}

double activated(Activation activation, double x) {
  if (activation == Activation::kGelu) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (activation != Activation::kGeluTanh) return x / (1 + std::exp(-x));
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

TEST_P(CpuGemm, ActivationsAreWithinAFewSteps) {
  Grid a(1, 1), b(4001, 1), out(1, 4001);
  a.array.fill(1);
  for (int j = 0; j < b.rows; ++j) b.array.set(j, (j - 2000) / 100.0);
  GemmParams params = product(a, b, out);
  for (const Activation activation :
       {Activation::kGelu, Activation::kGeluTanh, Activation::kSilu}) {
    params.activation = activation;
    gemm(params, 1);
    for (int j = 0; j < b.rows; ++j) {
      const double x = b.at(j, 0);
      ASSERT_NEAR(out.at(0, j), activated(activation, x), 5e-7 * std::abs(x)) << x;
    }
  }
}

TEST_P(CpuGemm, TheWholeEpilogue) {
  for (const DType dtype : kFloats) {
    Grid a(5, 20), b(74, 20), bias(1, 74, dtype), c(5, 37, dtype, true), out(5, 37, dtype);
    for (Grid* grid : {&a, &b, &bias, &c}) grid->array.randomize(random_);
    GemmParams params = product(a, b, out);
    params.alpha = 0.25;
    params.bias = bias.view();
    params.activation = Activation::kSwiglu;
    params.beta = -3;
    params.c = c.view();
    gemm(params, 1);
    const std::vector<double> sums = sums_of(a, b);
    std::vector<double> expected;
    for (int i = 0; i < out.rows; ++i) {
      const auto sum = [&](int j) { return sums[i * b.rows + j] / 4 + bias.at(0, j); };
      for (int j = 0; j < out.columns; ++j) {
        expected.push_back(activated(Activation::kSilu, sum(j)) * sum(37 + j) - 3 * c.at(i, j));
      }
    }
    EXPECT_TRUE(is_close(out.array, expected));
  }
}

TEST_P(CpuGemm, BitsIgnoreTheThreadsAndWhenInvariantTheOtherRows) {
  for (const bool by_columns : {false, true}) {
    Grid a(60, 2501), b(203, 2501, DType::kFloat8E4M3, by_columns);
    a.array.randomize(random_);
    b.array.randomize(random_);
    const auto first_row = [&](int m, int threads, bool invariant) {
      Grid out(m, b.rows);
      GemmParams params = product(a, b, out);
      params.m = m;
      params.batch_invariant = invariant;
      gemm(params, threads);
      std::vector<double> values = out.array.values();
      values.resize(b.rows);
      return values;
    };
    const std::vector<double> whole = first_row(60, 1, true);
    for (const int m : {1, 2, 9, 30, 50}) {
      EXPECT_EQ(first_row(m, 3, true), whole) << m;
      EXPECT_EQ(first_row(m, 5, false), first_row(m, 1, false)) << m;
    }
  }
}

TEST_P(CpuGemm, SplittingKKeepsTheBits) {
  Grid a(3, 1500), b(410, 1500, DType::kBFloat16, true), alone(3, 205), shared(3, 205);
  a.array.randomize(random_);
  b.array.randomize(random_);
  GemmParams params = product(a, b, alone);
  params.activation = Activation::kSwiglu;
  ASSERT_FALSE(plan_gemm(params, isa(), 1).splits_k);
  gemm(params, 1);
  params.out = shared.view();
  for (const int threads : {2, 3}) {
    ASSERT_TRUE(plan_gemm(params, isa(), threads).splits_k);
    shared.array.fill(kNaN);
    gemm(params, threads);
    EXPECT_EQ(shared.array.values(), alone.array.values());
  }
}

TEST_P(CpuGemm, QuantizeRoundsTiesToEven) {
  const std::vector<double> row{254, -254, 1, 3, 5, -1, -3, 2.2, 0, 253, 7};
  Grid source(2, 11, DType::kFloat32), target(2, 11, DType::kInt8);
  source.array.fill(0);
  for (int j = 0; j < 11; ++j) source.array.set(j, row[j]);
  std::vector<float> scales(2, NAN);
  quantize({2, 11, source.view(), target.view(), scales.data()}, 1);
  std::vector<double> expected{127, -127, 0, 2, 2, 0, -2, 1, 0, 126, 4};
  expected.resize(22);
  EXPECT_EQ(target.array.values(), expected);
  EXPECT_EQ(scales, (std::vector<float>{2, 1}));
}

TEST(CpuGemmPlan, FewRowsReadTheWeightInPlaceOnEveryThread) {
  GemmParams params;
  params.m = 1;
  params.n = params.k = 4096;
  params.b = {.row_stride = 4096, .column_stride = 1};
  for (const GemmWay way : {GemmWay::kStreamedDots, GemmWay::kStreamedSums}) {
    const GemmPlan plan = plan_gemm(params, current_isa(), 8);
    EXPECT_EQ(plan.way, way);
    EXPECT_EQ(plan.threads, 8);
    const int k_parts = plan.splits_k ? params.k / plan.depth : 1;
    EXPECT_EQ(ceil_div(params.n, plan.columns) * k_parts % 8, 0);
    std::swap(params.b.row_stride, params.b.column_stride);
  }
  params.m = 512;
  EXPECT_EQ(plan_gemm(params, current_isa(), 8).way, GemmWay::kPacked);
  params.m = params.n = params.k = 32;
  EXPECT_EQ(plan_gemm(params, current_isa(), 8).threads, 1);
}

/// What the dot instruction does, so that the packing is tested on every CPU.
void multiply_pairs_plainly(const Product& product) {
  const auto half = [](float word, int high) {
    const auto bits = std::bit_cast<std::uint32_t>(word);
    return std::bit_cast<float>(high == 1 ? bits & 0xFFFF0000U : bits << 16);
  };
  for (int i = 0; i < product.rows; ++i) {
    for (int j = 0; j < product.columns; ++j) {
      for (int k = 0; k < 2 * product.depth; ++k) {
        product.c.row(i)[j] +=
            half(product.a.row(i)[k / 2], k % 2) * half(product.b.row(k / 2)[j], k % 2);
      }
    }
  }
}

TEST_P(CpuGemm, PairsOfBf16InEveryLayout) {
  Isa paired = isa();
  if (paired.multiply_bf16_pairs == nullptr) paired.multiply_bf16_pairs = multiply_pairs_plainly;
  const Isa& before = current_isa();
  use_isa(paired);
  for (const int layout : {0, 1, 2, 3}) {
    for (const int k : {1, 64, 1031}) {
      Grid a(43, k, DType::kBFloat16, layout / 2 == 1), b(83, k, DType::kBFloat16, layout % 2 == 1);
      Grid out(43, 83, DType::kBFloat16);
      for (Grid* grid : {&a, &b}) grid->array.randomize(random_);
      GemmParams params = product(a, b, out);
      EXPECT_EQ(plan_gemm(params, paired, 1).way, GemmWay::kPackedPairs);
      gemm(params, 1);
      EXPECT_TRUE(is_close(out.array, sums_of(a, b))) << layout << ", " << k;
      params.batch_invariant = true;
      EXPECT_NE(plan_gemm(params, paired, 1).way, GemmWay::kPackedPairs);
    }
  }
  use_isa(before);
}

}  // namespace
}  // namespace fulmen::kernels::cpu::test
