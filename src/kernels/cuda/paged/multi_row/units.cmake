fulmen_kernel_units(
  paged_multi_row
  HEADER paged/multi_row/kernel.cuh
  LAUNCHER cuda::launch_multi_row
  DTYPES fp16 bf16
  HEAD_DIMS 64 96 128 256)
