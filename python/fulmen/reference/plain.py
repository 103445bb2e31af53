"""Attention by its definition, in float64, with the whole matrix of scores in memory."""

import numpy as np

from fulmen.reference.arguments import Array, check_inputs, check_results


def _for_each_head(x: Array, heads: int) -> Array:
    """[B, S, Hk, D] as [B, H, S, D]."""
    return x.astype(np.float64).repeat(heads // x.shape[2], axis=2).swapaxes(1, 2)


def _scores(q: Array, k: Array, scale: float, causal: bool) -> Array:
    scores = scale * q @ k.swapaxes(2, 3)
    rows, keys = scores.shape[2:]
    return np.where(np.tri(rows, keys, keys - rows), scores, -np.inf) if causal else scores


def _probabilities(scores: Array, lse: Array) -> Array:
    """The softmax, or zeros in a row that sees no key."""
    probabilities: Array = np.exp(scores - np.where(lse == -np.inf, 0, lse)[..., None])
    return probabilities


def attention(
    q: Array, k: Array, v: Array, *, causal: bool = False, scale: float | None = None
) -> tuple[Array, Array]:
    """(out, lse), where out = softmax(scale·q·kᵀ)·v."""
    scale = check_inputs("reference.attention", q, k, v, scale)
    q, k, v = (_for_each_head(x, q.shape[2]) for x in (q, k, v))
    scores = _scores(q, k, scale, causal)
    lse = np.asarray(np.logaddexp.reduce(scores, axis=3))
    return (_probabilities(scores, lse) @ v).swapaxes(1, 2), lse


def attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> tuple[Array, Array, Array]:
    """(dq, dk, dv)."""
    scale = check_inputs("reference.attention_backward", q, k, v, scale)
    check_results("reference.attention_backward", q, dout, out, lse)
    batch, keys, kv_heads, dims = k.shape
    q, k, v, out, dout = (_for_each_head(x, q.shape[2]) for x in (q, k, v, out, dout))

    p = _probabilities(_scores(q, k, scale, causal), lse)
    dp = dout @ v.swapaxes(2, 3)
    ds = scale * p * (dp - (dout * out).sum(axis=3, keepdims=True))
    dq, dk, dv = (
        x.swapaxes(1, 2) for x in (ds @ k, ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ dout)
    )

    groups = (batch, keys, kv_heads, -1, dims)
    return dq, dk.reshape(groups).sum(axis=3), dv.reshape(groups).sum(axis=3)
