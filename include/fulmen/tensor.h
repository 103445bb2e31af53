// Views of memory that the caller owns, and the context an operation runs in.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>

#include "fulmen/dtype.h"

namespace fulmen {

struct Device {
  enum class Type : std::uint8_t { kCpu, kCuda };

  Type type = Type::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Type::kCuda, index}; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// A strided view. Strides count elements and may be zero or negative.
struct TensorView {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A view of densely packed, row-major memory.
  static TensorView contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                               Device device = Device::cpu());
};

/// Where and with what an operation runs. The default suits the CPU and CUDA's default stream.
struct Context {
  /// A cudaStream_t of the tensors' device. Operations queue their work on it and never wait.
  void* stream = nullptr;

  /// Lends `bytes` of scratch memory on the tensors' GPU, aligned to 256 bytes and valid until the
  /// queued work has run. Called at most once for each operation. When empty, the scratch comes
  /// from cudaMallocAsync on `stream`.
  std::function<void*(std::size_t bytes)> workspace;

  /// CPU threads to use; 0 means one for each core that the process may run on.
  int threads = 0;
};

}  // namespace fulmen
