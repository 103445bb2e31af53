"""`fulmen bench gemm`: matrix products."""
