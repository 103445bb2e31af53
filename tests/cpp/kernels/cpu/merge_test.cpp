#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "arrays.h"
#include "kernels/cpu/cpu.h"

namespace fulmen::kernels::cpu::test {
namespace {

constexpr HeadShape kShape{2, 70, 3, 37};
constexpr int kDim = kShape.head_dim;

struct Side {
  Side(DType dtype, Layout layout)
      : out(kShape, dtype, layout),
        lse({kShape.batch, kShape.rows, kShape.heads, 1}, DType::kFloat32, layout) {}
  Partial view() { return {out.view(), lse.row_view()}; }

  /// Makes vector i a result over no keys.
  void clear(int i) {
    lse.set(i, -kInf);
    for (int d = 0; d < kDim; ++d) out.set(i * kDim + d, kNaN);
  }

  Array out;
  Array lse;
};

class CpuMerge : public EveryIsa {
 protected:
  void SetUp() override {
    EveryIsa::SetUp();
    std::mt19937 random(1);
    for (Side* side : {&a_, &b_, &dmerged_}) {
      side->out.randomize(random);
      side->lse.randomize(random, 0, 3);
    }
    for (const int i : {0, 2}) a_.clear(i);
    for (const int i : {1, 2}) b_.clear(i);
    a_.lse.set(3, 200);
    b_.lse.set(4, 200);
    add_side(a_, shares_[0]);
    add_side(b_, shares_[1]);
  }

  void expect_gradient(Side& got, Side& side, const std::vector<double>& shares) {
    const std::vector<double> out = side.out.values();
    std::vector<double> dout = dmerged_.out.values();
    std::vector<double> dlse = dmerged_.lse.values();
    for (int i = 0; i < side.out.size(); ++i) {
      if (shares[i / kDim] > 0) dlse[i / kDim] += dout[i] * (out[i] - out_[i]);
      dout[i] *= shares[i / kDim];
    }
    for (int i = 0; i < side.lse.size(); ++i) dlse[i] *= shares[i];
    EXPECT_TRUE(is_close(got.out, dout));
    EXPECT_TRUE(is_close(got.lse, dlse));
  }

  Side a_{DType::kFloat32, Layout::kHeadsFirst};
  Side b_{DType::kBFloat16, Layout::kStridedAndMisaligned};
  Side dmerged_{DType::kFloat16, Layout::kContiguous};
  std::array<std::vector<double>, 2> shares_;
  std::vector<double> out_ = std::vector<double>(a_.out.size());
  std::vector<double> lse_;

 private:
  void add_side(Side& side, std::vector<double>& shares) {
    const std::vector<double> lse_b = b_.lse.values();
    const std::vector<double> out = side.out.values();
    lse_ = a_.lse.values();
    shares = side.lse.values();
    for (int i = 0; i < side.lse.size(); ++i) {
      lse_[i] = std::log(std::exp(lse_[i]) + std::exp(lse_b[i]));
      shares[i] = shares[i] == -kInf ? 0 : std::exp(shares[i] - lse_[i]);
    }
    for (int i = 0; i < side.out.size(); ++i) {
      if (shares[i / kDim] > 0) out_[i] += shares[i / kDim] * out[i];
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, CpuMerge, EveryIsa::all(), EveryIsa::name);

TEST_P(CpuMerge, WeighsEachSideAndIgnoresEmptyOnes) {
  Side merged(DType::kFloat16, Layout::kContiguous);
  merge({kShape, a_.view(), b_.view(), merged.view()}, 2);
  EXPECT_TRUE(is_close(merged.out, out_));
  EXPECT_TRUE(is_close(merged.lse, lse_));
}

TEST_P(CpuMerge, WorksInPlace) {
  merge({kShape, a_.view(), b_.view(), a_.view()}, 2);
  EXPECT_TRUE(is_close(a_.out, out_));
  EXPECT_TRUE(is_close(a_.lse, lse_));
}

TEST_P(CpuMerge, KeepsNan) {
  a_.lse.set(5, kNaN);
  b_.lse.set(6, kNaN);
  merge({kShape, a_.view(), b_.view(), a_.view()}, 1);
  for (const int i : {5, 6}) {
    EXPECT_TRUE(std::isnan(a_.lse.values()[i]));
    EXPECT_TRUE(std::isnan(a_.out.values()[i * kDim]));
  }
}

TEST_P(CpuMerge, DifferentiatesOutputAndLse) {
  Side da(DType::kFloat32, Layout::kContiguous);
  Side db(DType::kBFloat16, Layout::kHeadsFirst);
  merge_backward({kShape, a_.view(), b_.view(), dmerged_.view(), da.view(), db.view()}, 2);
  expect_gradient(da, a_, shares_[0]);
  expect_gradient(db, b_, shares_[1]);

  merge_backward({kShape, a_.view(), b_.view(), {dmerged_.out.view(), {}}, da.view(), db.view()},
                 2);
  dmerged_.lse.fill(0);
  expect_gradient(da, a_, shares_[0]);
  expect_gradient(db, b_, shares_[1]);
}

}  // namespace
}  // namespace fulmen::kernels::cpu::test
