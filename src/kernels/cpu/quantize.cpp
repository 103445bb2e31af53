// Quantises a weight row by row: find the largest magnitude, divide by the scale, round once.
#include <bit>
#include <cstdint>
#include <limits>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

/// Compares the bits, among which NaN is the largest.
float largest_magnitude(const float* values, int size) {
  std::int32_t largest = 0;
  for (int i = 0; i < size; ++i) {
    largest = greater(largest, std::bit_cast<std::int32_t>(values[i]) & 0x7FFFFFFF);
  }
  return std::bit_cast<float>(largest);
}

void quantize_row(const Isa& isa, const QuantizeParams& params, int row, float* values) {
  const Range columns{0, params.columns};
  isa.load(elements_at(params.source, 0, row, columns), values);
  const float largest = largest_magnitude(values, params.columns);
  const float limit = params.target.dtype == DType::kInt8 ? 127 : 448;
  const float scale =
      largest == 0 ? 1 : greater(largest / limit, std::numeric_limits<float>::min());
  for (int i = 0; i < columns.end; ++i) values[i] /= scale;
  isa.store(values, 1, elements_at(params.target, 0, row, columns));
  params.scales[row] = scale;
}

}  // namespace

void quantize(const QuantizeParams& params, int threads) {
  constexpr int kRowsPerTask = 16;
  const Isa& isa = current_isa();
  const double cost = kCostPerElement * params.rows * params.columns;
  const auto run = [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    float* values = Scratch().tile(1, params.columns).data;
    const int first = static_cast<int>(task) * kRowsPerTask;
    for (int row = first; row < lesser(first + kRowsPerTask, params.rows); ++row) {
      quantize_row(isa, params, row, values);
    }
  };
  parallel_for(ceil_div(params.rows, kRowsPerTask), useful_threads(cost, threads), run);
}

}  // namespace fulmen::kernels::cpu
