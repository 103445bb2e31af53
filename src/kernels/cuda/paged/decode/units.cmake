fulmen_kernel_units(
  paged_decode
  HEADER paged/decode/dispatch.cuh
  LAUNCHER cuda::launch_decode_kernels_as
  DTYPES fp16 bf16)
