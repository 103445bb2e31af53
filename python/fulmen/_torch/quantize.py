"""Rounds weights to 8 or 4 bits, and passes them to the products."""

import torch
from torch import Tensor

from fulmen._arguments import is_integer, refuse, require_tensors
from fulmen._quantized import BLOCK_FORMATS, BYTE_FORMATS, QuantizedWeight
from fulmen._torch.bridge import new_like
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Scalars, Tensors, optional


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


def _blocks_of(tensors: Tensors, scalars: Scalars) -> tuple[int, torch.dtype] | None:
    """How many block scales a row has, if any, and their dtype."""
    k = (0, *tensors["weight"].shape)[-1]
    format, group = scalars["format"], scalars.get("group_size")
    if format not in (*BYTE_FORMATS, *BLOCK_FORMATS, "int4"):
        raise ValueError(
            f'quantize: format is "{format}"; expected "fp8", "int8", "int4", "mxfp4" or "nvfp4"'
        )
    if format in BYTE_FORMATS and group is None:
        return None
    block, dtype = BLOCK_FORMATS.get(format, (128 if group is None else group, torch.int32))
    if group is not None and format not in ("int4", "int8"):
        raise ValueError(f'quantize: group_size came with "{format}"; expected "int4" or "int8"')
    is_whole = dtype == torch.int32 and block in (-1, k)
    if is_whole:
        block = 32
    elif dtype == torch.int32 and (block < 32 or block & (block - 1)):
        raise ValueError(
            f"quantize: group_size is {block}; expected a power of two from 32 on, or -1 for "
            "whole rows"
        )
    if k % block:
        reason = f"for {format}" if is_whole or format in BLOCK_FORMATS else "(the group_size)"
        raise ValueError(f"quantize: weight has K = {k}; expected a multiple of {block} {reason}")
    return min(k, 1) if is_whole else k // block, dtype


def _new_values(tensors: Tensors, scalars: Scalars) -> Tensor:
    weight, format = tensors["weight"], scalars["format"]
    if _blocks_of(tensors, scalars) is None:
        return new_like(weight, BYTE_FORMATS[format])
    *rows, k = weight.shape or (0,)
    if format == "int8":
        return weight.new_empty((*rows, k), dtype=torch.int8)
    return weight.new_empty((*rows, k // 2), dtype=torch.uint8)


def _new_scales(tensors: Tensors, _: Scalars) -> Tensor:
    return tensors["weight"].new_empty(tensors["weight"].shape[:1], dtype=torch.float32)


def _new_block_scales(tensors: Tensors, scalars: Scalars) -> Tensor:
    """An empty vector if there are none."""
    weight, blocks = tensors["weight"], _blocks_of(tensors, scalars)
    if blocks is None:
        return weight.new_empty(0, dtype=torch.uint8)
    return weight.new_empty((*weight.shape[:-1], blocks[0]), dtype=blocks[1])


QUANTIZE = Operation(
    "quantize",
    inputs={
        "weight": Argument(axes="n."),
        "format": Argument(type="str"),
        "group_size": optional("int"),
    },
    results={
        "values": Result(_new_values, "n."),
        "scales": Result(_new_scales, "n"),
        "block_scales": Result(_new_block_scales, "n."),
    },
    detaches=True,
    shardable=lambda *_: "n",
)


def quantize(weight: Tensor, format: str, group_size: int | None = None) -> QuantizedWeight:
    """Rounds a weight to 8 or 4 bits, for `linear`, `grouped_gemm` and `mixture_of_experts`.

    A row's scale takes its largest magnitude to the largest that the format holds, and is 1 for a
    row of zeros and for MXFP4. With integers in groups it is 1, and each group gets a scale and a
    zero point with which its values span its range and 0.

    Args:
        weight: [N, K], or [E, N, K]. float16, bfloat16 or float32.
        format: "fp8", "int8", "int4", "mxfp4" or "nvfp4". FP8 is e4m3. K must be a multiple of 32
            for MXFP4 and for integers in groups, and of 16 for NVFP4.
        group_size: For int4 and int8: a power of two from 32 on that divides K, or -1 for whole
            rows. By default it is 128 for int4, and int8 has no groups and no zero points.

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
    scalars: Scalars = {"format": format}
    if group_size is not None:
        if not is_integer(group_size):
            refuse("quantize", "group_size", "an int or None", group_size)
        scalars["group_size"] = int(group_size)
    if weight.dim() not in (2, 3):
        shape = list(weight.shape)
        raise ValueError(f"quantize: weight has shape {shape}; expected [N, K] or [E, N, K]")
    matrix = weight.flatten(0, 1) if weight.dim() == 3 else weight
    parts = QUANTIZE({"weight": matrix}, scalars)
    rows, values, blocks = weight.shape[:-1], parts["values"], parts["block_scales"]
    return QuantizedWeight(
        values.view(*rows, values.shape[1]),
        parts["scales"].view(rows),
        blocks.view(*rows, blocks.shape[1]) if blocks.dim() > 1 else None,
    )
