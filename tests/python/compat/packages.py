"""The programs that test_compat_packages.py runs, on the CPU. They change their process."""

import datetime
import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accuracy import Expected
from drop_ins import kernel_calls

import fulmen.compat


def diffusers():
    from diffusers import WanTransformer3DModel
    from diffusers.models import attention_dispatch

    fulmen.compat.install()  # After diffusers has found nothing.
    # diffusers has registered its wrapper for GPUs only.
    wrapper = attention_dispatch._wrapped_flash_attn_3
    wrapper.register_kernel("cpu", wrapper._init_fn)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 8, "num_layers": 1}
    model = WanTransformer3DModel(in_channels=4, text_dim=8, freq_dim=8, **sizes)
    inputs = (torch.randn(2, 4, 2, 4, 4), torch.tensor([3, 7]), torch.randn(2, 5, 8))
    expected = model(*inputs).sample
    for backend in ("flash", "flash_varlen", "_flash_3", "_flash_varlen_3"):
        model.set_attention_backend(backend)
        with kernel_calls() as calls:
            torch.testing.assert_close(model(*inputs).sample, expected)
        assert len(calls) == 2


def on_two_ranks(work, store):
    def rank(number):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        limit = datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{store}", limit, world_size=2, rank=number)
        torch.manual_seed(0)
        work(number)
        dist.barrier()

    # Forks share what has been imported.
    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(n,)) for n in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]


def check_shard(attend, rows, dtype=torch.float32, **options):
    """`attend` gets these rows of [1, 16, H, D], and must give those of the whole's results."""
    q, dout = torch.randn(2, 1, 16, 4, 32, dtype=dtype)
    k, v = torch.randn(2, 1, 16, 2, 32, dtype=dtype)
    leaves = [x[:, rows].requires_grad_() for x in (q, k, v)]
    with kernel_calls() as calls:
        out = attend(*leaves)
    assert calls
    results = (out, *torch.autograd.grad(out, leaves, dout[:, rows]))
    exact = Expected(q, k, v, dout, **options).exact
    for name, result in zip(("out", "dq", "dk", "dv"), results, strict=True):
        # The parts are rounded before they are merged, and so may their sum be.
        step = torch.finfo(dtype).eps * (2 if dtype == torch.bfloat16 else 8)
        allowed = step * float(exact[name].abs().max())
        torch.testing.assert_close(result.double(), exact[name][:, rows], atol=allowed, rtol=0)


def halves(rank):
    return list(range(8 * rank, 8 * rank + 8))


def zigzag(rank):
    return list(range(4, 12)) if rank else [0, 1, 2, 3, 12, 13, 14, 15]


def ring_flash_attn(store):
    fulmen.compat.install()
    from transformers import modeling_flash_attention_utils as utils

    # The package's adapter for transformers, unused here, imports this name from before 5.0.
    vars(utils).setdefault("is_flash_attn_greater_or_equal_2_10", lambda: True)
    vars(torch.jit).setdefault("script", lambda function: function)  # New torch has dropped it.
    import ring_flash_attn as ring

    def varlen(function):
        starts = torch.tensor([0, 8], dtype=torch.int32)
        return lambda q, k, v: function(q[0], k[0], v[0], starts, 8, causal=True)[None]

    def work(rank):
        check = partial(check_shard, dtype=torch.bfloat16, causal=True)
        check(ring.ring_flash_attn_func, halves(rank), causal=False)
        check(partial(ring.ring_flash_attn_func, causal=True), halves(rank))
        check(partial(ring.zigzag_ring_flash_attn_func, causal=True), zigzag(rank))
        check(partial(ring.stripe_flash_attn_func, causal=True), list(range(rank, 16, 2)))
        check(varlen(ring.ring_flash_attn_varlen_func), halves(rank))
        check(varlen(ring.zigzag_ring_flash_attn_varlen_func), zigzag(rank))

    on_two_ranks(work, store)


def context_parallel(store):
    from hf_models import build, delta_net_pair
    from torch.distributed.tensor import DTensor, Shard, experimental
    from torch.distributed.tensor.experimental._attention import _cp_options

    from fulmen.transformers import patch

    model = build("llama", "fulmen", num_hidden_layers=1)
    exact = patch(build("llama", "eager", num_hidden_layers=1), exact=True)
    recurrent = delta_net_pair("qwen3_5_text", "cpu")[1]

    def heads_first(function, **options):
        return lambda *x: function(*(y.transpose(1, 2) for y in x), **options).transpose(1, 2)

    def work(rank):
        mesh = dist.init_device_mesh("cpu", (2,))
        ours = fulmen.scaled_dot_product_attention
        causal = {"is_causal": True, "enable_gqa": True}

        def torchs_ring(q, k, v):
            shards = (DTensor.from_local(x, mesh, [Shard(2)]) for x in (q, k, v))
            operator = torch.ops.aten._scaled_dot_product_flash_attention
            return operator(*shards, is_causal=True)[0].to_local()

        for balanced in (True, False):
            _cp_options.enable_load_balance = balanced
            ids, positions = torch.randint(2, 50, (1, 16)), torch.arange(16)[None].clone()
            expected = model(ids).logits.detach()
            shard = {"buffers": [ids, positions], "buffer_seq_dims": [1, 1]}
            with experimental.context_parallel(mesh, **shard):
                rows = positions[0].tolist()
                assert rows == (zigzag if balanced else halves)(rank)
                check_shard(heads_first(ours, **causal), rows, causal=True)
                check_shard(heads_first(ours, scale=0.3, enable_gqa=True), rows, scale=0.3)
                logits = model(ids, position_ids=positions).logits
                torch.testing.assert_close(logits, expected[:, rows])
                with pytest.raises(ValueError, match="attn_mask came in context_parallel"):
                    ours(*torch.ones(3, 1, 1, 8, 8), torch.ones(8, 8))
                with pytest.raises(ValueError, match="a layer has padding"):
                    model(ids, attention_mask=torch.ones_like(ids))
                for other in (exact, recurrent):
                    with pytest.raises(ValueError, match="was called in context_parallel"):
                        other(ids)
                fulmen.register_flash_attention_impl()
                torch.nn.attention.activate_flash_attention_impl("fulmen")
                check_shard(heads_first(torchs_ring), rows, causal=True)
                torch.nn.attention.restore_flash_attention_impl()
        F.scaled_dot_product_attention = ours  # Then torch wraps Fulmen's, and gives it DTensors.
        with experimental.context_parallel(mesh, **shard):
            wrapped = heads_first(F.scaled_dot_product_attention, **causal)
            check_shard(wrapped, positions[0].tolist(), causal=True)

    on_two_ranks(work, store)


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](*sys.argv[2:])
    print("passed")
