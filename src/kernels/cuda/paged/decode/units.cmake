fulmen_kernel_units(
  few_rows
  HEADER paged/decode/dispatch.cuh
  LAUNCHER cuda::launch_few_rows_as
  DTYPES fp16 bf16)
