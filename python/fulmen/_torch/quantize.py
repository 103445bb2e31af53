"""Rounds weights to 8 or 4 bits, and passes them to the products."""

import torch
from torch import Tensor

from fulmen._quantized import BLOCK_FORMATS, BYTE_FORMATS, QuantizedWeight
from fulmen._torch.bridge import new_like
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Scalars, Tensors, refuse, require_tensors


def add_weight(
    tensors: Tensors, weight: Tensor | QuantizedWeight, keys: tuple[str, str, str]
) -> None:
    """Adds a weight's values, scales and block scales to a call, under these keys."""
    if not isinstance(weight, QuantizedWeight):
        tensors[keys[0]] = weight
        return
    tensors[keys[0]], tensors[keys[1]] = weight.values, weight.scales
    if weight.block_scales is not None:
        tensors[keys[2]] = weight.block_scales


def weight_of(tensors: Tensors, keys: tuple[str, str, str], dtype: torch.dtype) -> Tensor:
    """What `add_weight` added, dequantised if need be."""
    if keys[1] not in tensors:
        return tensors[keys[0]]
    weight = QuantizedWeight(tensors[keys[0]], tensors[keys[1]], tensors.get(keys[2]))
    return weight.dequantize(dtype)


def _new_values(tensors: Tensors, scalars: Scalars) -> Tensor:
    weight, format = tensors["weight"], scalars["format"]
    if format in BYTE_FORMATS:
        return new_like(weight, BYTE_FORMATS[format])
    if format not in BLOCK_FORMATS:
        raise ValueError(
            f'quantize: format is "{format}"; expected "fp8", "int8", "mxfp4" or "nvfp4"'
        )
    *rows, k = weight.shape or (0,)
    if k % (block := BLOCK_FORMATS[format][0]):
        raise ValueError(
            f"quantize: weight has K = {k}; expected a multiple of {block} for {format}"
        )
    return weight.new_empty((*rows, k // 2), dtype=torch.uint8)


def _new_scales(tensors: Tensors, _: Scalars) -> Tensor:
    return tensors["weight"].new_empty(tensors["weight"].shape[:1], dtype=torch.float32)


def _new_block_scales(tensors: Tensors, scalars: Scalars) -> Tensor:
    """Empty in 8 bits."""
    weight = tensors["weight"]
    if scalars["format"] not in BLOCK_FORMATS:
        return weight.new_empty(0, dtype=torch.uint8)
    block, dtype = BLOCK_FORMATS[scalars["format"]]
    *rows, k = weight.shape or (0,)
    return weight.new_empty((*rows, k // block), dtype=dtype)


QUANTIZE = Operation(
    "quantize",
    inputs={"weight": Argument(axes="n."), "format": Argument(type="str")},
    results={
        "values": Result(_new_values, "n."),
        "scales": Result(_new_scales, "n"),
        "block_scales": Result(_new_block_scales, "n."),
    },
    detaches=True,
    shardable=lambda *_: "n",
)


def quantize(weight: Tensor, format: str) -> QuantizedWeight:
    """Rounds a weight to 8 or 4 bits, for `linear`, `grouped_gemm` and `mixture_of_experts`.

    A row's scale takes its largest magnitude to the largest that the format holds, and is 1 for a
    row of zeros and for MXFP4.

    Args:
        weight: [N, K], or [E, N, K]. float16, bfloat16 or float32.
        format: "fp8", "int8", "mxfp4" or "nvfp4". FP8 is e4m3. K must be a multiple of 32 for
            MXFP4, and of 16 for NVFP4.

    Returns:
        A QuantizedWeight, which has no gradient.

    Example:
        >>> weight = fulmen.quantize(torch.randn(8, 64), "mxfp4")
        >>> weight.shape, weight.values.shape
        (torch.Size([8, 64]), torch.Size([8, 32]))
    """
    require_tensors("quantize", weight=weight)
    if not isinstance(format, str):
        refuse("quantize", "format", "a str", format)
    matrix = weight.flatten(0, 1) if weight.dim() == 3 else weight
    parts = QUANTIZE({"weight": matrix}, {"format": format})
    rows, values, blocks = weight.shape[:-1], parts["values"], parts["block_scales"]
    return QuantizedWeight(
        values.view(*rows, values.shape[1]),
        parts["scales"].view(rows),
        blocks.view(*rows, blocks.shape[1]) if format in BLOCK_FORMATS else None,
    )
