"""The gated delta rule as its recurrence in plain PyTorch, and the accuracy rule for it."""

from itertools import pairwise

import torch
from accuracy import errors, fault, largest_finite, rounding_step

import fulmen

INPUTS = ("q", "k", "v", "g", "beta")


def inputs(target, tokens, key_heads=2, heads=4, dim=32, value_dim=96, dtype=torch.bfloat16):
    """`tokens` is (B, S) or (T,). Heads forget over anything from one token to a thousand."""
    q, k = target.randn(2, *tokens, key_heads, dim, dtype=dtype)
    g, beta = target.randn(2, *tokens, heads, dtype=torch.float32)
    rates = torch.logspace(-3, 0, heads, device=target.device)
    return {
        "q": q,
        "k": k,
        "v": target.randn(*tokens, heads, value_dim, dtype=dtype),
        "g": -rates * torch.nn.functional.softplus(g),
        "beta": beta.sigmoid().to(dtype),
    }


def states(target, count, tensors):
    (heads, value_dim), dim = tensors["v"].shape[-2:], tensors["q"].shape[-1]
    return target.randn(count, heads, dim, value_dim, dtype=torch.float32)


def _steps(q, k, v, g, beta, state):
    outs = [v[:, :0]]
    for q_t, k_t, v_t, g_t, beta_t in zip(*[x.unbind(1) for x in (q, k, v, g, beta)], strict=True):
        state = state * g_t.exp()[..., None, None]
        update = beta_t[..., None] * (v_t - (state * k_t[..., None]).sum(-2))
        state = state + k_t[..., None] * update[..., None, :]
        outs.append((state * q_t[..., None]).sum(-2)[:, None])
    return torch.cat(outs, 1), state


def recurrence(
    q, k, v, g, beta, initial_state=None, scale=None, normalize_qk=False, cu_seqlens=None
):
    """(out, state), computed in the one dtype that all the tensors have."""
    if normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[-2] // x.shape[-2], -2) for x in (q, k))
    if initial_state is None:
        count = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
        initial_state = v.new_zeros(count, v.shape[-2], q.shape[-1], v.shape[-1])
    if cu_seqlens is None:
        return _steps(q, k, v, g, beta, initial_state)
    out, finals = torch.zeros_like(v), []
    for (begin, end), state in zip(pairwise(cu_seqlens.tolist()), initial_state, strict=True):
        out[None, begin:end], final = _steps(
            *[x[None, begin:end] for x in (q, k, v, g, beta)], state[None]
        )
        finals.append(final)
    return out, torch.cat(finals)


def results(function, tensors, incoming, dtype=None):
    """out, state and, with the gradients that come into those two, every tensor's gradient."""
    leaves = {name: x.detach().to(dtype or x.dtype) for name, x in tensors.items()}
    for leaf in leaves.values():
        leaf.requires_grad_(bool(incoming))
    found = dict(zip(("out", "state"), function(**leaves), strict=True))
    if incoming:
        loss = sum((x * y).sum() for x, y in zip(found.values(), incoming, strict=True))
        gradients = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
        found |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in found.items()}


def check_results(actual, tensors, incoming=(), **options):
    __tracebackhide__ = True
    dtype = tensors["q"].dtype
    exact, plain = (
        results(lambda **x: recurrence(**x, **options), tensors, incoming, precision)
        for precision in (torch.float64, dtype)
    )
    faults = []
    for name, result in actual.items():
        allowed = (3 if name[0] == "d" else 2) * largest_finite(errors(plain[name], exact[name]))
        allowed += rounding_step(dtype, largest_finite(exact[name]))
        faults.append(fault(name, result, exact[name], allowed))
    assert not any(faults), "\n".join(filter(None, faults))


def check(target, tensors, backward=True, batch_invariant=False, **options):
    """Runs the operator on `target`, and holds all that it gives to the rule."""
    __tracebackhide__ = True
    options.setdefault("normalize_qk", True)
    count = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else len(tensors["q"])
    incoming = (target.randn_like(tensors["v"]), states(target, count, tensors)) if backward else ()
    own = {"return_state": True, "batch_invariant": batch_invariant, "backend": target.backend}
    actual = results(lambda **x: fulmen.gated_delta_rule(**x, **own, **options), tensors, incoming)
    assert (actual["out"].dtype, actual["state"].dtype) == (tensors["v"].dtype, torch.float32)
    check_results(actual, tensors, incoming, **options)
    return actual
