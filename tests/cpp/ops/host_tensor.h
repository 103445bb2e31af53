// Tensors that own their memory, and a matcher for Fulmen's errors.
#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "core/views.h"
#include "fulmen/error.h"
#include "fulmen/tensor.h"

namespace fulmen::ops_test {

using Shape = std::initializer_list<std::int64_t>;

/// Contiguous fp32, filled with NaN. Tests may change `view`.
struct Floats {
  std::vector<float> values;
  TensorView view;

  explicit Floats(Shape shape)
      : values(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()),
               NAN),
        view(TensorView::contiguous(values.data(), DType::kFloat32, shape)) {}

  /// Normal random numbers.
  Floats(Shape shape, unsigned seed) : Floats(shape) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(generator);
  }

  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;
};

inline TensorView view_of(std::vector<std::int32_t>& values) {
  return TensorView::contiguous(values.data(), DType::kInt32, {std::ssize(values)});
}

/// Matches a callable that throws an Error of this kind, with `text` in its message.
inline auto fails_with(Error::Kind kind, const std::string& text) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::kind, kind),
                     testing::Property(&Error::what, testing::HasSubstr(text))));
}

inline auto near(const std::vector<float>& expected) {
  return testing::Pointwise(testing::FloatNear(1e-4F), expected);
}

}  // namespace fulmen::ops_test
