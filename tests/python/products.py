"""Matrix products for tests: their inputs, a reference, and the checks of a result."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from accuracy import (
    assert_equal,
    assert_within,
    errors,
    largest_finite,
    rounding_step,
)

import fulmen

FP8, INT8 = torch.float8_e4m3fn, torch.int8
FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The dtypes of a and b.
KINDS = {
    **{name: (dtype, dtype) for name, dtype in FLOATS.items()},
    "tf32": (torch.float32, torch.float32),
    "fp8": (FP8, FP8),
    "int8": (INT8, INT8),
    **{f"{name}_fp8": (dtype, FP8) for name, dtype in FLOATS.items()},
    **{f"{name}_int8": (dtype, INT8) for name, dtype in FLOATS.items()},
}
# One kind for each way that a kernel reads its factors.
MAIN_KINDS = ("bf16", "fp16", "tf32", "fp8", "int8", "bf16_fp8", "fp16_int8")
SCALES = ("number", "tensor", "row", "row_blocks", "blocks")
BLOCK = 128

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda x: F.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
    "geglu": lambda x: (
        F.gelu(x[..., : x.shape[-1] // 2], approximate="tanh") * x[..., x.shape[-1] // 2 :]
    ),
}
GATED = ("swiglu", "geglu")


def placed(tensor, width, start=0, step=1):
    """The same values in rows of `width` elements, among bytes that are NaN in every float."""
    shape = (*tensor.shape[:-1], width)
    size = (start + math.prod(shape)) * tensor.itemsize
    buffer = torch.full((size + 16,), 0xFF, dtype=torch.uint8, device=tensor.device)
    rows = buffer[:size].view(tensor.dtype)[start:].view(shape)
    return rows[..., : tensor.shape[-1] * step : step].copy_(tensor)


def aligned(tensor):
    """Rows that tensor cores can read in place, whatever their length."""
    return placed(tensor, tensor.shape[-1] // 16 * 16 + 16)


# Of a factor that is [rows, K].
LAYOUTS = {
    "along_k": aligned,
    "across_k": lambda x: aligned(x.mT).mT,
    "dense": lambda x: x,
    "dense_across_k": lambda x: x.mT.contiguous().mT,
    "shifted": lambda x: placed(x, x.shape[-1], start=1),
    "strided": lambda x: placed(x, 2 * x.shape[-1], step=2),
}


@dataclass(frozen=True)
class Product:
    m: int
    n: int
    k: int
    kind: str = "bf16"
    a_layout: str = "along_k"
    b_layout: str = "along_k"
    a_batch: tuple[int, ...] = ()
    b_batch: tuple[int, ...] = ()
    a_scale: str | None = None
    b_scale: str | None = None
    alpha: float = 1.0
    beta: float = 0.0
    bias: torch.dtype | None = None
    c: torch.dtype | None = None
    c_layout: str = "dense"
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    batch_invariant: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    def scaled(self, a_scale="row", b_scale="row"):
        """With scales on the factors that take them."""
        a, b = (dtype.itemsize == 1 for dtype in KINDS[self.kind])
        return self.but(a_scale=a_scale if a else None, b_scale=b_scale if b else None)

    def build(self, target, whole=False):
        """a, b and the options. With `whole`, float32 holds every step exactly."""
        draw = _Draw(target.device, whole)
        a_dtype, b_dtype = KINDS[self.kind]
        a = LAYOUTS[self.a_layout](draw.factor((*self.a_batch, self.m, self.k), a_dtype))
        # Sums near 1 reach the curved part of an activation.
        size = max(self.k, 1) ** -0.5
        b = LAYOUTS[self.b_layout](draw.factor((*self.b_batch, self.n, self.k), b_dtype, size))
        options = {
            "alpha": self.alpha,
            "beta": self.beta,
            "activation": self.activation,
            "out_dtype": self.out_dtype,
            "allow_tf32": self.kind == "tf32",
            "batch_invariant": self.batch_invariant,
        }
        if self.a_scale:
            options["a_scale"] = draw.scale(self.a_scale, a, 1.0)
        if self.b_scale:
            scale = draw.scale(self.b_scale, b, size)
            options["b_scale"] = scale.mT if torch.is_tensor(scale) and scale.dim() > 1 else scale
        if self.bias:
            options["bias"] = draw.factor((self.n,), self.bias)
        if self.c:
            batch = torch.broadcast_shapes(self.a_batch, self.b_batch)
            columns = self.n // 2 if self.activation in GATED else self.n
            options["c"] = LAYOUTS[self.c_layout](draw.factor((*batch, self.m, columns), self.c))
        return a, b.mT, options

    def check(self, target):
        """On random numbers, by the accuracy rule."""
        __tracebackhide__ = True
        a, b, options = self.build(target)
        assert_accurate(fulmen.gemm(a, b, backend=target.backend, **options), a, b, **options)

    def check_exact(self, target):
        """On small integers, where a single lost or doubled term shows."""
        __tracebackhide__ = True
        a, b, options = self.build(target, whole=True)
        assert_exact(fulmen.gemm(a, b, backend=target.backend, **options), a, b, **options)


@dataclass(frozen=True)
class _Draw:
    device: str
    whole: bool

    def factor(self, shape, dtype, size=1.0):
        if self.whole:
            return torch.randint(-2, 3, shape, device=self.device).float().to(dtype)
        values = torch.randn(shape, device=self.device)
        if dtype.itemsize == 1:
            return (values * 32).clamp(-127, 127).to(dtype)
        return (values * size).to(dtype)

    def scale(self, kind, factor, size):
        """For a factor that is [rows, K]."""
        *batch, rows, depth = factor.shape
        if kind == "number":
            return 0.5 if self.whole else size / 32
        shape = {
            "tensor": (),
            "row": (*batch, rows, 1) if batch else (rows,),
            "row_blocks": (*batch, rows, math.ceil(depth / BLOCK)),
            "blocks": (*batch, math.ceil(rows / BLOCK), math.ceil(depth / BLOCK)),
        }[kind]
        if self.whole:
            return (1 << torch.randint(0, 3, shape, device=self.device)).float() / 2
        return (torch.rand(shape, device=self.device) + 0.5) * (size / 32)


def dequantized(factor, scale, dtype):
    """For a factor and a scale that are [rows, K]."""
    factor = factor.to(dtype)
    if not torch.is_tensor(scale):
        return factor if scale is None else factor * scale
    scale = scale.to(dtype)[:, None] if scale.dim() == 1 else torch.atleast_2d(scale.to(dtype))
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, factor.shape[axis]):
            blocks = torch.arange(factor.shape[axis], device=factor.device) // BLOCK
            scale = scale.index_select(axis, blocks)
    return factor * scale


def reference(
    a,
    b,
    dtype=torch.float64,
    *,
    c=None,
    alpha=1.0,
    beta=0.0,
    bias=None,
    activation=None,
    a_scale=None,
    b_scale=None,
    **_,
):
    if torch.is_tensor(b_scale) and b_scale.dim() > 1:
        b_scale = b_scale.mT
    out = alpha * (dequantized(a, a_scale, dtype) @ dequantized(b.mT, b_scale, dtype).mT)
    if bias is not None:
        out = out + bias.to(dtype)
    if activation is not None:
        out = ACTIVATIONS[activation](out)
    return out if c is None or beta == 0 else out + beta * c.to(dtype)


def as_tf32(tensor):
    return (tensor.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


def result_dtype(a, *, out_dtype=None, a_scale=None, b_scale=None, **_):
    """As docs/gemm.md gives it."""
    if out_dtype or a.itemsize > 1:
        return out_dtype or a.dtype
    exact = a.dtype == INT8 and a_scale is None and b_scale is None
    return torch.int32 if exact else torch.bfloat16


def assert_accurate(out, a, b, **options):
    """The accuracy rule. Plain PyTorch is taken at its best: float32, and one rounding."""
    __tracebackhide__ = True
    assert out.dtype == result_dtype(a, **options)
    exact = reference(a, b, **options)
    if out.dtype == torch.int32:
        return assert_within("product", out, exact, 0)
    if b.dtype == FP8:
        assert out.shape == exact.shape
        error = float((out.double() - exact).norm() / exact.norm())
        assert error < 0.01, f"the error's norm is {error:.3g} of the product's"
        return None
    if options.get("allow_tf32") and out.is_cuda:
        a, b = as_tf32(a), as_tf32(b)
    floats = [dtype for dtype in (a.dtype, out.dtype) if dtype.is_floating_point]
    dtype = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
    plain = reference(a, b, torch.float32, **options).to(dtype)
    allowed = 2 * largest_finite(errors(plain, exact)) + rounding_step(dtype, largest_finite(exact))
    return assert_within("product", out, exact, allowed)


def assert_exact(out, a, b, **options):
    __tracebackhide__ = True
    assert out.dtype == result_dtype(a, **options)
    assert_equal("product", out, reference(a, b, **options).to(out.dtype))


def gradients(function, inputs, dout):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    out = function(**leaves)
    return torch.autograd.grad(out, list(leaves.values()), dout.to(out.dtype))


def check_gradients(function, formula, inputs, dtype):
    """The accuracy rule. `formula` takes a dtype and the inputs."""
    __tracebackhide__ = True
    dout = torch.randn_like(function(**inputs)).to(dtype)
    doubles = {name: tensor.double() for name, tensor in inputs.items()}
    exact = gradients(lambda **x: formula(torch.float64, **x), doubles, dout)
    plain = gradients(lambda **x: formula(dtype, **x), inputs, dout)
    actual = gradients(function, inputs, dout)
    for name, got, best, usual in zip(inputs, actual, exact, plain, strict=True):
        assert got.dtype == inputs[name].dtype
        step = rounding_step(dtype, largest_finite(best))
        allowed = 3 * largest_finite(errors(usual, best)) + step
        assert_within(f"product's d{name}", got, best, allowed)


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()
