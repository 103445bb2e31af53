// Quantises a weight row by row: find the largest magnitude, divide by the scale, round once.
#include <bit>
#include <cstdint>
#include <limits>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"
#include "kernels/fp4.h"
#include "kernels/integers.h"

namespace fulmen::kernels::cpu {
namespace {

/// Compares the bits, among which NaN is the largest.
float largest_magnitude(const float* values, int size) {
  std::int32_t largest = 0;
  for (int i = 0; i < size; ++i) {
    largest = max(largest, std::bit_cast<std::int32_t>(values[i]) & 0x7FFFFFFF);
  }
  return std::bit_cast<float>(largest);
}

void quantize_8bit_row(const Isa& isa, const QuantizeParams& params, int row, float* values) {
  const Range columns{0, params.columns};
  isa.load(elements_at(params.source, 0, params.source_of(row), columns), values);
  const float largest = largest_magnitude(values, params.columns);
  const float limit = params.target.dtype == DType::kInt8 ? 127 : 448;
  const float scale = largest == 0 ? 1 : max(largest / limit, std::numeric_limits<float>::min());
  for (int i = 0; i < columns.end; ++i) values[i] /= scale;
  isa.store(values, 1, elements_at(params.target, 0, row, columns));
  params.scales[row] = scale;
}

void quantize_fp4_row(const Isa& isa, const QuantizeParams& params, int row, float* values) {
  const DType format = params.format.scale_type;
  const int block = fp4::block_size(format);
  const auto byte_at = [row](const Matrix& matrix, int column) -> std::uint8_t& {
    return static_cast<std::uint8_t*>(matrix.data)[matrix.offset(0, row, column)];
  };
  isa.load(elements_at(params.source, 0, row, {0, params.columns}), values);
  const float scale = fp4::row_scale(largest_magnitude(values, params.columns), format);
  for (int first = 0; first < params.columns; first += block) {
    byte_at(params.block_scales, first / block) = fp4::round_block(
        [&](int i) { return values[first + i]; }, scale, format,
        [&](int i, std::uint8_t byte) { byte_at(params.target, first / 2 + i) = byte; });
  }
  params.scales[row] = scale;
}

void quantize_integer_row(const Isa& isa, const QuantizeParams& params, int row, float* values) {
  const int group = params.format.group;
  const int packing = params.format.packing;
  auto* bytes = static_cast<std::uint8_t*>(params.target.data) + params.target.offset(0, row, 0);
  auto* words = static_cast<std::uint32_t*>(params.block_scales.data);
  isa.load(elements_at(params.source, 0, row, {0, params.columns}), values);
  for (int first = 0; first < params.columns; first += group) {
    words[params.block_scales.offset(0, row, first / group)] = integers::round_group(
        [from = values + first](int i) { return from[i]; }, group, packing,
        [to = bytes + first / packing](int i, std::uint8_t byte) { to[i] = byte; });
  }
  params.scales[row] = 1;
}

}  // namespace

void quantize(const QuantizeParams& params, int threads) {
  constexpr int kRowsPerTask = 16;
  const Isa& isa = current_isa();
  const double cost = kCostPerElement * params.rows * params.columns;
  const WeightElement element = params.format.element;
  const auto quantize_row = element == WeightElement::kE2m1      ? quantize_fp4_row
                            : element == WeightElement::kInteger ? quantize_integer_row
                                                                 : quantize_8bit_row;
  const auto run = [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    float* values = Scratch().tile(1, params.columns).data;
    const int first = static_cast<int>(task) * kRowsPerTask;
    for (int row = first; row < min(first + kRowsPerTask, params.rows); ++row) {
      quantize_row(isa, params, row, values);
    }
  };
  parallel_for(ceil_div(params.rows, kRowsPerTask), useful_threads(cost, threads), run);
}

}  // namespace fulmen::kernels::cpu
