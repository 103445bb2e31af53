// The GPU against the CPU backend, on problems small enough for compute-sanitizer.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "fulmen/attention.h"

namespace fulmen {
namespace {

using Shape = std::initializer_list<std::int64_t>;
enum Side { kOnCpu, kOnGpu };

#define EXPECT_CUDA(call) EXPECT_STREQ(cudaGetErrorName(call), "cudaSuccess")

/// The same contiguous tensor on the CPU and the GPU, `shift` elements into its memory. It starts
/// as all ones in binary, which is NaN in every float dtype.
class Twin {
 public:
  Twin(DType dtype, Shape shape, int shift = 0) : dtype_(dtype), shift_(shift) {
    for (const std::int64_t extent : shape) count_ *= extent;
    host_.resize((shift + count_) * size_of(dtype), 0xff);
    EXPECT_CUDA(cudaMalloc(&device_, host_.size()));
    const int skip = shift * size_of(dtype);
    views_[kOnCpu] = TensorView::contiguous(host_.data() + skip, dtype, shape);
    views_[kOnGpu] = TensorView::contiguous(device_ + skip, dtype, shape, Device::cuda());
    upload();
  }
  explicit Twin(const std::vector<std::int32_t>& values)
      : Twin(DType::kInt32, {std::ssize(values)}) {
    std::memcpy(host_.data(), values.data(), host_.size());
    upload();
  }
  ~Twin() { cudaFree(device_); }
  Twin(const Twin&) = delete;
  Twin& operator=(const Twin&) = delete;

  const TensorView& operator[](Side side) const { return views_[side]; }

  /// Normal random numbers; every `hole_period`-th one is -inf instead.
  void randomise(unsigned seed, int hole_period = 0) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    for (std::int64_t i = 0; i < count_; ++i) {
      const float value = hole_period > 0 && i % hole_period == 0 ? -INFINITY : normal(generator);
      void* data = views_[kOnCpu].data;
      if (dtype_ == DType::kFloat32) static_cast<float*>(data)[i] = value;
      if (dtype_ == DType::kFloat16) static_cast<__half*>(data)[i] = value;
      if (dtype_ == DType::kBFloat16) static_cast<__nv_bfloat16*>(data)[i] = value;
    }
    upload();
  }

  void broadcast_first_element() { views_[kOnCpu].strides = views_[kOnGpu].strides = {}; }

  /// Whether the sides differ by at most `tolerance` times the largest finite value, or times 1.
  [[nodiscard]] testing::AssertionResult agrees(float tolerance) const {
    std::vector<unsigned char> gpu(host_.size());
    const cudaError_t status = cudaMemcpy(gpu.data(), device_, gpu.size(), cudaMemcpyDeviceToHost);
    if (status != cudaSuccess) return testing::AssertionFailure() << cudaGetErrorName(status);
    float largest = 1.0F;
    for (std::int64_t i = 0; i < count_; ++i) {
      if (std::isfinite(read(host_, i))) largest = std::max(largest, std::abs(read(host_, i)));
    }
    for (std::int64_t i = 0; i < count_; ++i) {
      const float expected = read(host_, i);
      const float found = read(gpu, i);
      if (found == expected || std::abs(found - expected) <= tolerance * largest) continue;
      return testing::AssertionFailure() << "element " << i << " is " << found << " on the GPU and "
                                         << expected << " on the CPU";
    }
    return testing::AssertionSuccess();
  }

 private:
  void upload() {
    EXPECT_CUDA(cudaMemcpy(device_, host_.data(), host_.size(), cudaMemcpyHostToDevice));
    EXPECT_CUDA(cudaDeviceSynchronize());
  }

  [[nodiscard]] float read(const std::vector<unsigned char>& bytes, std::int64_t index) const {
    const void* data = bytes.data();
    if (dtype_ == DType::kFloat32) return static_cast<const float*>(data)[shift_ + index];
    if (dtype_ == DType::kFloat16) return static_cast<const __half*>(data)[shift_ + index];
    return static_cast<const __nv_bfloat16*>(data)[shift_ + index];
  }

  DType dtype_;
  int shift_;
  std::int64_t count_ = 1;
  std::vector<unsigned char> host_;
  unsigned char* device_ = nullptr;
  TensorView views_[2];
};

/// A few rounding steps.
float tolerance_of(DType dtype) {
  return dtype == DType::kBFloat16 ? 2e-2F : dtype == DType::kFloat16 ? 3e-3F : 2e-5F;
}

struct Layout {
  DType dtype = DType::kBFloat16;
  DType result_dtype = dtype;  ///< Of the output and of all gradients.
  int shift = 0;
};

/// Every tensor of a forward and a backward pass.
struct Pass {
  Twin q, k, v, dout, dlse, out, lse, dq, dk, dv;
  AttentionOptions options[2];

