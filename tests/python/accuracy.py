"""The accuracy rule.

Against a float64 reference, the largest error is at most twice that of plain PyTorch attention in
the same dtype (three times for gradients), plus one rounding step of that dtype at the result's
largest value. For fp32 that step is 2e-5 of the value. Only where dq and dk cancel does the largest
value come from their formula on absolute values.
"""

import math

import reference
import torch

GRADIENTS = ("dq", "dk", "dv")


def rounding_step(dtype, value):
    if dtype == torch.float32:
        return 2e-5 * value
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** math.floor(math.log2(max(value, info.smallest_normal)))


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
    axes = axes[-actual.dim() :]
    index = []
    for size in reversed(actual.shape):
        worst, coordinate = divmod(worst, size)
        index.insert(0, coordinate)
    spans = []
    for number, axis in enumerate(axes):
        hits = wrong.movedim(number, 0).flatten(1).any(1).nonzero().flatten().tolist()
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
    if (worst := float(error.max())) <= allowed:
        return None
    where = describe(name, actual, exact, error > allowed, int(error.argmax()))
    return f"error {worst:.3g} > {allowed:.3g} in {where}"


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
        self.uncancelled = lambda: reference.sizes_before_cancelling(q, k, v, dout, dlse, **options)

    def allowed(self, name, at_least=0.0):
        exact = self.exact[name]
        # Where plain attention overflows it earns no allowance.
        plain_error = largest_finite(errors(self.plain[name], exact))
        largest = max(largest_finite(exact), at_least)
        if name == "lse":
            # A logarithm: near 0 its error is the sum's relative error, and does not shrink.
            return 2 * plain_error + rounding_step(torch.float32, max(largest, 1))
        return (3 if name in GRADIENTS else 2) * plain_error + rounding_step(self.dtype, largest)

    def fault(self, name, actual):
        message = fault(name, actual, self.exact[name], self.allowed(name))
        if message and name in ("dq", "dk") and (sizes := self.uncancelled()):
            return fault(name, actual, self.exact[name], self.allowed(name, sizes[name]))
        return message

    def check(self, **results):
        """Checks any of out, lse, dq, dk and dv, and reports all that are wrong."""
        __tracebackhide__ = True
        messages = [self.fault(name, actual) for name, actual in results.items()]
        if any(messages):
            raise AssertionError("\n".join(filter(None, messages)))

    def check_gradients(self, gradients):
        __tracebackhide__ = True
        self.check(**dict(zip(GRADIENTS, gradients, strict=True)))
