foreach(pass forward backward)
  fulmen_kernel_units(
    small_${pass}
    HEADER attention/small/${pass}.cuh
    LAUNCHER small::launch_${pass}
    DTYPES fp16 bf16
    HEAD_DIMS ${FULMEN_HEAD_DIMS})
endforeach()
