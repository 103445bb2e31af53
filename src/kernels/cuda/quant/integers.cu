// Rounds a weight to integers in groups, and turns one back into 16 bits for a GEMM of many rows.
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/quant/dequantize_integers.cuh"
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

/// A thread has so many loads in flight, each of eight elements.
constexpr int kLoads = 4;
constexpr int kBlockElements = 8 * kLoads * kThreads;

struct DequantizeArguments {
  GemmParams params;
  uint4* to;
  int across;  ///< The blocks that share a row.
  int shift;
};

template <typename T, int kPacking>
__global__ void __launch_bounds__(kThreads)
    dequantize_integers_kernel(const __grid_constant__ DequantizeArguments arguments) {
  struct alignas(8 / kPacking) Eight {
    std::uint32_t words[2 / kPacking];
  };
  const GemmParams& params = arguments.params;
  const int row = static_cast<int>(blockIdx.x) / arguments.across;
  const int first = static_cast<int>(blockIdx.x) % arguments.across * kBlockElements +
                    8 * static_cast<int>(threadIdx.x);
  const auto* values = reinterpret_cast<const Eight*>(
      static_cast<const std::uint8_t*>(params.b.data) + params.b.offset(0, row, 0));
  const auto* words = static_cast<const std::uint32_t*>(params.block_scales.data);
  pdl_wait();
  const float row_scale = params.b_scale.at(0, row, 0);
  Eight stored[kLoads];
  std::uint32_t groups[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int k = min(first + 8 * kThreads * i, params.k - 8);
    stored[i] = values[k / 8];
    groups[i] = words[params.block_scales.offset(0, row, k >> arguments.shift)];
  }
  const auto scaled = [&](std::uint32_t pair) {
    const float2 both = unpack_pair<T>(pair);
    return pack_pair<T>(both.x * row_scale, both.y * row_scale);
  };
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int k = first + 8 * kThreads * i;
    if (k >= params.k) break;
    using Decoder = Integers<T, kPacking>;
    uint4 eight = Decoder::eight(stored[i].words, Decoder::group_of(groups[i]));
    if (row_scale != 1)
      eight = {scaled(eight.x), scaled(eight.y), scaled(eight.z), scaled(eight.w)};
    arguments.to[(std::int64_t{row} * params.k + k) / 8] = eight;
  }
}

template <typename T>
void dequantize_as(const DequantizeArguments& arguments, const Launch& launch) {
  const Grid grid{arguments.params.n * arguments.across, kThreads};
  if (arguments.params.is_packed()) {
    return launch_kernel<dequantize_integers_kernel<T, 2>>(arguments, grid, launch, "dequantize");
  }
  launch_kernel<dequantize_integers_kernel<T, 1>>(arguments, grid, launch, "dequantize");
}

}  // namespace

void quantize_integers(const QuantizeParams& params, const Launch& launch) {
  launch_kernel<quantize_integers_kernel>(params, {ceil_div(params.rows, kRowsInBlock), kThreads},
                                          launch, "quantize");
}

void dequantize_integers(const GemmParams& params, void* to, const Launch& launch) {
  const DequantizeArguments arguments{params, static_cast<uint4*>(to),
                                      ceil_div(params.k, kBlockElements),
                                      integers::group_shift(params.format.group)};
  if (params.a.dtype == DType::kFloat16) return dequantize_as<__half>(arguments, launch);
  dequantize_as<__nv_bfloat16>(arguments, launch);
}

}  // namespace fulmen::kernels::cuda
