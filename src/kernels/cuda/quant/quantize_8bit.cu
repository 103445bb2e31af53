// Rounds rows to 8 bits. A block takes a row, and reads twice what its registers can't hold.
#include <limits>

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/cuda/quant/quantize.h"
#include "kernels/fp4.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kMostWarps = 32;
constexpr int kHeldRuns = 4;

/// kRun is 1 for any matrix, and 8 for 16-bit rows that lie in aligned runs of so many.
template <int kRun>
FULMEN_DEVICE uint4 load_run(const Matrix& source, int row, int column) {
  const std::int64_t place = source.offset(0, row, column);
  if constexpr (kRun > 1) return static_cast<const uint4*>(source.data)[place / kRun];
  return {__float_as_uint(load_float(source.data, source.dtype, place))};
}

template <int kRun>
FULMEN_DEVICE void unpack_run(uint4 run, DType dtype, float (&values)[kRun]) {
  const std::uint32_t pairs[] = {run.x, run.y, run.z, run.w};
  values[0] = __uint_as_float(run.x);
#pragma unroll
  for (int i = 0; i + 1 < kRun; i += 2) {
    const float2 two = dtype == DType::kFloat16 ? unpack_pair<__half>(pairs[i / 2])
                                                : unpack_pair<__nv_bfloat16>(pairs[i / 2]);
    values[i] = two.x;
    values[i + 1] = two.y;
  }
}

/// Divides by one number. The remainder corrects a product with the reciprocal, as in the
/// hardware's own division, whose checks for extreme exponents would cost several times as much.
class Quotient {
 public:
  FULMEN_DEVICE explicit Quotient(float by) : by_(isinf(by) ? 0 : by), reciprocal_(1 / by) {}

  FULMEN_DEVICE float operator()(float value) const {
    const float guess = value * reciprocal_;
    return copysignf(fmaf(fmaf(-guess, by_, value), reciprocal_, guess), value);
  }

 private:
  float by_, reciprocal_;
};

template <int kRun>
__global__ void __launch_bounds__(32 * kMostWarps)
    quantize_kernel(const __grid_constant__ QuantizeParams params) {
  struct alignas(kRun) Bytes {
    std::uint8_t at[kRun];
  };
  auto& largest = dynamic_shared<float[kMostWarps]>();
  pdl_trigger();
  pdl_wait();
  const int row = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(threadIdx.x) * kRun;
  const int threads = static_cast<int>(blockDim.x);
  const int step = threads * kRun;
  const int source = params.source_of(row);
  uint4 held[kHeldRuns];
#pragma unroll
  for (int i = 0; i < kHeldRuns; ++i)
    held[i] = first + i * step < params.columns
                  ? load_run<kRun>(params.source, source, first + i * step)
                  : uint4{};
  float values[kRun];
  const auto for_each_run = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      unpack_run(held[i], params.source.dtype, values);
      if (first + i * step < params.columns) visit(first + i * step);
    }
#pragma unroll 1
    for (int column = first + kHeldRuns * step; column < params.columns; column += step) {
      unpack_run(load_run<kRun>(params.source, source, column), params.source.dtype, values);
      visit(column);
    }
  };

  float top = 0;
  for_each_run([&](int) {
    for (const float value : values) top = fp4::larger_magnitude(top, value);
  });
  top = warp_fold(top, fp4::larger_magnitude);
  if (lane_index() == 0) largest[threadIdx.x / 32] = top;
  __syncthreads();
  top = warp_fold(lane_index() < threads / 32 ? largest[lane_index()] : 0, fp4::larger_magnitude);

  const bool integers = params.target.dtype == DType::kInt8;
  const float scale =
      top == 0 ? 1.0F : max(top / (integers ? 127.0F : 448.0F), std::numeric_limits<float>::min());
  if (threadIdx.x == 0) params.scales[row] = scale;
  auto* target = static_cast<std::uint8_t*>(params.target.data);
  const Quotient over(scale);
  for_each_run([&](int column) {
    Bytes bytes;
    if (integers) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        bytes.at[i] = clamped(__float2int_rn(over(values[i])), -127, 127);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        const std::uint32_t pair = pack_fp8_pair(over(values[i]), over(values[(i + 1) % kRun]));
        bytes.at[(i + 1) % kRun] = pair >> 8;
        bytes.at[i] = pair;
      }
    }
    *reinterpret_cast<Bytes*>(target + params.target.offset(0, row, column)) = bytes;
  });
}

}  // namespace

void quantize_8bit(const QuantizeParams& params, const Launch& launch) {
  // With four loads for each thread, more rows are in flight than with one.
  const int warps = clamped(ceil_div(params.columns, 32 * kHeldRuns * 8), 1, kMostWarps);
  const Grid grid{params.rows, 32 * warps, kMostWarps * sizeof(float)};
  if (size_of(params.source.dtype) == 2 && lies_in_runs(params.source, params.columns, 8) &&
      lies_in_runs(params.target, params.columns, 8)) {
    return launch_kernel<quantize_kernel<8>>(params, grid, launch, "quantize");
  }
  launch_kernel<quantize_kernel<1>>(params, grid, launch, "quantize");
}

}  // namespace fulmen::kernels::cuda
