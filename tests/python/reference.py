"""Plain PyTorch attention, which stores its scores: the truth in float64, the yardstick below."""

import math
from dataclasses import dataclass

import torch
from variants import Variant

# Scores held at once, which keeps the float64 reference small enough for many workers on one GPU.
MAX_SCORES = 2**25
# A row that gives one key more than this weight is sharply peaked: its dq and dk cancel.
SHARP_PEAK = 0.9


@dataclass(frozen=True)
class Piece:
    """One packed sequence, or some entries of a batch. Indexes tensors that have a batch axis."""

    batch: slice
    queries: slice
    keys: slice
    visible: torch.Tensor  # [b or 1, 1, Sq, Sk]
    sequences: slice
    offsets: torch.Tensor  # [b or 1]


def visible_keys(q_len, k_len, offsets, causal, window):
    position = torch.arange(q_len, device=offsets.device)[:, None] + offsets[:, None, None, None]
    ahead = torch.arange(k_len, device=offsets.device) - position
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if causal:
        visible &= ahead <= 0
    if window[0] is not None:
        visible &= ahead >= -window[0]
    if window[1] is not None:
        visible &= ahead <= window[1]
    return visible


def pieces(
    q,
    k,
    *,
    causal=False,
    window=(None, None),
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    q_offset=None,
    keyless=False,
):
    batch, q_rows, heads, _ = q.shape
    k_rows = k.shape[1]
    if cu_seqlens_q is None:
        step = max(MAX_SCORES // max(heads * q_rows * k_rows, 1), 1)
        spans = [(slice(b, b + step), 0, q_rows, 0, k_rows) for b in range(0, batch, step)]
    else:
        at_q, at_k = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
        spans = [
            (slice(b, b + 1), *at_q[b : b + 2], *at_k[b : b + 2]) for b in range(len(at_q) - 1)
        ]
    for sequences, q_begin, q_end, k_begin, k_end in spans:
        q_len, k_len = q_end - q_begin, k_end - k_begin
        if q_len == 0 or (k_len == 0 and not keyless):
            continue
        if isinstance(q_offset, torch.Tensor):
            offsets = q_offset[sequences].long()
        else:
            offset = k_len - q_len if q_offset is None else q_offset
            offsets = torch.full((1,), offset, device=q.device)
        yield Piece(
            sequences if cu_seqlens_q is None else slice(None),
            slice(q_begin, q_end),
            slice(k_begin, k_end),
            visible_keys(q_len, k_len, offsets, causal, window),
            sequences,
            offsets,
        )


def widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def matmul(a, b):
    """Sums in fp32 and rounds once, as torch's 16-bit products do, which are slow on most CPUs."""
    return (widen(a) @ widen(b)).to(a.dtype)


def heads_first(tensor, heads):
    """[b, S, Hk, D] -> [b, H, S, D]."""
    return tensor.transpose(1, 2).repeat_interleave(heads // tensor.shape[2], dim=1)


def softmax(q, k, scale, piece, variant):
    """The weights, [b, H, Sq, Sk], and the LSE."""
    scores = matmul(q.transpose(1, 2), heads_first(k, q.shape[2]).mT) * scale
    scores, visible = variant.change_scores(scores, piece)
    blind = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -math.inf).masked_fill(blind, 0)
    lse = widen(scores).logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    weights = scores.softmax(-1).masked_fill(blind, 0)[..., : k.shape[1]]
    return variant.drop(weights, piece), lse


def with_batch_axis(packed, *tensors):
    return [tensor[None] if packed and tensor is not None else tensor for tensor in tensors]


def attention(q, k, v, dtype, dout=None, dlse=None, *, scale=None, **options):
    """{"out", "lse"} computed in `dtype`, and the gradients as well when `dout` is given."""
    packed = q.dim() == 3
    q, k, v, dout, dlse = with_batch_axis(packed, q, k, v, dout, dlse)
    batch, rows, heads, dim = q.shape
    scale = dim**-0.5 if scale is None else scale
    variant = Variant.take_from(options, dtype)
    leaves = variant.leaves() if dout is not None else {}
    like = {} if dout is None else {"dq": q, "dk": k, "dv": v} | leaves
    results = {name: x.new_zeros(x.shape, dtype=dtype) for name, x in like.items()}
    results["out"] = q.new_zeros((batch, rows, heads, v.shape[-1]), dtype=dtype)
    results["lse"] = widen(results["out"].new_empty((batch, heads, rows))).fill_(-math.inf)

    for piece in pieces(q, k, keyless=variant.sinks is not None, **options):
        at_q, at_k = (piece.batch, piece.queries), (piece.batch, piece.keys)
        at_lse = (piece.batch, slice(None), piece.queries)
        inputs = [x.detach().to(dtype) for x in (q[at_q], k[at_k], v[at_k])]
        q_part, k_part, v_part = (x.requires_grad_(dout is not None) for x in inputs)
        weights, lse = softmax(q_part, k_part, scale, piece, variant)
        out = matmul(weights, heads_first(v_part, heads)).transpose(1, 2)
        results["out"][at_q], results["lse"][at_lse] = out.detach(), lse.detach()
        if dout is None:
            continue
        outputs, seeds = [out], [dout[at_q].to(dtype)]
        if dlse is not None:
            outputs.append(lse)
            seeds.append(dlse[at_lse].to(lse.dtype))
        gradients = torch.autograd.grad(outputs, [*inputs, *leaves.values()], seeds)
        results["dq"][at_q], results["dk"][at_k], results["dv"][at_k] = gradients[:3]
        for name, gradient in zip(leaves, gradients[3:], strict=True):
            results[name] += gradient
    return {name: x[0] if packed and name not in leaves else x for name, x in results.items()}


@torch.no_grad()
def uncancelled_gradients(q, k, v, dout, dlse=None, *, scale=None, **options):
    """The share of sharply peaked rows in {"dq", "dk"}, by the formula on absolute values."""
    packed = q.dim() == 3
    q, k, v, dout, dlse = with_batch_axis(packed, q, k, v, dout, dlse)
    heads, dim = q.shape[2:]
    scale = dim**-0.5 if scale is None else scale
    variant = Variant.take_from(options, torch.float64)
    dq, dk = (x.new_zeros(x.shape, dtype=torch.float64) for x in (q, k))
    for piece in pieces(q, k, **options):
        at_q, at_k = (piece.batch, piece.queries), (piece.batch, piece.keys)
        q_part, dout_part = q[at_q].double(), dout[at_q].double()
        k_part, v_part = k[at_k].double(), v[at_k].double()
        weights, _ = softmax(q_part, k_part, scale, piece, variant)
        weights *= weights.amax(-1, keepdim=True) > SHARP_PEAK
        dweights = dout_part.abs().transpose(1, 2) @ heads_first(v_part.abs(), heads).mT
        delta = (weights * dweights).sum(-1)
        if dlse is not None:
            delta += dlse[piece.batch, :, piece.queries].abs()
        dscores = abs(scale) * weights * (dweights + delta[..., None])
        dq[at_q] = (dscores @ heads_first(k_part.abs(), heads)).transpose(1, 2)
        for_each_head = dscores.mT @ q_part.abs().transpose(1, 2)
        dk[at_k] = for_each_head.unflatten(1, (k.shape[2], -1)).sum(2).transpose(1, 2)
    return {"dq": dq[0], "dk": dk[0]} if packed else {"dq": dq, "dk": dk}


def merge(out_a, lse_a, out_b, lse_b):
    """For rows where at least one side is finite."""
    lse = torch.logaddexp(lse_a, lse_b)
    weight_a, weight_b = ((side - lse).exp().mT[..., None] for side in (lse_a, lse_b))
    return weight_a * out_a + weight_b * out_b, lse
