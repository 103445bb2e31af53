"""Attention inside torch's context parallelism, where each rank has a shard of the sequence.

torch turns it on by wrapping its own scaled_dot_product_attention, so a stand-in for that function
must notice the wrapper, or it would attend to the local shard alone. Keys and values are gathered
for each pass, and only their shards are kept in between.
"""

import inspect
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fulmen._torch.attention import attention, attention_backward, dropout_seed_on


class Sharding(NamedTuple):
    """How a sequence lies on the ranks."""

    group: Any
    balanced: bool
    """Of 2n chunks, rank r has r and 2n - 1 - r. Otherwise it has chunk r of n."""

    def chunks_of(self, rank: int) -> list[int]:
        return [rank, 2 * self.group.size() - 1 - rank] if self.balanced else [rank]

    def gather(self, shard: Tensor) -> Tensor:
        """The whole sequence, in order."""
        shard = shard.contiguous()
        shards = [torch.empty_like(shard) for _ in range(self.group.size())]
        dist.all_gather(shards, shard, self.group)
        chunks: dict[int, Tensor] = {}
        for rank, theirs in enumerate(shards):
            numbers = self.chunks_of(rank)
            chunks.update(zip(numbers, theirs.tensor_split(len(numbers), 1), strict=True))
        return torch.cat([chunks[number] for number in sorted(chunks)], 1)

    def reduce_scatter(self, whole: Tensor) -> Tensor:
        """This rank's shard of the sum over the ranks."""
        ranks = range(self.group.size())
        chunks = whole.tensor_split(len(ranks) * len(self.chunks_of(0)), 1)
        shards = [torch.cat([chunks[n] for n in self.chunks_of(rank)], 1) for rank in ranks]
        total = torch.empty_like(shards[0])
        dist.reduce_scatter(total, shards, group=self.group)
        return total


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def current_sharding(query: Tensor) -> Sharding | None:
    """None unless torch's function would take this query, [B, H, S, D], for a shard."""
    if is_dtensor(query):
        tensor: Any = query
        flash = torch.ops.aten._scaled_dot_product_flash_attention.default
        wrapper = tensor._op_dispatcher._custom_op_handlers.get(flash)
        if wrapper is None or not all(place.is_shard(2) for place in tensor.placements):
            return None
        mesh = tensor.device_mesh
    else:
        wrapper = F.scaled_dot_product_attention
        if wrapper is torch._C._nn.scaled_dot_product_attention:
            return None
        if not getattr(wrapper, "__module__", "").startswith("torch.distributed."):
            return None
        mesh = inspect.getclosurevars(wrapper).nonlocals["device_mesh"]
    options = sys.modules[wrapper.__module__]._cp_options
    return Sharding(mesh.get_group(), options.enable_load_balance)


def sharded_attention(
    operation: str,
    sharding: Sharding,
    tensors: tuple[Tensor, Tensor, Tensor],
    causal: bool,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """This rank's queries against all ranks' keys. Takes and returns [B, H, S, D]."""
    q, k, v = tensors
    if is_dtensor(q):
        like: Any = q
        q, k, v = (type(like).to_local(x) for x in tensors)
        out = sharded_attention(operation, sharding, (q, k, v), causal, scale, dropout)
        whole: Tensor = type(like).from_local(out, like.device_mesh, like.placements)
        return whole
    sharding = sharding if causal else sharding._replace(balanced=False)  # Order doesn't matter.
    if any(x.dim() != 4 for x in tensors) or (
        causal and (q.shape[2] != k.shape[2] or (sharding.balanced and q.shape[2] % 2))
    ):
        raise ValueError(
            f"{operation}: in context_parallel, query is {list(q.shape)} and key {list(k.shape)}; "
            "expected [B, H, S, D]; when causal, one S for both, which load balancing must halve"
        )
    if torch.is_autocast_enabled(device := q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in tensors)
    options = {"causal": causal, "scale": scale, "dropout": dropout}
    rows: Tensor = _Sharded.apply(*(x.transpose(1, 2) for x in (q, k, v)), sharding, options)
    return rows.transpose(1, 2)


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, options: dict[str, Any]
    ) -> Tensor:
        numbers = sharding.chunks_of(sharding.group.rank())
        chunks = q.tensor_split(len(numbers), 1)
        ctx.sharding, ctx.options = sharding, []
        for number, chunk in zip(numbers, chunks, strict=True):
            seed = dropout_seed_on(q.device) if options["dropout"] else None
            place = {"q_offset": number * chunk.shape[1], "dropout_seed": seed}
            ctx.options.append(options | place)
        keys, values = sharding.gather(k), sharding.gather(v)
        results = [
            attention(chunk, keys, values, return_lse=True, **own)
            for chunk, own in zip(chunks, ctx.options, strict=True)
        ]
        out = torch.cat([part for part, _ in results], 1)
        ctx.save_for_backward(q, k, v, out, *(lse for _, lse in results))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *lses = ctx.saved_tensors
        keys, values = ctx.sharding.gather(k), ctx.sharding.gather(v)
        chunks = (x.tensor_split(len(lses), 1) for x in (dout, q, out))
        parts = [
            attention_backward(do, rows, keys, values, o, lse, out_dtype=torch.float32, **own)
            for do, rows, o, lse, own in zip(*chunks, lses, ctx.options, strict=True)
        ]
        dq, dk, dv = zip(*parts, strict=True)
        sums = (ctx.sharding.reduce_scatter(sum(x[1:], x[0])) for x in (dk, dv))
        return *(x.to(q.dtype) for x in (torch.cat(dq, 1), *sums)), None, None
