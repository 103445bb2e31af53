#include "kernels/cuda/gemm/sm90/gemm.h"

#include <random>

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace fulmen::kernels::sm90 {
namespace {

__global__ void clear_counter_kernel(int* counter) {
  cuda::pdl_trigger();
  cuda::pdl_wait();
  *counter = 0;
}

}  // namespace

std::uint64_t ready_flag() {
  static const std::uint64_t flag = [] {
    std::random_device random;
    return std::uniform_int_distribution<std::uint64_t>(1)(random);
  }();
  return flag;
}

void gemm(const GemmParams& params, const cuda::GemmPlan& plan, void* workspace,
          const cuda::Launch& launch) {
  const auto run = [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (params.has_integer_groups()) return launch_small_m_integers<T>(params, plan, launch);
    }
    if (plan.kernel == cuda::GemmKernel::kSmallM) return launch_small_m<T>(params, plan, launch);
    if constexpr (sizeof(T) == 2 || std::is_same_v<T, __nv_fp8_e4m3>) {
      if (plan.kernel == cuda::GemmKernel::kMediumM)
        return launch_medium_m<T>(params, plan, launch);
      if (plan.kernel == cuda::GemmKernel::kTinyM) return launch_tiny_m<T>(params, plan, launch);
    }
    if (params.is_grouped()) {
      cuda::launch_kernel<clear_counter_kernel>(workspace, {1, 1}, launch, "grouped_gemm");
    }
    launch_large_m<T>(params, plan, workspace, launch);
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

}  // namespace fulmen::kernels::sm90
