// Tensors and fixtures for the tests of the CPU kernels.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "kernels/cpu/simd/isa.h"
#include "kernels/params/attention.h"

namespace fulmen::kernels::cpu::test {

inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

/// Runs each test on every instruction set that this CPU has.
class EveryIsa : public ::testing::TestWithParam<const Isa*> {
 public:
  static auto all() {
    return ::testing::ValuesIn(supported_isas().begin(), supported_isas().end());
  }
  static std::string name(const ::testing::TestParamInfo<const Isa*>& info) {
    return info.param->name;
  }

 protected:
  void SetUp() override { use_isa(isa()); }
  void TearDown() override { use_isa(*before_); }
  static const Isa& isa() { return *GetParam(); }

 private:
  const Isa* before_ = &current_isa();
};

/// The value of fp16 or bf16 bits, from the formats' definition.
inline double decode(std::uint16_t bits, DType dtype) {
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  double value = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
  if (exponent == 31) value = fraction == 0 ? kInf : kNaN;
  return (bits & 0x8000) != 0 ? -value : value;
}

inline double decode_e4m3(std::uint8_t bits) {
  const int exponent = (bits >> 3) & 15;
  const int fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return kNaN;
  const double value = std::ldexp(exponent == 0 ? 2 * fraction : 8 + fraction, exponent - 10);
  return (bits & 0x80) != 0 ? -value : value;
}

/// One rounding step, relative to the value.
inline double step_of(DType dtype) {
  if (dtype == DType::kFloat32) return 2e-5;
  if (dtype == DType::kFloat8E4M3) return 0x1p-3;
  return dtype == DType::kFloat16 ? 0x1p-10 : 0x1p-7;
}

enum class Layout : std::uint8_t { kContiguous, kHeadsFirst, kStridedAndMisaligned };

/// A tensor that starts full of NaN. Values go in and out in [batch, row, head, dim] order.
class Array {
 public:
  explicit Array(HeadShape shape, DType dtype = DType::kFloat32,
                 Layout layout = Layout::kContiguous)
      : shape_(shape), offset_(layout == Layout::kStridedAndMisaligned ? 1 : 0) {
    const std::int64_t step = 1 + offset_;
    const std::int64_t vector = shape.head_dim * step;
    const std::int64_t batch = vector * shape.heads * shape.rows;
    view_ = layout == Layout::kHeadsFirst
                ? HeadTensor{nullptr, batch, vector, vector * shape.rows, step, dtype}
                : HeadTensor{nullptr, batch, vector * shape.heads, vector, step, dtype};
    bytes_.assign((offset_ + batch * shape.batch) * size_of(dtype), 0xFF);
  }

  [[nodiscard]] const HeadShape& shape() const { return shape_; }
  [[nodiscard]] DType dtype() const { return view_.dtype; }
  [[nodiscard]] const std::vector<std::uint8_t>& bytes() const { return bytes_; }
  [[nodiscard]] int size() const { return index(shape_.batch, 0, 0); }
  [[nodiscard]] int index(int batch, int row, int head) const {
    return ((batch * shape_.rows + row) * shape_.heads + head) * shape_.head_dim;
  }

  HeadTensor view() {
    view_.data = bytes_.data() + offset_ * size_of(dtype());
    return view_;
  }
  /// For an fp32 array with a head dim of 1.
  RowTensor row_view() {
    return {static_cast<float*>(view().data), view_.batch_stride, view_.row_stride,
            view_.head_stride};
  }

  void set(int i, double value) {
    alignas(64) const float lanes[kMaxLanes] = {static_cast<float>(value)};
    current_isa().store(lanes, 1, {address(i), 1, 1, dtype()});
  }
  void fill(double value) {
    for (int i = 0; i < size(); ++i) set(i, value);
  }
  void randomize(std::mt19937& random, double mean = 0, double deviation = 1) {
    std::normal_distribution<double> normal(mean, deviation);
    for (int i = 0; i < size(); ++i) set(i, normal(random));
  }

  double get(int i) {
    if (dtype() == DType::kFloat32) return *static_cast<float*>(address(i));
    if (dtype() == DType::kInt8) return *static_cast<std::int8_t*>(address(i));
    if (dtype() == DType::kFloat8E4M3) return decode_e4m3(*static_cast<std::uint8_t*>(address(i)));
    return decode(*static_cast<std::uint16_t*>(address(i)), dtype());
  }
  std::vector<double> values() {
    std::vector<double> values(size());
    for (int i = 0; i < size(); ++i) values[i] = get(i);
    return values;
  }

 private:
  void* address(int i) {
    const int vector = i / shape_.head_dim;
    const int token = vector / shape_.heads;
    const std::int64_t element = offset_ + token / shape_.rows * view_.batch_stride +
                                 token % shape_.rows * view_.row_stride +
                                 vector % shape_.heads * view_.head_stride +
                                 i % shape_.head_dim * view_.dim_stride;
    return &bytes_[element * size_of(dtype())];
  }

  HeadShape shape_;
  int offset_;
  HeadTensor view_;
  std::vector<std::uint8_t> bytes_;
};

/// Whether `array` is within one rounding step of `expected`, taken at its largest value or at
/// `least_magnitude`. Infinities and NaNs must match.
inline ::testing::AssertionResult is_close(Array& array, const std::vector<double>& expected,
                                           double least_magnitude = 0) {
  double largest = least_magnitude;
  for (const double x : expected) {
    if (std::isfinite(x)) largest = std::max(largest, std::abs(x));
  }
  const std::vector<double> got = array.values();
  for (int i = 0; i < array.size(); ++i) {
    if (got[i] == expected[i] || (std::isnan(got[i]) && std::isnan(expected[i]))) continue;
    if (std::abs(got[i] - expected[i]) <= step_of(array.dtype()) * largest) continue;
    return ::testing::AssertionFailure()
           << "element " << i << " is " << got[i] << ", not " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

}  // namespace fulmen::kernels::cpu::test
