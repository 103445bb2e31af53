// A fixture that needs a GPU, and tensors that lie on both sides.
#pragma once

#include <array>
#include <vector>

#include "cpp/ops/host_tensor.h"
#include "fulmen/backend.h"
#include "ops/layers/copy.h"
#include "runtime/memory.h"

namespace fulmen::ops_test {

class OnGpu : public testing::Test {
  void SetUp() override {
    const std::vector<DeviceInfo> all = devices();
    if (all.size() < 2) GTEST_SKIP() << "no GPU";
    if (!all[1].problem.empty()) GTEST_SKIP() << all[1].problem;
  }
};

inline constexpr int kCpu = 0;
inline constexpr int kGpu = 1;

/// For a vector or a matrix.
inline runtime::Tensor copy_of(const TensorView& from, DType dtype, Device device) {
  runtime::Tensor to = from.rank == 1
                           ? runtime::Tensor(dtype, {from.shape[0]}, device)
                           : runtime::Tensor(dtype, {from.shape[0], from.shape[1]}, device);
  ops::copy(from, to.view(), {});
  return to;
}

template <typename T>
std::vector<T> values_of(const TensorView& view, DType dtype) {
  const runtime::Tensor home = copy_of(view, view.dtype, Device::cpu());
  const runtime::Tensor converted = copy_of(home.view(), dtype, Device::cpu());
  const T* data = static_cast<const T*>(converted.view().data);
  return {data, data + view.shape[0] * converted.view().strides[0]};
}

inline std::vector<float> floats_of(const TensorView& view) {
  return values_of<float>(view, DType::kFloat32);
}

class Twin {
 public:
  explicit Twin(const TensorView& host) : Twin(host, host.dtype) {}
  /// Reading it back waits until it has arrived, for streams that don't follow the default one.
  Twin(const TensorView& host, DType dtype)
      : sides_{copy_of(host, dtype, Device::cpu()), copy_of(host, dtype, Device::cuda())} {
    copy_of(sides_[kGpu].view(), dtype, Device::cpu());
  }

  const TensorView& operator[](int side) const { return sides_[side].view(); }

 private:
  std::array<runtime::Tensor, 2> sides_;
};

}  // namespace fulmen::ops_test
