"""The functions of cuda_llm_ops."""

import torch
from torch import Tensor

from fulmen._arguments import require_tensors
from fulmen._torch.gemm import gemm
from fulmen._torch.sdpa import scaled_dot_product_attention

__all__ = ["flash_attention", "tensor_core_gemm", "tensor_core_gemm_int8"]


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float = 0.0, is_causal: bool = False
) -> Tensor:
    """Attention on [B, H, S, D]. A scale of 0 means 1 / sqrt(D); query i sees the keys j <= i."""
    require_tensors("flash_attention", q=q, k=k, v=v)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4 or tensor.shape[:2] != q.shape[:2]:
            raise ValueError(
                f"flash_attention: {name} is {list(tensor.shape)}; expected [B, H, S, D], with one "
                "B and H for q, k and v"
            )
    return scaled_dot_product_attention(
        q, k, v, is_causal=is_causal, scale=None if scale == 0 else scale
    )


def tensor_core_gemm(a: Tensor, b: Tensor) -> Tensor:
    """float16 [M, K] times float16 [K, N], as float32."""
    _require_matrices("tensor_core_gemm", torch.float16, a=a, b=b)
    return gemm(a, b, out_dtype=torch.float32)


def tensor_core_gemm_int8(a: Tensor, b: Tensor) -> Tensor:
    """int8 [M, K] times int8 [K, N], exactly, as int32."""
    _require_matrices("tensor_core_gemm_int8", torch.int8, a=a, b=b)
    return gemm(a, b)


def _require_matrices(operation: str, dtype: torch.dtype, **factors: Tensor) -> None:
    require_tensors(operation, **factors)
    for name, factor in factors.items():
        if factor.dtype != dtype:
            raise TypeError(f"{operation}: {name} is {factor.dtype}; expected {dtype}")
        if factor.dim() != 2:
            raise ValueError(f"{operation}: {name} is {list(factor.shape)}; expected a matrix")
