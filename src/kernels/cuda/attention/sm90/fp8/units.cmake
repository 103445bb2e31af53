fulmen_kernel_units(
  sm90_fp8_forward
  HEADER attention/sm90/fp8/kernel.cuh
  LAUNCHER sm90::fp8::launch_forward
  HEAD_DIMS 64 128 256)
