fulmen_attention_units(sm90 "attention/sm90/<pass>/kernel.cuh" Arithmetic Loaded All)