  Pass(Shape queries, Shape keys, Shape rows, Layout layout = {})
      : q(layout.dtype, queries, layout.shift),
        k(layout.dtype, keys, 2 * layout.shift),
        v(layout.dtype, keys, 3 * layout.shift),
        dout(layout.result_dtype, queries, layout.shift),
        dlse(DType::kFloat32, rows),
        out(layout.result_dtype, queries, layout.shift),
        lse(DType::kFloat32, rows),
        dq(layout.result_dtype, queries, layout.shift),
        dk(layout.result_dtype, keys, layout.shift),
        dv(layout.result_dtype, keys, layout.shift) {
    unsigned seed = 0;
    for (Twin* input : {&q, &k, &v, &dout, &dlse}) input->randomise(++seed);
  }

  void forward(Side s, const Context& context = {}) const {
    attention(q[s], k[s], v[s], out[s], lse[s], options[s], context);
  }

  void backward(Side s, const Context& context = {}) const {
    attention_backward(dout[s], dlse[s], q[s], k[s], v[s], {out[s], lse[s]}, {dq[s], dk[s], dv[s]},
                       options[s], context);
  }

  void expect_forward_agrees() const {
    forward(kOnCpu);
    EXPECT_TRUE(out.agrees(tolerance_of(q[kOnCpu].dtype)));
    EXPECT_TRUE(lse.agrees(1e-4F));
  }

  void expect_backward_agrees() const {
    backward(kOnCpu);
    const float tolerance = tolerance_of(q[kOnCpu].dtype);
    EXPECT_TRUE(dq.agrees(tolerance));
    EXPECT_TRUE(dk.agrees(tolerance));
    EXPECT_TRUE(dv.agrees(tolerance));
  }

  void run_and_compare() const {
    forward(kOnGpu);
    expect_forward_agrees();
    backward(kOnGpu);
    expect_backward_agrees();
  }
};

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    const std::vector<DeviceInfo> found = devices();
    if (found.size() < 2) GTEST_SKIP() << "no GPU";
    if (found[1].backend == Backend::kAuto) GTEST_SKIP() << found[1].problem;
  }
};

class GpuAttention : public GpuTest {};
class GpuAttentionAtHeadDim : public GpuTest, public testing::WithParamInterface<int> {};

INSTANTIATE_TEST_SUITE_P(, GpuAttentionAtHeadDim, testing::Values(32, 64, 96, 128, 192, 256),
                         testing::PrintToStringParamName());

TEST_P(GpuAttentionAtHeadDim, DenseCausalGqaMatchesTheCpu) {
  Pass pass({2, 150, 4, GetParam()}, {2, 270, 2, GetParam()}, {2, 4, 150});
  for (AttentionOptions& options : pass.options) options.causal = true;
  pass.run_and_compare();
}

TEST_P(GpuAttentionAtHeadDim, PackedWithSpareRowsMatchesTheCpu) {
  Pass pass({260, 2, GetParam()}, {300, 1, GetParam()}, {2, 260}, {DType::kFloat16});
  const Twin cu_q({3, 3, 40, 240, 250});
  const Twin cu_k({1, 20, 21, 290, 290});
  for (const Side side : {kOnCpu, kOnGpu}) {
    pass.options[side].cu_seqlens_q = cu_q[side];
    pass.options[side].cu_seqlens_k = cu_k[side];
    pass.options[side].deterministic = true;
  }
  pass.run_and_compare();
}

TEST_F(GpuAttention, TheKernelsForLongSequencesMatchTheCpu) {
  for (const int dim : {64, 128}) {
    Pass({1, 1030, 2, dim}, {1, 2100, 1, dim}, {1, 2, 1030}).run_and_compare();
  }
}

TEST_F(GpuAttention, DropoutOnLongSequencesMatchesTheCpu) {
  Pass pass({1, 260, 2, 128}, {1, 1600, 1, 128}, {1, 2, 260});
  for (AttentionOptions& options : pass.options) options.dropout = {.probability = 0.2, .seed = 5};
  pass.run_and_compare();
}

TEST_F(GpuAttention, EveryClassOfVariantMatchesTheCpu) {
  Twin bias(DType::kBFloat16, {320, 528});
  bias.randomise(9, 7);
  for (const Backend backend : {Backend::kAuto, Backend::kSm80}) {
    for (const int options : {1, 2, 4, 7}) {
      SCOPED_TRACE(options);
      Pass pass({1, 320, 2, 128}, {1, 528, 1, 128}, {1, 2, 320});
      pass.options[kOnGpu].backend = backend;
      for (const Side side : {kOnCpu, kOnGpu}) {
        if ((options & 1) != 0) pass.options[side].softcap = 3.0F;
        if ((options & 2) != 0) pass.options[side].dropout = {.probability = 0.2, .seed = 5};
        if ((options & 4) != 0) pass.options[side].bias = bias[side];
      }
      pass.run_and_compare();
    }
  }
}

