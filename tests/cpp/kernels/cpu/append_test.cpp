#include <gtest/gtest.h>

#include <complex>
#include <random>
#include <vector>

#include "paged_case.h"

namespace fulmen::kernels::cpu::test {
namespace {

/// Three sequences, the second with no new token, between spare rows.
struct AppendCase {
  static constexpr int kHeadDim = 22;

  AppendCase(DType cache_dtype, Layout layout, int pairs, bool interleaved)
      : cache({45, 6, 1}, {7, 2, kHeadDim, cache_dtype, layout}),
        k({1, 43, 2, kHeadDim}, cache_dtype == DType::kFloat8E4M3 ? DType::kFloat16 : cache_dtype,
          layout),
        q({1, 43, 3, kHeadDim}, k.dtype(), layout),
        cos({1, 45, 1, pairs}, DType::kFloat32, layout),
        sin(cos.shape(), DType::kBFloat16) {
    std::mt19937 random(1);
    for (Array* input : {&k, &v, &q, &cos, &sin}) input->randomize(random);
    params = {k.shape(),
              3,
              {offsets.data()},
              k.view(),
              v.view(),
              cache.pools(),
              {cos.view(), sin.view(), 45, pairs, interleaved},
              3,
              q.view(),
              q_out.view()};
  }

  void rotate(Array& from, int row, int head, int position, double factor, double* to) {
    const int at = from.index(0, row, head);
    const Rotary& rotary = params.rotary;
    for (int d = 0; d < kHeadDim; ++d) to[d] = factor * from.get(at + d);
    for (int i = 0; i < rotary.pairs; ++i) {
      double& a = to[rotary.interleaved ? 2 * i : i];
      double& b = to[rotary.interleaved ? 2 * i + 1 : i + rotary.pairs];
      const int angle = cos.index(0, position, 0) + i;
      const std::complex turned = std::complex(a, b) * std::complex(cos.get(angle), sin.get(angle));
      a = turned.real();
      b = turned.imag();
    }
  }

  void expect_right() {
    std::vector<double> keys(cache.k.size(), kNaN), values = keys, queries(q.size(), 0);
    for (int b = 0; b < 3; ++b) {
      for (int row = offsets[b]; row < offsets[b + 1]; ++row) {
        const int position = cache.lengths[b] - (offsets[b + 1] - row);
        for (int head = 0; head < 3; ++head) {
          rotate(q, row, head, position, 1, &queries[q.index(0, row, head)]);
        }
        for (int head = 0; head < 2; ++head) {
          const int slot = cache.index(b, position, head);
          rotate(k, row, head, position, 1 / cache.k_scales[head], &keys[slot]);
          for (int d = 0; d < kHeadDim; ++d) {
            values[slot + d] = v.get(v.index(0, row, head) + d) / cache.v_scales[head];
          }
        }
      }
    }
    append_kv(params, 2);
    EXPECT_TRUE(is_close(cache.k, keys));
    EXPECT_TRUE(is_close(cache.v, values));
    EXPECT_TRUE(is_close(q_out, queries));
  }

  Cache cache;
  std::vector<int> offsets{1, 41, 41, 42};
  Array k, q, cos, sin;
  Array v = k, q_out = q;
  AppendParams params;
};

class CpuAppend : public EveryIsa {};
INSTANTIATE_TEST_SUITE_P(, CpuAppend, EveryIsa::all(), EveryIsa::name);

TEST_P(CpuAppend, RotatesScalesAndWritesOnlyItsSlots) {
  for (const DType dtype : kCacheDtypes) {
    for (const Layout layout : {Layout::kHeadsFirst, Layout::kStridedAndMisaligned}) {
      for (const int pairs : {0, 3, 11}) {
        SCOPED_TRACE(testing::Message() << name_of(dtype) << ", " << pairs << " pairs");
        AppendCase(dtype, layout, pairs, false).expect_right();
        AppendCase(dtype, layout, pairs, true).expect_right();
      }
    }
  }
}

TEST_P(CpuAppend, RotatesQueriesInPlace) {
  AppendCase call(DType::kBFloat16, Layout::kContiguous, 11, false);
  append_kv(call.params, 1);
  call.params.q_out = call.params.q;
  append_kv(call.params, 1);
  EXPECT_TRUE(call.q.bytes() == call.q_out.bytes());
}

TEST_P(CpuAppend, WritesNoTokenThatHasNoSlot) {
  AppendCase call(DType::kFloat32, Layout::kContiguous, 11, false);
  const std::vector<std::uint8_t> before = call.cache.k.bytes();
  call.cache.lengths[0] = 1000;
  call.cache.entries[2 * call.cache.width] = 1000;
  append_kv(call.params, 1);
  EXPECT_TRUE(call.cache.k.bytes() == before);
  EXPECT_TRUE(call.cache.v.bytes() == before);
}

}  // namespace
}  // namespace fulmen::kernels::cpu::test
