// Turns a weight with block scales back into 16 bits, for a GEMM of many rows.
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/quant/blocks.cuh"
#include "kernels/cuda/quant/quantize.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 128;
/// A thread has so many loads in flight, each of eight elements.
constexpr int kLoads = 4;
constexpr int kBlockElements = 8 * kLoads * kThreads;

struct DequantizeArguments {
  GemmParams params;
  uint4* to;
  int across;  ///< The blocks that share a row.
};

template <typename T, WeightElement kElement, int kPacking>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ DequantizeArguments arguments) {
  struct alignas(8 / kPacking) Eight {
    std::uint32_t words[2 / kPacking];
  };
  const GemmParams& params = arguments.params;
  const Blocks<T, kElement, kPacking> blocks(params);
  const int row = static_cast<int>(blockIdx.x) / arguments.across;
  const int first = static_cast<int>(blockIdx.x) % arguments.across * kBlockElements +
                    8 * static_cast<int>(threadIdx.x);
  const auto* values = reinterpret_cast<const Eight*>(
      static_cast<const std::uint8_t*>(params.b.data) + params.b.offset(0, row, 0));
  pdl_wait();
  Eight stored[kLoads];
  std::uint32_t scales[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int k = min(first + 8 * kThreads * i, params.k - 8);
    stored[i] = values[k / 8];
    scales[i] = blocks.load(blocks.row(0, row), k);
  }
  const auto whole = [&](std::uint32_t pair) {
    if (blocks.kUnit == 1) return pair;
    const float2 both = unpack_pair<T>(pair);
    return pack_pair<T>(both.x * blocks.kUnit, both.y * blocks.kUnit);
  };
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int k = first + 8 * kThreads * i;
    if (k >= params.k) break;
    const uint4 eight = blocks.eight(stored[i].words, blocks.decode(scales[i]), first / 16 % 2);
    arguments.to[(std::int64_t{row} * params.k + k) / 8] = {whole(eight.x), whole(eight.y),
                                                            whole(eight.z), whole(eight.w)};
  }
}

template <typename T>
auto launcher_for(const GemmParams& params) {
  using enum WeightElement;
  using Arguments = DequantizeArguments;
  if (!params.has_integer_groups()) return launch_kernel<dequantize_kernel<T, kE2m1, 2>, Arguments>;
  return params.is_packed() ? launch_kernel<dequantize_kernel<T, kInteger, 2>, Arguments>
                            : launch_kernel<dequantize_kernel<T, kInteger, 1>, Arguments>;
}

}  // namespace

void dequantize(const GemmParams& params, void* to, const Launch& launch) {
  const int across = ceil_div(params.k, kBlockElements);
  const auto launcher = params.a.dtype == DType::kFloat16 ? launcher_for<__half>(params)
                                                          : launcher_for<__nv_bfloat16>(params);
  launcher({params, static_cast<uint4*>(to), across}, {params.n * across, kThreads}, launch,
           "dequantize");
}

}  // namespace fulmen::kernels::cuda