TEST_F(GpuAttention, TheGradientOfABiasMatchesTheCpu) {
  for (const int heads : {1, 2}) {
    SCOPED_TRACE(heads);
    Twin bias(DType::kBFloat16, {heads, 200, 264});
    const Twin dbias(DType::kBFloat16, {heads, 200, 264});
    bias.randomise(9, 7);
    Pass pass({3, 200, 2, 128}, {3, 264, 1, 128}, {3, 2, 200});
    for (const Side s : {kOnCpu, kOnGpu}) {
      pass.options[s].bias = bias[s];
      pass.forward(s);
      attention_backward(pass.dout[s], pass.dlse[s], pass.q[s], pass.k[s], pass.v[s],
                         {pass.out[s], pass.lse[s]}, {pass.dq[s], pass.dk[s], pass.dv[s], dbias[s]},
                         pass.options[s]);
    }
    EXPECT_TRUE(dbias.agrees(tolerance_of(DType::kBFloat16)));
  }
}

TEST_F(GpuAttention, TheOtherFamiliesMatchTheCpu) {
  for (const int dim : {64, 256}) {
    Pass pass({1, 150, 2, dim}, {1, 270, 1, dim}, {1, 2, 150});
    pass.options[kOnGpu].backend = Backend::kSm80;
    pass.run_and_compare();
    Pass({1, 150, 2, dim}, {1, 100, 1, dim}, {1, 2, 150}, {DType::kFloat32}).run_and_compare();
  }
  Pass({1, 100, 1, 320}, {1, 200, 1, 320}, {1, 1, 100}).run_and_compare();
}

TEST_F(GpuAttention, WritesNothingBesideAnOutputThatEndsInsideSixteenBytes) {
  const Pass pass({1, 70, 2, 60}, {1, 90, 2, 60}, {1, 2, 70});
  Twin wider(DType::kBFloat16, {1, 70, 2, 64});
  wider.randomise(7);
  for (const Side side : {kOnGpu, kOnCpu}) {
    TensorView out = wider[side];
    out.shape[3] = 60;
    attention(pass.q[side], pass.k[side], pass.v[side], out);
  }
  EXPECT_TRUE(wider.agrees(5e-3F));
}

TEST_F(GpuAttention, MisalignedInputsAreCopiedWithAtMostOneWarning) {
  static int warnings;
  warnings = 0;
  set_warning_handler([](const char*) { ++warnings; });
  Pass({2, 70, 2, 64}, {2, 90, 1, 64}, {2, 2, 70}, {.shift = 1}).run_and_compare();
  Pass({1, 70, 3, 37}, {1, 90, 3, 37}, {1, 3, 70}).run_and_compare();
  set_warning_handler(nullptr);
  EXPECT_LE(warnings, 1);
}

TEST_F(GpuAttention, Float32ResultsMatchTheCpu) {
  Pass({1, 70, 2, 64}, {1, 90, 2, 64}, {1, 2, 70}, {.result_dtype = DType::kFloat32})
      .run_and_compare();
}

TEST_F(GpuAttention, TheGradientOfASumMatchesTheCpu) {
  Pass pass({2, 70, 2, 64}, {2, 90, 2, 64}, {2, 2, 70});
  pass.dout.broadcast_first_element();
  pass.run_and_compare();
}

TEST_F(GpuAttention, RunsOnAThreadWithNoContext) {
  const Pass pass({1, 70, 2, 64}, {1, 90, 2, 64}, {1, 2, 70});
  std::thread([&] { EXPECT_NO_THROW(pass.forward(kOnGpu)); }).join();
  std::thread([&] { EXPECT_NO_THROW(pass.backward(kOnGpu)); }).join();
  pass.expect_forward_agrees();
  pass.expect_backward_agrees();
}

TEST_F(GpuAttention, AsksOnceForWorkspaceThatMayHoldAnything) {
  const Pass pass({1, 70, 2, 64}, {1, 90, 2, 64}, {1, 2, 70}, {.result_dtype = DType::kFloat32});
  std::vector<void*> lent;
  Context context;
  context.workspace = [&](std::size_t bytes) {
    EXPECT_GT(bytes, 0U);
    EXPECT_CUDA(cudaMalloc(&lent.emplace_back(), bytes));
    EXPECT_CUDA(cudaMemset(lent.back(), 0xff, bytes));
    return lent.back();
  };
  pass.forward(kOnGpu);
  pass.backward(kOnGpu, context);
  pass.expect_forward_agrees();
  pass.expect_backward_agrees();
  EXPECT_EQ(lent.size(), 1U);
  for (void* memory : lent) EXPECT_CUDA(cudaFree(memory));
}

