fulmen_kernel_units(
  sm80_paged
  HEADER paged/sm80/kernel.cuh
  LAUNCHER sm80::launch_paged
  DTYPES fp16 bf16
  HEAD_DIMS ${FULMEN_HEAD_DIMS})
