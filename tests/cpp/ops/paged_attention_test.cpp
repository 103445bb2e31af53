// Most tests spoil one argument of a good call.
#include "fulmen/paged_attention.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "cpp/ops/host_tensor.h"

namespace fulmen::ops_test {
namespace {

using testing::Each;
using testing::IsNan;
using enum Error::Kind;

class Paged : public testing::Test {
 protected:
  void attend() { paged_attention(q.view, cache, out.view, lse.view, options); }
  void append() { append_kv(k.view, v.view, cache, append_options); }

  void expect_attend_fails(const std::string& text, Error::Kind kind = kValue) {
    EXPECT_THAT([&] { attend(); }, fails_with(kind, "paged_attention: " + text));
    EXPECT_THAT(out.values, Each(IsNan()));
  }
  void expect_append_fails(const std::string& text, Error::Kind kind = kValue) {
    EXPECT_THAT([&] { append(); }, fails_with(kind, "append_kv: " + text));
    EXPECT_THAT(k_pages.values, Each(IsNan()));
    EXPECT_THAT(v_pages.values, Each(IsNan()));
  }
  void expect_both_fail(const std::string& text, Error::Kind kind = kValue) {
    expect_attend_fails(text, kind);
    expect_append_fails(text, kind);
  }

  void expect_dense_result() {
    Floats dense{{2, 5, 4, 8}}, dense_lse{{2, 4, 5}};
    AttentionOptions causal;
    causal.causal = true;
    attention(q.view, k.view, v.view, dense.view, dense_lse.view, causal);
    append();
    attend();
    EXPECT_THAT(out.values, near(dense.values));
    EXPECT_THAT(lse.values, near(dense_lse.values));
  }

