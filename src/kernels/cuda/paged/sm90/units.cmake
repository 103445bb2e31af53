fulmen_kernel_units(
  sm90_paged
  HEADER paged/sm90/kernel.cuh
  LAUNCHER sm90::launch_paged
  DTYPES fp16 bf16
  HEAD_DIMS ${FULMEN_HEAD_DIMS} 576)
fulmen_kernel_units(
  sm90_latent
  HEADER paged/sm90/latent.cuh
  LAUNCHER sm90::launch_latent
  DTYPES fp16 bf16
  SERVES_HEAD_DIM 576)
