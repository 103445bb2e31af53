#include "checkpoint/random_tensors.h"

#include <numeric>
#include <random>

#include "ops/layers/copy.h"

namespace fulmen::checkpoint {

TensorView RandomTensors::get(const std::string& name, const Shape& shape, Normal normal) {
  constexpr std::size_t kStarts = 1 << 14;
  const bool on_host = shape.size() == 1;
  const Device device = on_host ? Device::cpu() : device_;
  std::vector<runtime::Tensor>& runs = runs_[{normal, on_host}];
  const std::int64_t length = std::accumulate(shape.begin(), shape.end(), std::int64_t{kStarts});
  if (runs.empty() || runs.back().view().shape[0] < length) {
    std::minstd_rand generator;  // NOLINT(cert-msc32-c,cert-msc51-cpp): all ranks need the same.
    std::normal_distribution<float> standard;
    std::vector<float> numbers(length);
    for (float& number : numbers) number = normal.mean + normal.deviation * standard(generator);
    runs.push_back({dtype_, {length}, device});
    ops::copy(dense_view(numbers.data(), DType::kFloat32, {length}), runs.back().view(), context_);
  }
  const auto start = static_cast<std::int64_t>(std::hash<std::string>()(name) % kStarts);
  TensorView windows = dense_view(slice(runs.back().view(), 0, start, 0).data, dtype_, shape);
  windows.device = device;
  windows.strides.fill(1);
  return windows;
}

}  // namespace fulmen::checkpoint
