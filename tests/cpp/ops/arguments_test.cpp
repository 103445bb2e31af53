// Each test spoils one argument of a good call.
#include <gtest/gtest.h>

#include "cpp/ops/host_tensor.h"
#include "fulmen/attention.h"

namespace fulmen::ops_test {
namespace {

class Arguments : public testing::Test {
 protected:
  /// Makes it a good packed call.
  void pack() {
    for (Floats* tensor : {&q, &out, &dout, &dq}) reshape(*tensor, {6, 4, 8});
    for (Floats* tensor : {&k, &v, &dk, &dv}) reshape(*tensor, {10, 2, 8});
    for (Floats* tensor : {&lse, &dlse}) reshape(*tensor, {4, 6});
    options.cu_seqlens_q = view_of(cu_q);
    options.cu_seqlens_k = view_of(cu_k);
  }

  static void reshape(Floats& tensor, Shape shape) {
    tensor.view = TensorView::contiguous(tensor.values.data(), DType::kFloat32, shape);
  }

  void forward() { attention(q.view, k.view, v.view, out.view, lse.view, options, context); }

  void backward() {
    attention_backward(dout.view, dlse.view, q.view, k.view, v.view, {out.view, lse.view},
                       {dq.view, dk.view, dv.view}, options, context);
  }

  void expect_backward_fails(const std::string& text, Error::Kind kind = Error::Kind::kValue) {
    EXPECT_THAT([&] { backward(); }, fails_with(kind, "attention_backward: " + text));
  }

  void expect_both_fail(const std::string& text, Error::Kind kind = Error::Kind::kValue) {
    EXPECT_THAT([&] { forward(); }, fails_with(kind, "attention: " + text));
    expect_backward_fails(text, kind);
  }

