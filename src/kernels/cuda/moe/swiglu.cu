// A warp takes a row, so its sum for the weight's gradient has one order.
#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/moe/swiglu.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 4;

/// The halves of a row are its heads.
FULMEN_DEVICE HeadTensor in_halves(const Matrix& matrix, int columns) {
  return {matrix.data,          0,           matrix.row_stride, columns * matrix.column_stride,
          matrix.column_stride, matrix.dtype};
}

template <bool kBackward>
__global__ void __launch_bounds__(32 * kWarps)
    swiglu_kernel(const __grid_constant__ SwigluParams params) {
  pdl_trigger();
  pdl_wait();
  const int row = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (row >= params.rows) return;
  const int columns = params.columns;
  const HeadTensor sums = in_halves(params.sums, columns);
  const float weight = kBackward ? params.weights[row] : 1;
  float dweight = 0;
  for (int first = lane_index() * chunks::kSize; first < columns; first += 32 * chunks::kSize) {
    const int count = min(columns - first, int{chunks::kSize});
    const chunks::Place gates{0, row, 0, first, count};
    const chunks::Place ups{0, row, 1, first, count};
    const chunks::Bits loaded[] = {
        chunks::load(sums, gates), chunks::load(sums, ups),
        kBackward ? chunks::load(in_halves(params.dout, columns), gates) : chunks::Bits{}};
    // Each holds an input, and then the result of the same shape.
    chunks::Values gate = chunks::to_float(loaded[0], sums.dtype);
    chunks::Values up = chunks::to_float(loaded[1], sums.dtype);
    chunks::Values out = chunks::to_float(loaded[2], params.dout.dtype);
#pragma unroll
    for (int i = 0; i < chunks::kSize; ++i) {
      const SwigluPoint point = SwigluPoint::at(params.gate, gate.at[i], up.at[i]);
      dweight = fmaf(out.at[i], point.value, dweight);
      gate.at[i] = weight * out.at[i] * point.by_gate;
      up.at[i] = weight * out.at[i] * point.by_up;
      out.at[i] = weight * point.value;
    }
    chunks::store(in_halves(params.out, columns), gates, out);
    if constexpr (kBackward) {
      chunks::store(in_halves(params.dsums, columns), gates, gate);
      chunks::store(in_halves(params.dsums, columns), ups, up);
    }
  }
  if constexpr (kBackward) {
    dweight = warp_fold(dweight, plus<float>);
    if (lane_index() == 0) params.dweights[row] = dweight;
  }
}

}  // namespace

void swiglu(const SwigluParams& params, const Launch& launch) {
  const Grid grid{ceil_div(params.rows, kWarps), 32 * kWarps};
  if (params.is_backward())
    return launch_kernel<swiglu_kernel<true>>(params, grid, launch, "SwiGLU");
  launch_kernel<swiglu_kernel<false>>(params, grid, launch, "SwiGLU");
}

}  // namespace fulmen::kernels::cuda
