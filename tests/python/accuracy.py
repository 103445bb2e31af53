"""The accuracy rule.

Against a float64 reference, the largest error is at most twice that of plain PyTorch attention in
the same dtype (three times for gradients), plus one rounding step of that dtype at the result's
largest value. For fp32 that step is 2e-5 of the value. Only in the rows of dq and dk that cancel
does the largest value come from their formula on absolute values.
"""

import math

import reference
import torch

GRADIENTS = ("dq", "dk", "dv")


def rounding_step(dtype, value):
    """At a number, or at each of a tensor's."""
    value = torch.as_tensor(value, dtype=torch.float64)
    if dtype == torch.float32:
        return 2e-5 * value
    info = torch.finfo(dtype)
    return info.eps * value.clamp(min=info.smallest_normal).log2().floor().exp2()


def largest_finite(tensor):
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def errors(actual, exact):
    """Absolute errors: 0 where the two are the same infinity, and infinite for a NaN."""
    actual = actual.detach().double()
    error = (actual - exact).abs().masked_fill(actual == exact, 0)
    return error.nan_to_num(math.inf, math.inf)


def describe(name, actual, expected, wrong, worst):
    """Says where a tensor is wrong: the worst element, and the span of all along each axis."""
    axes = ("batch", "head", "row") if "lse" in name else ("batch", "row", "head", "dim")
    axes = {"dbias": ("batch", "head", "row", "key"), "dsinks": ("head",)}.get(name, axes)
    if "product" in name:
        axes = ("outer batch", "batch", "row", "column")
    axes = axes[-actual.dim() :]
    index = []
    for size in reversed(actual.shape):
        worst, coordinate = divmod(worst, size)
        index.insert(0, coordinate)
    spans = []
    for number, axis in enumerate(axes):
        hits = wrong.movedim(number, 0)[..., None].flatten(1).any(1).nonzero().flatten().tolist()
        spans.append(f"{axis} {hits[0]}..{hits[-1]} ({len(hits)} of {actual.shape[number]})")
    place = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=True))
    return (
        f"{name} {list(actual.shape)} {actual.dtype} at {place}: "
        f"got {actual[tuple(index)].item():.7g}, expected {expected[tuple(index)].item():.7g}. "
        f"{int(wrong.sum())} elements are wrong and {int(actual.isnan().sum())} are NaN, in "
        + ", ".join(spans)
    )


def fault(name, actual, exact, allowed):
    """What is wrong with `actual`, or None."""
    assert actual.shape == exact.shape, f"{name} is {list(actual.shape)}, not {list(exact.shape)}"
    if actual.numel() == 0:
        return None
    error = errors(actual, exact)
    wrong = error > allowed
    if not wrong.any():
        return None
    worst = int(error.masked_fill(~wrong, 0).argmax())
    limit = (torch.zeros_like(error) + allowed).flatten()[worst]
    where = describe(name, actual, exact, wrong, worst)
    return f"error {error.flatten()[worst]:.3g} > {limit:.3g} in {where}"


def assert_within(name, actual, exact, allowed):
    __tracebackhide__ = True
    if message := fault(name, actual, exact.detach().double(), allowed):
        raise AssertionError(message)


def assert_equal(name, actual, expected):
    __tracebackhide__ = True
    assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}, not {expected.dtype}"
    assert_within(name, actual, expected, 0)


def assert_all(name, actual, value):
    __tracebackhide__ = True
    assert_equal(name, actual, torch.full_like(actual, value))


def assert_rounded(name, actual, exact):
    """For a result that is a short formula in fp32, rounded once."""
    __tracebackhide__ = True
    assert_within(name, actual, exact, rounding_step(actual.dtype, largest_finite(exact.detach())))


class Expected:
    """The reference results of one problem, and the errors that the rule allows."""

    def __init__(self, q, k, v, dout=None, dlse=None, **options):
        for name in ("out_dtype", "deterministic"):
            options.pop(name, None)
        self.dtype = q.dtype
        self.exact = reference.attention(q, k, v, torch.float64, dout, dlse, **options)
        self.plain = reference.attention(q, k, v, q.dtype, dout, dlse, **options)
        self.uncancelled = lambda: reference.uncancelled_gradients(q, k, v, dout, dlse, **options)

    def fault(self, name, actual):
        exact = self.exact[name]
        # Where plain attention overflows it earns no allowance.
        plain_error = largest_finite(errors(self.plain[name], exact))
        allowed = (2 if name in ("out", "lse") else 3) * plain_error
        largest = largest_finite(exact)
        if name == "lse":
            # A logarithm: near 0 its error is the sum's relative error, and does not shrink.
            return fault(
                name, actual, exact, allowed + rounding_step(torch.float32, max(largest, 1))
            )
        message = fault(name, actual, exact, allowed + rounding_step(self.dtype, largest))
        if message and name in ("dq", "dk") and (sizes := self.uncancelled()[name]).any():
            each_row = sizes.amax(-1, keepdim=True).clamp(min=largest)
            return fault(name, actual, exact, allowed + rounding_step(self.dtype, each_row))
        return message

    def check(self, **results):
        """Checks any of out, lse and the gradients, and reports all that are wrong."""
        __tracebackhide__ = True
        messages = [self.fault(name, actual) for name, actual in results.items()]
        if any(messages):
            raise AssertionError("\n".join(filter(None, messages)))

    def check_gradients(self, gradients):
        __tracebackhide__ = True
        self.check(**dict(zip(GRADIENTS, gradients, strict=True)))
