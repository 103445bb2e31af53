fulmen_attention_units(sm80 "attention/sm80/<pass>_kernel.cuh" All)