  Floats q{{2, 5, 4, 8}, 1}, k{{2, 5, 2, 8}, 2}, v{{2, 5, 2, 8}, 3};
  Floats out{{2, 5, 4, 8}}, lse{{2, 4, 5}}, k_pages{{5, 4, 2, 8}}, v_pages{{5, 4, 2, 8}};
  std::vector<std::int32_t> entries{3, 0, -1, 4, 1, 99}, lengths{5, 5}, offsets{0, 5, 10};
  PagedCache cache{k_pages.view, v_pages.view,
                   TensorView::contiguous(entries.data(), DType::kInt32, {2, 3}), view_of(lengths)};
  PagedAttentionOptions options;
  AppendOptions append_options;
};

TEST_F(Paged, AppendThenAttendIsDenseAttention) { expect_dense_result(); }

TEST_F(Paged, ScalesCancelInEveryForm) {
  Floats scales({2});
  scales.values[0] = 0.3F;
  scales.values[1] = 5;
  options.k_scale = append_options.k_scale = scales.view;
  options.v_scale = 5.0F;
  append_options.v_scale = slice(scales.view, 0, 1, 1);
  expect_dense_result();
}

TEST_F(Paged, PackedTokensGiveTheSameResult) {
  append();
  attend();
  const auto packed = [](Floats& tensor, int heads) {
    return TensorView::contiguous(tensor.values.data(), DType::kFloat32, {10, heads, 8});
  };
  Floats packed_out({10, 4, 8});
  std::ranges::fill(k_pages.values, NAN);
  options.cu_seqlens_q = append_options.cu_seqlens = view_of(offsets);
  append_kv(packed(k, 2), packed(v, 2), cache, append_options);
  paged_attention(packed(q, 4), cache, packed_out.view, std::nullopt, options);
  EXPECT_EQ(packed_out.values, out.values);

  offsets[1] = 11;
  EXPECT_THAT([&] { paged_attention(packed(q, 4), cache, packed_out.view, {}, options); },
              fails_with(kValue, "cu_seqlens_q[1] is 11"));
  EXPECT_THAT([&] { append_kv(packed(k, 2), packed(v, 2), cache, append_options); },
              fails_with(kValue, "cu_seqlens[1] is 11"));
}

TEST_F(Paged, ReachesTheLastPageOfAHugePool) {
  constexpr std::int64_t kPages = std::int64_t{1} << 26;
  constexpr std::size_t kBytes = kPages * 128 * sizeof(float);
  void* pool = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pool == MAP_FAILED) GTEST_SKIP() << "can't reserve 32 GiB of addresses";
  const TensorView both = TensorView::contiguous(pool, DType::kFloat32, {kPages, 8, 2, 8});
  cache.k_pages = slice(both, 1, 0, 4);
  cache.v_pages = slice(both, 1, 4, 4);
  entries[0] = kPages - 1;
  expect_dense_result();
  munmap(pool, kBytes);
}

TEST_F(Paged, AnEmptyCacheGivesZeros) {
  cache.k_pages.shape[0] = cache.v_pages.shape[0] = 0;
  expect_both_fail("lengths[0] is 5; expected 0 to 0, as k_pages has no pages");
  lengths[0] = lengths[1] = 0;
  attend();
  EXPECT_THAT(out.values, Each(0));
  EXPECT_THAT(lse.values, Each(-INFINITY));
}

TEST_F(Paged, AnEmptyBatchDoesNothing) {
  for (TensorView* view :
       {&q.view, &k.view, &v.view, &out.view, &lse.view, &cache.page_table, &cache.lengths}) {
    view->shape[0] = 0;
  }
  append();
  attend();
  EXPECT_THAT(out.values, Each(IsNan()));
}

TEST_F(Paged, LengthsFitTheTable) {
  lengths[1] = 13;
  expect_both_fail("lengths[1] is 13; expected 0 to 12");
  lengths[1] = -1;
  expect_both_fail("lengths[1] is -1");
  lengths[1] = 4;
  expect_append_fails("lengths[1] is 4; expected at least 5");
}

TEST_F(Paged, PagesInUseExist) {
  entries[4] = 5;
  expect_both_fail("page_table[1, 1] is 5; expected 0 to 4");
  entries[4] = -1;
  expect_both_fail("page_table[1, 1] is -1");
}

TEST_F(Paged, ShapesAgree) {
  cache.lengths.shape[0] = 1;
  expect_both_fail("lengths has shape [1]; expected [2]");
  cache.page_table.shape[0] = 1;
  expect_both_fail("page_table has shape [1, 3]; expected [2, 3]");
  cache.v_pages.shape[0] = 4;
  expect_both_fail("v_pages has shape [4, 4, 2, 8]");
  cache.k_pages.shape[3] = 4;
  expect_both_fail("k_pages has head dim 4; expected 8");
  cache.k_pages.shape[1] = 0;
  expect_both_fail("k_pages has page size 0");
}

TEST_F(Paged, HeadCountsAgree) {
  q.view.shape[2] = 3;
  expect_attend_fails("k_pages has 2 heads; expected a number that divides the 3 heads of q");
  k.view.shape[2] = v.view.shape[2] = 1;
  expect_append_fails("k_pages has 2 heads; expected 1");
}

TEST_F(Paged, PoolsHaveTheTokensDtypeOrE4m3) {
  cache.k_pages.dtype = DType::kFloat16;
  expect_both_fail("k_pages has dtype float16; expected float32, the dtype of ", kType);
  cache.k_pages.dtype = DType::kFloat8E4M3;
  expect_both_fail("v_pages has dtype float32; expected float8_e4m3fn", kType);
}

TEST_F(Paged, OnlyPoolsMayBeE4m3) {
  q.view.dtype = k.view.dtype = v.view.dtype = DType::kFloat8E4M3;
  const std::string text = " has dtype float8_e4m3fn; expected float16, bfloat16 or float32";
  expect_attend_fails("q" + text, kType);
  expect_append_fails("k" + text, kType);
  const AttentionResult result{q.view, lse.view};
  EXPECT_THAT([&] { merge_attention(result, result, result); }, fails_with(kType, text));
}

TEST_F(Paged, ScalesArePositive) {
  options.v_scale = append_options.v_scale = 0.0F;
  expect_both_fail("v_scale is 0.000000; expected a positive");
  Floats scales({3});
  options.v_scale = append_options.v_scale = scales.view;
  expect_both_fail("v_scale has shape [3]; expected [2]");
  options.v_scale = append_options.v_scale = slice(scales.view, 0, 0, 2);
  expect_both_fail("v_scale[0] is nan");
}

TEST_F(Paged, RotaryTablesCoverEveryPosition) {
  const Floats table({4, 5}, 1);
  append_options.cos = table.view;
  expect_append_fails("cos came without sin");
  append_options.sin = table.view;
  expect_append_fails("cos has shape [4, 5]; expected 1 or more positions and 1 to 4 columns");
  append_options.cos = append_options.sin = slice(table.view, 1, 0, 4);
  expect_append_fails("cos has 4 positions; expected at least 5");
}

TEST_F(Paged, QueriesAreRotatedIntoTheirOutput) {
  Floats cos({5, 1}), sin({5, 1});
  std::ranges::fill(cos.values, 0);
  std::ranges::fill(sin.values, 1);
  append_options.cos = cos.view;
  append_options.sin = sin.view;
  append_options.q = slice(q.view, 1, 0, 4);
  expect_append_fails("q came without q_out");
  append_options.q_out = out.view;
  expect_append_fails("q has shape [2, 4, 4, 8]; expected [2, 5, 4, 8]");
  append_options.q = q.view;
  append();
  for (std::size_t i = 0; i < q.values.size(); i += 8) {
    q.values[i] = -std::exchange(q.values[i + 1], q.values[i]);
  }
  EXPECT_EQ(out.values, q.values);
}

TEST_F(Paged, TheBackendMustSuitTheDevice) {
  options.backend = append_options.backend = Backend::kSm90;
  expect_both_fail("backend is \"sm90\", which can't run on cpu");
}

}  // namespace
}  // namespace fulmen::ops_test
