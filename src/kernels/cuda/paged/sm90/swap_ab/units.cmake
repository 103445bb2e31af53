fulmen_kernel_units(
  sm90_swap_ab
  HEADER paged/sm90/swap_ab/kernel.cuh
  LAUNCHER sm90::launch_swap_ab
  DTYPES fp8 fp16 bf16
  HEAD_DIMS 64 96 128 256)
