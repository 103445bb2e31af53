// Picks the kernel for a GEMM.
#include "kernels/cuda/gemm/sm90/gemm.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/simt.h"
#include "kernels/cuda/gemm/sm90/config.h"
#include "kernels/cuda/gemm/sm90/launchers.h"
#include "kernels/cuda/gemm/sm90/operand.h"
#include "kernels/fp4.h"

namespace fulmen::kernels::sm90 {
namespace {

__global__ void clear_counter_kernel(int* counter) {
  cuda::pdl_trigger();
  cuda::pdl_wait();
  *counter = 0;
}

}  // namespace

void gemm(const GemmParams& params, const cuda::Launch& launch) {
  const OperandLayout left = layout_of(params, params.a, params.m);
  if (!cuda::wants_tensor_cores(params) || left == OperandLayout::kUnreachable ||
      !cuda::reads_in_place(params, params.b, params.n)) {
    return cuda::simt_gemm(params, launch);
  }
  const bool scaled_integers = params.a.dtype == DType::kInt8 && cuda::has_k_scales(params);
  const bool few_rows = params.m <= kDecodeRows || small_m_takes_more_rows(params);
  const bool small_m = params.a.dtype != params.b.dtype ||
                       (few_rows && left == OperandLayout::kPlain && !scaled_integers);
  const auto run = [&]<typename T>(T) {
    small_m ? launch_small_m<T>({params}, launch) : launch_large_m<T>({params}, launch);
  };
  switch (params.a.dtype) {
    case DType::kFloat16:
      return run(__half{});
    case DType::kBFloat16:
      return run(__nv_bfloat16{});
    case DType::kFloat8E4M3:
      return run(__nv_fp8_e4m3{});
    case DType::kInt8:
      return run(std::int8_t{});
    default:
      return run(float{});
  }
}

bool takes(const WeightGemmParams& params) {
  if (params.k == 0 || size_of(params.a.dtype) != 2 || params.sources.data != nullptr ||
      layout_of(params, params.a, params.m) != OperandLayout::kPlain ||
      !cuda::reads_in_place(as_stored(params), params.b, params.n)) {
    return false;
  }
  if (!params.has_4_bits()) return true;
  // A lane reads the scales of 64 elements at once.
  const Matrix& scales = params.block_scales;
  const auto places =
      reinterpret_cast<std::intptr_t>(scales.data) | scales.batch_stride | scales.row_stride;
  return params.k % 64 == 0 && scales.column_stride == 1 &&
         places % (64 / fp4::block_size(scales.dtype)) == 0;
}

void weight_gemm(const WeightGemmParams& params, const cuda::Launch& launch) {
  const auto run = [&]<typename T>(T) {
    if (params.b.dtype != params.a.dtype) return launch_small_m<T>(params, launch);
    cuda::launch_kernel<clear_counter_kernel>(params.counter, {1, 1}, launch, "grouped_gemm");
    launch_large_m<T>(params, launch);
  };
  params.a.dtype == DType::kFloat16 ? run(__half{}) : run(__nv_bfloat16{});
}

}  // namespace fulmen::kernels::sm90
