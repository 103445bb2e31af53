#include "fulmen/gemm.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "cpp/ops/host_tensor.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/run.h"

namespace fulmen::ops_test {
namespace {

using testing::ElementsAre;
constexpr Error::Kind kValue = Error::Kind::kValue;

struct Filled : Floats {
  Filled(Shape shape, std::initializer_list<float> numbers) : Floats(shape) {
    std::ranges::copy(numbers, values.begin());
  }
};

TensorView transposed(TensorView view) {
  std::swap(view.shape[0], view.shape[1]);
  std::swap(view.strides[0], view.strides[1]);
  return view;
}

TensorView reversed(TensorView view, int axis) {
  view = slice(view, axis, view.shape[axis] - 1, view.shape[axis]);
  view.strides[axis] *= -1;
  return view;
}

class Gemm : public testing::Test {
 protected:
  Filled a_{{2, 3}, {1, 2, 3, 4, 5, 6}};
  Filled b_{{3, 2}, {1, 0, 0, 1, 2, -1}};
  Floats out_{{2, 2}};
};

TEST_F(Gemm, Multiplies) {
  gemm(a_.view, b_.view, out_.view);
  EXPECT_THAT(out_.values, ElementsAre(7, -1, 16, -1));
}

TEST_F(Gemm, TakesNegativeStrides) {
  gemm(reversed(a_.view, 1), reversed(b_.view, 0), reversed(reversed(out_.view, 0), 1));
  EXPECT_THAT(out_.values, ElementsAre(-1, 16, -1, 7));
}

TEST_F(Gemm, LinearAddsToItsResidualInPlace) {
  const Filled bias({2}, {10, 20});
  const Filled stream({2, 2}, {100, 200, 300, 400});
  LinearOptions options;
  options.bias = bias.view;
  options.residual = stream.view;
  linear(a_.view, transposed(b_.view), stream.view, options);
  EXPECT_THAT(stream.values, ElementsAre(117, 219, 326, 419));
}

TEST_F(Gemm, LinearTakesWhatQuantizeWrites) {
  const Filled weight({2, 3}, {448, -2, 0, 1, 2, 7});
  std::vector<std::uint8_t> bytes(6, 0xFF);
  const TensorView values = TensorView::contiguous(bytes.data(), DType::kFloat8E4M3, {2, 3});
  const Floats scales({2});
  const Weight quantized{values, scales.view};
  quantize(weight.view, quantized);
  EXPECT_THAT(scales.values, ElementsAre(1, 1.0F / 64));
  linear(a_.view, quantized, out_.view);
  EXPECT_THAT(out_.values, ElementsAre(444, 26, 1782, 56));
}

TEST_F(Gemm, RefusesABadResult) {
  EXPECT_THAT(
      [&] {
        gemm(a_.view, b_.view, Floats({2, 3}).view);
      },
      fails_with(kValue, "gemm: out has shape [2, 3]; expected [2, 2], [M, N]"));
  EXPECT_THAT([&] { gemm(a_.view, b_.view, slice(a_.view, 1, 0, 2)); },
              fails_with(kValue, "out shares memory with a"));
  GemmOptions options;
  options.c = transposed(out_.view);
  options.beta = 1;
  EXPECT_THAT([&] { gemm(a_.view, b_.view, out_.view, options); },
              fails_with(kValue, "out shares memory with c in another layout"));
}

TEST_F(Gemm, QuantizeRefusesBadResults) {
  TensorView values = transposed(b_.view);
  Floats scales({2});
  const auto call = [&] { quantize(a_.view, {values, scales.view}); };
  EXPECT_THAT(call, fails_with(Error::Kind::kType, "quantize: values has dtype float32"));
  values.dtype = DType::kInt8;
  scales.view = reversed(scales.view, 0);
  EXPECT_THAT(call, fails_with(kValue, "scales has stride -1; expected 1"));
}

TEST(GemmBatch, BecomesRowsOnlyIfTheyAreEvenlySpacedAndShareB) {
  const Floats a({4, 3, 8}), b({4, 8, 5}), out({4, 3, 5});
  const auto folded = [&](int rows, int matrices) {
    const TensorView left = slice(a.view, 1, 0, rows);
    kernels::GemmParams params =
        ops::gemm_params({"gemm", {"a", left}}, left, slice(b.view, 0, 0, matrices),
                         slice(out.view, 1, 0, rows), {});
    ops::fold_batch_into_rows(params);
    return std::vector<std::int64_t>{params.batch, params.m, params.a.row_stride};
  };
  EXPECT_THAT(folded(3, 1), ElementsAre(1, 12, 8));
  EXPECT_THAT(folded(1, 1), ElementsAre(1, 4, 24));
  EXPECT_THAT(folded(2, 1), ElementsAre(4, 2, 8));
  EXPECT_THAT(folded(3, 4), ElementsAre(4, 3, 8));
}

TEST(GemmStaging, PadsRowsAndCopiesASharedMatrixOnce) {
  const ops::OperandCopy each =
      ops::plan_operand_copy({nullptr, 99, 1, 9, DType::kBFloat16}, 3, 9, 11);
  EXPECT_EQ(each.layout.offset(2, 8, 10), (2 * 9 + 8) * 16 + 10);
  EXPECT_EQ(each.batch, 3);
  EXPECT_EQ(each.bytes, 1024U);

  const ops::OperandCopy shared =
      ops::plan_operand_copy({nullptr, 0, 17, 1, DType::kInt8}, 3, 9, 17);
  EXPECT_EQ(shared.layout.offset(2, 8, 16), 8 * 32 + 16);
  EXPECT_EQ(shared.batch, 1);
  EXPECT_EQ(shared.bytes, 512U);
}

}  // namespace
}  // namespace fulmen::ops_test
