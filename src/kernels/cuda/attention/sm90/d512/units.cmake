foreach(pass forward backward)
  set(common HEADER attention/sm90/d512/passes.cuh LAUNCHER sm90::d512::launch_${pass} DTYPES fp16 bf16
             SERVES_HEAD_DIM 512)
  fulmen_kernel_units(sm90_d512_${pass} ${common} LAST false)
  fulmen_kernel_units(sm90_d512_score_mod_${pass} ${common} LAST true)
endforeach()
