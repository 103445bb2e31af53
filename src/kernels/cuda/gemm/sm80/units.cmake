fulmen_kernel_units(
  sm80_gemm
  HEADER gemm/sm80/kernel.cuh
  LAUNCHER sm80::launch_gemm
  DTYPES fp16 bf16 fp8 int8 tf32)
fulmen_kernel_units(
  sm80_dequantizing_gemm
  HEADER gemm/sm80/kernel.cuh
  LAUNCHER sm80::launch_dequantizing_gemm
  DTYPES fp16 bf16)
