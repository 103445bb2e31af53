// Rounds a weight to 4 bits. A warp takes a row and reads it twice, and a lane rounds whole blocks.
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/quant/quantize.h"
#include "kernels/fp4.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(32 * kWarps)
    quantize_fp4_kernel(const __grid_constant__ QuantizeParams params) {
  pdl_wait();
  const int row = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (row >= params.rows) return;
  const auto value_at = [&](int column) {
    const Matrix& source = params.source;
    return load_float(source.data, source.dtype, source.offset(0, row, column));
  };
  const auto byte_at = [&](const Matrix& matrix, int column) -> std::uint8_t& {
    return static_cast<std::uint8_t*>(matrix.data)[matrix.offset(0, row, column)];
  };
  float largest = 0;
  for (int column = lane_index(); column < params.columns; column += 32) {
    largest = fp4::larger_magnitude(largest, value_at(column));
  }
  const DType format = params.format.scale_type;
  const int block = fp4::block_size(format);
  const float scale = fp4::row_scale(warp_fold(largest, fp4::larger_magnitude), format);
  if (lane_index() == 0) params.scales[row] = scale;
  for (int first = lane_index() * block; first < params.columns; first += 32 * block) {
    byte_at(params.block_scales, first / block) = fp4::round_block(
        [&](int i) { return value_at(first + i); }, scale, format,
        [&](int i, std::uint8_t byte) { byte_at(params.target, first / 2 + i) = byte; });
  }
}

}  // namespace

void quantize_fp4(const QuantizeParams& params, const Launch& launch) {
  launch_kernel<quantize_fp4_kernel>(params, {ceil_div(params.rows, kWarps), 32 * kWarps}, launch,
                                     "quantize");
}

}  // namespace fulmen::kernels::cuda
