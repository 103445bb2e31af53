// The tensors of a checkpoint that has no files, for measuring speed.
#pragma once

#include <compare>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/slice.h"
#include "runtime/memory.h"

namespace fulmen::checkpoint {

struct Normal {
  float mean = 0;
  float deviation = 0.02F;

  friend auto operator<=>(const Normal&, const Normal&) = default;  // NOLINT(modernize-use-nullptr)
};

/// Each row is a window on one run of random numbers, which is quick and keeps the rows apart.
class RandomTensors {
 public:
  RandomTensors(DType dtype, Device device, Context context)
      : dtype_(dtype), device_(device), context_(std::move(context)) {}

  /// The same on every rank, and valid while this lives. A vector lies on the host, as only the
  /// host converts dtypes, and all else on the device.
  TensorView get(const std::string& name, const Shape& shape, Normal normal);

 private:
  DType dtype_;
  Device device_;
  Context context_;
  /// By distribution, and whether they lie on the host. The last is the longest.
  std::map<std::pair<Normal, bool>, std::vector<runtime::Tensor>> runs_;
};

}  // namespace fulmen::checkpoint
