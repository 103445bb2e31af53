"""Causal attention over a sequence that is split across processes.

    torchrun --standalone --nproc-per-node 2 examples/ring_attention.py

Each rank keeps its queries, while the keys and values travel round the ring. `q_offset` places
each visiting shard, and the partial results are merged in fp32. In the backward pass every shard's
dk and dv travel with it and come home complete.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import fulmen


def pass_on(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts sending to the next rank. The result waits for the previous rank's tensor."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks == 1:
        return lambda: tensor
    received = torch.empty_like(tensor)
    send = dist.P2POp(dist.isend, tensor, (rank + 1) % ranks)
    receive = dist.P2POp(dist.irecv, received, (rank - 1) % ranks)
    transfers = dist.batch_isend_irecv([send, receive])

    def wait() -> Tensor:
        for transfer in transfers:
            transfer.wait()
        return received

    return wait


def visiting_shards(k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Every rank's k and v, ours first, each with the position of our first query among its keys.

    The next shard is on its way while the caller works on this one.
    """
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shard = torch.stack([k, v])
    for step in range(ranks):
        arrival = pass_on(shard) if step + 1 < ranks else None
        owner = (rank - step) % ranks
        yield shard[0], shard[1], (rank - owner) * k.shape[1]
        if arrival:
            shard = arrival()


class RingAttention(torch.autograd.Function):
    """Takes this rank's rows of q, k and v. All ranks have equally many, in rank order."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = (
            fulmen.attention(
                q,
                keys,
                values,
                causal=True,
                q_offset=offset,
                out_dtype=torch.float32,
                return_lse=True,
            )
            for keys, values, offset in visiting_shards(k, v)
        )
        out, lse = next(parts)
        for part in parts:
            out, lse = fulmen.merge_attention(out, lse, *part)
        ctx.save_for_backward(q, k, v, out, lse)
        return out.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, lse = ctx.saved_tensors
        dq = torch.zeros_like(out)
        dkv = out.new_zeros((2, *k.shape))
        for keys, values, offset in visiting_shards(k, v):
            dq_share, *dkv_share = fulmen.attention_backward(
                dout,
                q,
                keys,
                values,
                out,
                lse,
                causal=True,
                q_offset=offset,
                out_dtype=torch.float32,
            )
            dq += dq_share
            dkv = pass_on(dkv + torch.stack(dkv_share))()
        return dq.to(q.dtype), dkv[0].to(k.dtype), dkv[1].to(v.dtype)


def output_and_gradients(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor
) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Compares ring attention with unsharded attention."
    )
    parser.add_argument("--length", type=int, default=1024, help="rows on each rank")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: a GPU each, if possible"
    )
    parser.add_argument("--init-method", default="env://", help="where the ranks meet")
    arguments = parser.parse_args()

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    enough_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    device = arguments.device or ("cuda" if enough_gpus else "cpu")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
    backend, dtype = ("nccl", torch.bfloat16) if device == "cuda" else ("gloo", torch.float32)
    dist.init_process_group(backend, arguments.init_method, rank=rank, world_size=ranks)

    # For the comparison, every rank draws the same whole sequence.
    torch.manual_seed(0)
    length = arguments.length
    whole = [torch.randn(1, ranks * length, heads, 64).to(device, dtype) for heads in (8, 2, 2, 8)]
    ours = slice(rank * length, (rank + 1) * length)
    actual = output_and_gradients(RingAttention.apply, *(x[:, ours] for x in whole))
    expected = output_and_gradients(lambda *qkv: fulmen.attention(*qkv, causal=True), *whole)

    errors = [
        f"{name}={(ring - plain[:, ours]).abs().max() / plain.abs().max():.1e}"
        for name, ring, plain in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True)
    ]
    print(f"rank {rank} differs from unsharded attention by", *errors)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