  Floats q{{2, 3, 4, 8}, 1}, k{{2, 5, 2, 8}, 2}, v{{2, 5, 2, 8}, 3};
  Floats out{{2, 3, 4, 8}}, lse{{2, 4, 3}}, dout{{2, 3, 4, 8}, 4}, dlse{{2, 4, 3}, 5};
  Floats dq{{2, 3, 4, 8}}, dk{{2, 5, 2, 8}}, dv{{2, 5, 2, 8}};
  std::vector<std::int32_t> cu_q{0, 2, 6}, cu_k{0, 7, 10};
  AttentionOptions options;
  Context context;
};

TEST_F(Arguments, GoodCallsPassAndAskForNoWorkspace) {
  context.workspace = [](std::size_t) -> void* { throw std::logic_error("asked for workspace"); };
  forward();
  backward();
  pack();
  forward();
  backward();
}

TEST_F(Arguments, RankFollowsFromCuSeqlens) {
  reshape(k, {10, 2, 8});
  expect_both_fail("k has shape [10, 2, 8]; expected 4 dimensions, [B, Sk, Hk, D]");
  reshape(q, {6, 4, 8});
  expect_both_fail("q has shape [6, 4, 8]; expected 4 dimensions");
  pack();
  reshape(q, {1, 6, 4, 8});
  expect_both_fail("q has shape [1, 6, 4, 8]; expected 3 dimensions, [T, H, D], because");
}

TEST_F(Arguments, RankFitsTheView) {
  v.view.rank = 7;
  expect_both_fail("v has rank 7; expected 0 to 6");
}

TEST_F(Arguments, KeysMatchTheQueries) {
  reshape(k, {1, 5, 2, 8});
  expect_both_fail("k has batch size 1; expected 2");
  reshape(k, {2, 5, 2, 4});
  expect_both_fail("k has head dim 4; expected 8");
}

TEST_F(Arguments, ValuesMatchTheKeys) {
  reshape(v, {2, 4, 2, 8});
  expect_both_fail("v has shape [2, 4, 2, 8]; expected [2, 5, 2, 8], the shape of k");
}

TEST_F(Arguments, KeyHeadsDivideQueryHeads) {
  for (const int heads : {0, 3, 8}) {
    k.view.shape[2] = heads;
    expect_both_fail("k has " + std::to_string(heads) +
                     " heads; expected a positive number that divides the 4 heads of q");
  }
}

TEST_F(Arguments, HeadDimIsFrom1To512) {
  for (const int head_dim : {0, 513}) {
    q.view.shape[3] = head_dim;
    expect_both_fail("q has head dim " + std::to_string(head_dim) + "; expected 1 to 512");
  }
}

TEST_F(Arguments, SizesAreBounded) {
  q.view.shape[1] = -1;
  expect_both_fail("q has shape [2, -1, 4, 8]; expected sizes from 0 to 536870912");
  q.view.shape[1] = (std::int64_t{1} << 32) + 3;
  expect_both_fail("q has shape [2, 4294967299, 4, 8]; expected sizes from 0 to 536870912");
  q.view.shape[0] = q.view.shape[1] = 1 << 29;
  expect_both_fail("q has shape [536870912, 536870912, 4, 8]; expected at most 2^56 elements");
}

TEST_F(Arguments, InputsShareOneFloatDtype) {
  v.view.dtype = DType::kFloat16;
  expect_both_fail("v has dtype float16; expected float32, the dtype of q", Error::Kind::kType);
  q.view.dtype = DType::kInt32;
  expect_both_fail("q has dtype int32; expected float16, bfloat16 or float32", Error::Kind::kType);
}

TEST_F(Arguments, TheOutputHasTheInputsDtypeOrFloat32) {
  q.view.dtype = k.view.dtype = v.view.dtype = DType::kBFloat16;
  EXPECT_NO_THROW(forward());
  out.view.dtype = DType::kFloat16;
  expect_both_fail("out has dtype float16; expected bfloat16, the dtype of q, or float32",
                   Error::Kind::kType);
}

TEST_F(Arguments, TheLseIsFloat32WithHeadsBeforeRows) {
  reshape(lse, {2, 3, 4});
  expect_both_fail("lse has shape [2, 3, 4]; expected [2, 4, 3], which is [B, H, Sq]");
  pack();
  reshape(lse, {6, 4});
  expect_both_fail("lse has shape [6, 4]; expected [4, 6], which is [H, T]");
  lse.view.dtype = DType::kBFloat16;
  expect_both_fail("lse has dtype bfloat16; expected float32", Error::Kind::kType);
}

TEST_F(Arguments, GradientsMatchTheirTensors) {
  reshape(dv, {2, 5, 1, 8});
  expect_backward_fails("dv has shape [2, 5, 1, 8]; expected [2, 5, 2, 8], the shape of v");
  dq.view.dtype = DType::kFloat16;
  expect_backward_fails("dq has dtype float16; expected float32", Error::Kind::kType);
  reshape(dlse, {24});
  expect_backward_fails("dlse has shape [24]; expected [2, 4, 3]");
  reshape(dout, {});
  expect_backward_fails("dout has shape []; expected [2, 3, 4, 8]");
}

TEST_F(Arguments, AllTensorsShareOneDevice) {
  lse.view.device = Device::cuda(1);
  expect_both_fail("lse is on cuda:1; expected cpu, the device of q");
}

TEST_F(Arguments, DataIsPresentAndAlignedToItsElements) {
  k.view.data = nullptr;
  expect_both_fail("k has null data");
  k.view.data = reinterpret_cast<char*>(k.values.data()) + 2;
  expect_both_fail("k starts inside an element; expected an address that is a multiple of 4 bytes");
}

TEST_F(Arguments, OnlyInputsMayBeBroadcast) {
  k.view.strides[0] = dout.view.strides[1] = dlse.view.strides[2] = 0;
  forward();
  backward();
  dk.view.strides[0] = 0;
  expect_backward_fails("dk has stride 0 on axis 0");
  out.view.strides[2] = 0;
  EXPECT_THAT([&] { forward(); }, fails_with(Error::Kind::kValue, "out has stride 0 on axis 2"));
}

TEST_F(Arguments, WindowBoundsAreNotNegative) {
  options.window = {-1, 0};
  expect_both_fail("window has a left bound of -1; expected 0 or more");
  options.window = {0, -2};
  options.causal = true;
  expect_both_fail("window has a right bound of -2; expected 0 or more");
}

TEST_F(Arguments, TheScaleIsFinite) {
  options.scale = INFINITY;
  expect_both_fail("scale is inf; expected a finite");
  options.scale = NAN;
  expect_both_fail("scale is nan; expected a finite");
}

TEST_F(Arguments, ThreadsAreNotNegative) {
  context.threads = -1;
  expect_both_fail("context.threads is -1");
}

TEST_F(Arguments, CuSeqlensComeAsAPair) {
  pack();
  options.cu_seqlens_k.reset();
  expect_both_fail("cu_seqlens_q came without cu_seqlens_k; expected both or neither");
}

TEST_F(Arguments, CuSeqlensAreInt32ListsOfOneLength) {
  pack();
  options.cu_seqlens_k = slice(view_of(cu_k), 0, 0, 2);
  expect_both_fail("cu_seqlens_k has shape [2]; expected [3], the shape of cu_seqlens_q");
  options.cu_seqlens_q = slice(view_of(cu_q), 0, 0, 0);
  expect_both_fail("cu_seqlens_q has shape [0]; expected [B + 1]");
  options.cu_seqlens_q = TensorView::contiguous(cu_q.data(), DType::kInt32, {1, 3});
  expect_both_fail("cu_seqlens_q has shape [1, 3]; expected 1 dimension");
  options.cu_seqlens_q = TensorView::contiguous(cu_q.data(), DType::kFloat32, {3});
  expect_both_fail("cu_seqlens_q has dtype float32; expected int32", Error::Kind::kType);
  options.cu_seqlens_q = TensorView::contiguous(cu_q.data(), DType::kInt32, {3}, Device::cuda());
  expect_both_fail("cu_seqlens_q is on cuda:0; expected cpu");
}

TEST_F(Arguments, CuSeqlensNeverDecreaseOrLeaveTheRows) {
  pack();
  cu_k[2] = 11;
  expect_both_fail("cu_seqlens_k[2] is 11; expected 7 to 10");
  cu_q[2] = 1;
  expect_both_fail("cu_seqlens_q[2] is 1; expected 2 to 6");
  cu_q[0] = -1;
  expect_both_fail("cu_seqlens_q[0] is -1; expected 0 to 6");
}

TEST_F(Arguments, QueryOffsetsAreOneInt32ForEachSequence) {
  options.q_offset = view_of(cu_q);
  expect_both_fail("q_offset has shape [3]; expected [2], one for each sequence");
  options.q_offset = TensorView::contiguous(cu_q.data(), DType::kFloat32, {2});
  expect_both_fail("q_offset has dtype float32; expected int32", Error::Kind::kType);
}

TEST_F(Arguments, AForcedBackendSuitsTheTensors) {
  options.backend = Backend::kSm90;
  expect_both_fail(R"(backend is "sm90", which can't run on cpu; expected "auto" or "cpu")");
}

TEST_F(Arguments, AGpuThatIsNotThereIsADeviceError) {
  for (Floats* tensor : {&q, &k, &v, &out, &lse, &dout, &dlse, &dq, &dk, &dv}) {
    tensor->view.device = Device::cuda(1000);
  }
  expect_both_fail("can't run on cuda:1000: ", Error::Kind::kDevice);
}

}  // namespace
}  // namespace fulmen::ops_test
