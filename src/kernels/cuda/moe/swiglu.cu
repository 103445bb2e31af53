// A warp takes a row, so its sum for the weight's gradient has one order.
#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/moe/swiglu.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 4;

/// With kWhole a lane moves aligned chunks, and otherwise single elements.
template <bool kWhole>
struct Run {
  static constexpr int kSize = kWhole ? chunks::kSize : 1;
  int row, first;

  FULMEN_DEVICE chunks::Bits fetch(const Matrix& from, int shift = 0) const {
    if constexpr (kWhole) return chunks::load<true>(tensor(from), place(shift));
    const std::int64_t at = from.offset(0, row, first + shift);
    return {{__float_as_uint(load_float(from.data, from.dtype, at))}};
  }

  static FULMEN_DEVICE chunks::Values values(const chunks::Bits& bits, const Matrix& from) {
    return chunks::to_float(bits, kWhole ? from.dtype : DType::kFloat32);
  }

  FULMEN_DEVICE void store(const chunks::Values& values, const Matrix& to, int shift = 0) const {
    if constexpr (kWhole) return chunks::store<true>(tensor(to), place(shift), values);
    store_float(to.data, to.dtype, to.offset(0, row, first + shift), values.at[0]);
  }

 private:
  static FULMEN_DEVICE HeadTensor tensor(const Matrix& of) {
    return {of.data, 0, of.row_stride, 0, 1, of.dtype};
  }
  FULMEN_DEVICE chunks::Place place(int shift) const { return {0, row, 0, first + shift, kSize}; }
};

template <bool kBackward, bool kWhole>
__global__ void __launch_bounds__(32 * kWarps)
    swiglu_kernel(const __grid_constant__ SwigluParams params) {
  pdl_trigger();
  pdl_wait();
  const int row = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (row >= params.rows) return;
  constexpr int kSize = Run<kWhole>::kSize;
  const int columns = params.columns;
  const float weight = kBackward ? params.weights[row] : 1;
  float dweight = 0;
#pragma unroll 1
  for (Run<kWhole> run{row, lane_index() * kSize}; run.first < columns; run.first += 32 * kSize) {
    const chunks::Bits gates = run.fetch(params.sums);
    const chunks::Bits ups = run.fetch(params.sums, columns);
    // Each holds an input, and then the result of the same shape.
    chunks::Values out{};
    if constexpr (kBackward) out = run.values(run.fetch(params.dout), params.dout);
    chunks::Values gate = run.values(gates, params.sums);
    chunks::Values up = run.values(ups, params.sums);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (kBackward) {
        const SwigluPoint point = SwigluPoint::at(params.gate, gate.at[i], up.at[i]);
        dweight = fmaf(out.at[i], point.value, dweight);
        gate.at[i] = weight * out.at[i] * point.by_gate;
        up.at[i] = weight * out.at[i] * point.by_up;
        out.at[i] = weight * point.value;
      } else {
        out.at[i] = __fmul_rn(silu(params.gate.gate_of(gate.at[i])), params.gate.up_of(up.at[i]));
      }
    }
    run.store(out, params.out);
    if constexpr (kBackward) {
      run.store(gate, params.dsums);
      run.store(up, params.dsums, columns);
    }
  }
  if constexpr (kBackward) {
    dweight = warp_fold(dweight, plus<float>);
    if (lane_index() == 0) params.dweights[row] = dweight;
  }
}

template <bool kBackward>
void launch_swiglu(const SwigluParams& params, const Launch& launch) {
  bool whole = params.columns % chunks::kSize == 0;
  for (const Matrix& matrix : {params.sums, params.out, params.dout, params.dsums}) {
    whole &= matrix.data == nullptr ||
             (matrix.column_stride == 1 && matrix.row_stride % chunks::kSize == 0 &&
              reinterpret_cast<std::uintptr_t>(matrix.data) % sizeof(uint4) == 0);
  }
  const Grid grid{ceil_div(params.rows, kWarps), 32 * kWarps};
  if (whole) return launch_kernel<swiglu_kernel<kBackward, true>>(params, grid, launch, "SwiGLU");
  launch_kernel<swiglu_kernel<kBackward, false>>(params, grid, launch, "SwiGLU");
}

}  // namespace

void swiglu(const SwigluParams& params, const Launch& launch) {
  params.is_backward() ? launch_swiglu<true>(params, launch) : launch_swiglu<false>(params, launch);
}

}  // namespace fulmen::kernels::cuda
