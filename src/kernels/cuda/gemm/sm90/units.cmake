foreach(kernel large_m small_m)
  fulmen_kernel_units(
    sm90_${kernel}_gemm
    HEADER gemm/sm90/${kernel}/kernel.cuh
    LAUNCHER sm90::launch_${kernel}
    DTYPES fp16 bf16 fp8 int8 tf32)
endforeach()
foreach(kernel medium_m tiny_m)
  fulmen_kernel_units(
    sm90_${kernel}_gemm
    HEADER gemm/sm90/${kernel}/kernel.cuh
    LAUNCHER sm90::launch_${kernel}
    DTYPES fp16 bf16 fp8)
endforeach()
fulmen_kernel_units(
  sm90_small_m_integer_gemm
  HEADER gemm/sm90/small_m/kernel.cuh
  LAUNCHER sm90::launch_small_m_integers
  DTYPES fp16 bf16)
