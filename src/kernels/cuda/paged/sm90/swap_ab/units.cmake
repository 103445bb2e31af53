set(common HEADER paged/sm90/swap_ab/kernel.cuh LAUNCHER sm90::launch_swap_ab)
fulmen_kernel_units(sm90_swap_ab ${common} DTYPES fp8 HEAD_DIMS 64 96 128 256)
fulmen_kernel_units(sm90_swap_ab ${common} DTYPES fp16 bf16 HEAD_DIMS 128 256)
