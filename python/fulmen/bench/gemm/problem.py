"""Random operands, and some rows of their product in float64."""

import torch
from torch.nn.functional import silu

import fulmen
from fulmen.bench.check import WrongResultError, checked_error, require_finite, spaced_rows
from fulmen.bench.gemm.shapes import GemmShape
from fulmen.bench.inputs import DTYPES

# On the worst row's relative error: several times what rounding gives.
TOLERANCE = {"bf16": 1e-2, "fp16": 2e-3, "tf32": 3e-3, "fp32": 2e-5, "fp8": 1e-2, "int8": 0.0}
_OUT_DTYPES = {**DTYPES, "tf32": torch.float32, "fp8": torch.bfloat16, "int8": torch.int32}
# Four standard deviations fill int8's range.
_INT8_SPREAD = 32
# A prime, so that they fall at different places in their tiles.
_CHECKED_ROWS = 251
# The weights are widened to float64 this many rows at a time.
_WIDENED_ROWS = 4096


class Problem:
    """a is [M, K] and the weight [N, K] or [E, N, K]. Float products have a variance near 1."""

    def __init__(self, shape: GemmShape, device: str) -> None:
        self.shape = shape
        self.out_dtype = _OUT_DTYPES[shape.dtype]
        generator = torch.Generator(device).manual_seed(0)
        a, weight = (
            torch.randn(*rows, shape.k, generator=generator, device=device)
            for rows in ((shape.m,), (shape.groups, shape.n) if shape.groups else (shape.n,))
        )
        self.ends = torch.tensor(shape.group_sizes(), device=device).cumsum(0).int()
        # Those of a and the weight, if they are FP8.
        self.scales: list[torch.Tensor] = []
        if shape.dtype == "int8":
            a, weight = (
                (x * _INT8_SPREAD).round_().clamp_(-127, 127).to(torch.int8) for x in (a, weight)
            )
        elif shape.dtype == "fp8":
            a, weight = (x.to(torch.float8_e4m3fn) for x in (a, weight))
            self.scales = [torch.tensor(x, device=device) for x in (0.5, 2 * shape.k**-0.5)]
        else:
            a, weight = a.to(self.out_dtype), weight.mul_(shape.k**-0.5).to(self.out_dtype)
        self.a, self.weight = a.T.contiguous().T if shape.layout == "tn" else a, weight
        self._rows = torch.tensor(spaced_rows(shape.m, _CHECKED_ROWS), device=device)
        self._expected = self._multiply(weight)
        # Quantising changes the weights, and with them what is right.
        self._expected_quantized = self._expected
        if shape.weights:
            rounded = fulmen.quantize(weight, shape.weights, shape.group_size).dequantize()
            self._expected_quantized = self._multiply(rounded)

    def verify(self, out: torch.Tensor, *, quantized: bool = False) -> float:
        """Returns the worst row's relative error, or raises."""
        if out.dtype != self.out_dtype:
            raise WrongResultError(f"out is {out.dtype}; expected {self.out_dtype}")
        expected = self._expected_quantized if quantized else self._expected
        if len(out) != self.shape.m:
            raise WrongResultError(f"out has {len(out)} rows; expected {self.shape.m}")
        require_finite("out", out)
        return checked_error(
            "out", out[self._rows], expected, TOLERANCE[self.shape.dtype], by_row=True
        )

    def _multiply(self, weight: torch.Tensor) -> torch.Tensor:
        ends = torch.searchsorted(self._rows, self.ends[:-1].long()).tolist()
        rows = self.a.float()[self._rows].double().tensor_split(ends)
        pairs = zip(rows, weight if self.shape.groups else [weight], strict=True)
        product = torch.cat(
            [
                torch.cat([a @ part.float().double().T for part in b.split(_WIDENED_ROWS)], dim=1)
                for a, b in pairs
            ]
        )
        for scale in self.scales:
            product *= scale
        if self.shape.swiglu:
            gate, value = product.chunk(2, dim=1)
            return silu(gate) * value
        return product
