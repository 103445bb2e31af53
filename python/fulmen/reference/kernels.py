"""FlashAttention-1 and -2 (Dao et al. 2022; Dao 2023) as Numba CUDA kernels.

A thread owns one row of a tile, and the tile that all threads read lies in shared memory. No kernel
stores the scores. Tensors are [B, S, H, D], and statistics [B, H, Sq]. Query i sees the keys up to
i + reach.
"""

import math
from typing import Any

from numba import cuda, float32

TILE = 16
MOST_DIMS = 256

Tensor = Any


@cuda.jit(device=True)
def load_tiles(tile_a: Tensor, a: Tensor, tile_b: Tensor, b: Tensor, first: int) -> int:
    """The block copies rows of two [S, D] matrices, from `first` on. Returns how many."""
    rows = min(TILE, a.shape[0] - first)
    cuda.syncthreads()  # Every thread is done with the tiles before.
    for row in range(rows):
        for d in range(cuda.threadIdx.x, a.shape[1], TILE):
            tile_a[row, d] = a[first + row, d]
            tile_b[row, d] = b[first + row, d]
    cuda.syncthreads()
    return rows


@cuda.jit(device=True)
def dot(a: Tensor, b: Tensor) -> Any:
    total = float32(0)
    for d in range(len(a)):
        total += a[d] * b[d]
    return total


@cuda.jit(device=True)
def absorb(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, top: float, total: float, acc: Tensor
) -> tuple[float, float]:
    """The online softmax: takes a tile into one row's sums, and returns its new top and total.

    `top` is the largest score so far, `total` is Σ exp(score - top), and `acc` is
    Σ exp(score - top)·value. When the top rises, both sums shrink to match.
    """
    scores = cuda.local.array(TILE, float32)
    new_top = top
    for j in range(len(keys)):
        scores[j] = scale * dot(query, keys[j])
        new_top = max(new_top, scores[j])
    shrink = math.exp(top - new_top)
    total *= shrink
    for d in range(len(query)):
        acc[d] *= shrink
    for j in range(len(keys)):
        p = math.exp(scores[j] - new_top)
        total += p
        for d in range(len(query)):
            acc[d] += p * values[j, d]
    return new_top, total


@cuda.jit
def flash1_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    reach: int,
    out: Tensor,
    top: Tensor,
    total: Tensor,
) -> None:
    """A block for each head. Keys are the outer loop, so each tile of them rewrites every output.

    `out` and `total` start at 0, and `top` at -inf.
    """
    b, h = divmod(cuda.blockIdx.x, q.shape[2])
    hk = h // (q.shape[2] // k.shape[2])
    keys = cuda.shared.array((TILE, MOST_DIMS), float32)
    values = cuda.shared.array((TILE, MOST_DIMS), float32)
    acc = cuda.local.array(MOST_DIMS, float32)

    for first in range(0, k.shape[1], TILE):
        count = load_tiles(keys, k[b, :, hk], values, v[b, :, hk], first)
        for i in range(cuda.threadIdx.x, q.shape[1], TILE):
            seen = min(count, i + reach + 1 - first)
            if seen <= 0:
                continue
            for d in range(q.shape[3]):
                acc[d] = out[b, i, h, d] * total[b, h, i]
            top[b, h, i], total[b, h, i] = absorb(
                q[b, i, h], keys[:seen], values, scale, top[b, h, i], total[b, h, i], acc
            )
            for d in range(q.shape[3]):
                out[b, i, h, d] = acc[d] / total[b, h, i]


@cuda.jit
def flash2_forward(
    q: Tensor, k: Tensor, v: Tensor, scale: float, reach: int, out: Tensor, lse: Tensor
) -> None:
    """A block for each tile of queries, whose sums stay with their threads until the end.

    `out` starts at 0 and `lse` at -inf, which is right for a row that sees no key.
    """
    b, h = divmod(cuda.blockIdx.x, q.shape[2])
    hk = h // (q.shape[2] // k.shape[2])
    i = cuda.blockIdx.y * TILE + cuda.threadIdx.x
    keys = cuda.shared.array((TILE, MOST_DIMS), float32)
    values = cuda.shared.array((TILE, MOST_DIMS), float32)
    acc = cuda.local.array(MOST_DIMS, float32)
    for d in range(q.shape[3]):
        acc[d] = 0
    top, total = -math.inf, 0.0

    end = min(k.shape[1], (cuda.blockIdx.y + 1) * TILE + reach)  # No row here sees later keys.
    for first in range(0, end, TILE):
        count = load_tiles(keys, k[b, :, hk], values, v[b, :, hk], first)
        seen = min(count, i + reach + 1 - first)
        if i < q.shape[1] and seen > 0:
            top, total = absorb(q[b, i, h], keys[:seen], values, scale, top, total, acc)

    if total > 0:
        for d in range(q.shape[3]):
            out[b, i, h, d] = acc[d] / total
        lse[b, h, i] = top + math.log(total)


@cuda.jit
def flash2_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    reach: int,
    dout: Tensor,
    lse: Tensor,
    delta: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    """A block for each tile of keys. The LSE gives each probability back from its score.

    `delta` is Σ dout·out for each query, and the gradients start at 0. A thread owns its key's dk
    and dv, but every thread adds to dq.
    """
    b, hk = divmod(cuda.blockIdx.x, k.shape[2])
    group = q.shape[2] // k.shape[2]
    j = cuda.blockIdx.y * TILE + cuda.threadIdx.x
    queries = cuda.shared.array((TILE, MOST_DIMS), float32)
    douts = cuda.shared.array((TILE, MOST_DIMS), float32)

    start = max(0, cuda.blockIdx.y * TILE - reach)  # No earlier query sees a key here.
    for h in range(hk * group, (hk + 1) * group):
        for first in range(start, q.shape[1], TILE):
            count = load_tiles(queries, q[b, :, h], douts, dout[b, :, h], first)
            for row in range(count):
                i = first + row
                if j >= k.shape[1] or j > i + reach:
                    continue
                p = math.exp(scale * dot(k[b, j, hk], queries[row]) - lse[b, h, i])
                ds = scale * p * (dot(v[b, j, hk], douts[row]) - delta[b, h, i])
                for d in range(q.shape[3]):
                    dv[b, j, hk, d] += p * douts[row, d]
                    dk[b, j, hk, d] += ds * queries[row, d]
                    cuda.atomic.add(dq, (b, i, h, d), ds * k[b, j, hk, d])