TEST_F(GpuAttention, ReplaysFromAGraph) {
  const Pass pass({1, 70, 2, 64}, {1, 90, 2, 64}, {1, 2, 70});
  cudaStream_t stream = nullptr;
  EXPECT_CUDA(cudaStreamCreate(&stream));
  Context context;
  context.stream = stream;
  EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  EXPECT_NO_THROW(pass.forward(kOnGpu, context));
  EXPECT_NO_THROW(pass.backward(kOnGpu, context));
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
  EXPECT_CUDA(cudaGraphInstantiate(&replay, graph));
  for (int time = 0; time < 2; ++time) EXPECT_CUDA(cudaGraphLaunch(replay, stream));
  pass.expect_forward_agrees();
  pass.expect_backward_agrees();
  EXPECT_CUDA(cudaGraphExecDestroy(replay));
  EXPECT_CUDA(cudaGraphDestroy(graph));
  EXPECT_CUDA(cudaStreamDestroy(stream));
}

struct Partial {
  Twin out, lse;

  Partial(DType dtype, int head_dim, int shift)
      : out(dtype, {2, 13, 3, head_dim}, shift), lse(DType::kFloat32, {2, 3, 13}) {}

  AttentionResult operator[](Side side) const { return {out[side], lse[side]}; }

  void randomise(unsigned seed, int hole_period) {
    out.randomise(seed);
    lse.randomise(seed + 100, hole_period);
  }

  void expect_agrees() const {
    EXPECT_TRUE(out.agrees(tolerance_of(out[kOnCpu].dtype)));
    EXPECT_TRUE(lse.agrees(tolerance_of(DType::kFloat32)));
  }
};

/// Some rows have no keys on one side, and some on both.
void expect_merges_agree(DType dtype_a, DType dtype_b, int head_dim, int shift) {
  SCOPED_TRACE(testing::Message() << name_of(dtype_a) << " and " << name_of(dtype_b)
                                  << ", head dim " << head_dim << ", shift " << shift);
  Partial a(dtype_a, head_dim, shift), b(dtype_b, head_dim, shift);
  Partial dmerged(dtype_a, head_dim, shift);
  const Partial merged(dtype_b, head_dim, shift);
  const Partial da(dtype_a, head_dim, shift), db(dtype_b, head_dim, shift);
  a.randomise(1, 3);
  b.randomise(2, 5);
  dmerged.randomise(3, 0);
  for (const Side s : {kOnCpu, kOnGpu}) {
    const auto dlse = shift == 0 ? std::optional(dmerged.lse[s]) : std::nullopt;
    merge_attention_backward(dmerged.out[s], dlse, a[s], b[s], da[s], db[s]);
    merge_attention(a[s], b[s], merged[s]);
    merge_attention(a[s], b[s], a[s]);
  }
  merged.expect_agrees();
  a.expect_agrees();
  da.expect_agrees();
  db.expect_agrees();
}

class GpuMerge : public GpuTest {};

TEST_F(GpuMerge, MatchesTheCpuAtEveryTeamSize) {
  for (const int head_dim : {1, 9, 32, 64, 96, 100, 128, 192, 256}) {
    expect_merges_agree(DType::kFloat32, DType::kBFloat16, head_dim, 0);
  }
}

TEST_F(GpuMerge, IgnoresTheNaNsOfASideWithNoKeys) {
  Partial nothing(DType::kFloat16, 64, 0), b(DType::kFloat16, 64, 0);
  const Partial da(DType::kFloat16, 64, 0), db(DType::kFloat16, 64, 0);
  nothing.lse.randomise(1, 1);
  b.randomise(2, 0);
  for (const Side s : {kOnCpu, kOnGpu}) {
    merge_attention_backward(b.out[s], b.lse[s], nothing[s], b[s], da[s], db[s]);
    merge_attention(nothing[s], b[s], b[s]);
  }
  b.expect_agrees();
  da.expect_agrees();
  db.expect_agrees();
}

TEST_F(GpuMerge, MatchesTheCpuAlignedOrNot) {
  for (const int shift : {0, 1}) {
    expect_merges_agree(DType::kFloat16, DType::kFloat32, 64, shift);
    expect_merges_agree(DType::kBFloat16, DType::kFloat16, 64, shift);
  }
}

}  // namespace
}  // namespace fulmen
