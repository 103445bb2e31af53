// Rounds a weight to integers in groups.
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/quant/quantize.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsInBlock = kThreads / 32;

/// A warp takes a row, and a lane rounds whole groups.
__global__ void __launch_bounds__(kThreads)
    quantize_integers_kernel(const __grid_constant__ QuantizeParams params) {
  pdl_wait();
  const int row = static_cast<int>(blockIdx.x * kRowsInBlock + threadIdx.x / 32);
  if (row >= params.rows) return;
  if (lane_index() == 0) params.scales[row] = 1;
  const Matrix& source = params.source;
  const int size = params.format.group;
  const int packing = params.format.packing;
  auto* bytes = static_cast<std::uint8_t*>(params.target.data) + params.target.offset(0, row, 0);
  auto* words = static_cast<std::uint32_t*>(params.block_scales.data);
  for (int group = lane_index(); group < params.columns / size; group += 32) {
    const int first = group * size;
    words[params.block_scales.offset(0, row, group)] = integers::round_group(
        [&](int i) {
          return load_float(source.data, source.dtype, source.offset(0, row, first + i));
        },
        size, packing, [&](int i, std::uint8_t byte) { bytes[first / packing + i] = byte; });
  }
}

}  // namespace

void quantize_integers(const QuantizeParams& params, const Launch& launch) {
  launch_kernel<quantize_integers_kernel>(params, {ceil_div(params.rows, kRowsInBlock), kThreads},
                                          launch, "quantize");
}

}  // namespace fulmen::kernels::cuda
