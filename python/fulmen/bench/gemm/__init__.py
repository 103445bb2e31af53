"""`fulmen bench gemm`: GEMMs."""
