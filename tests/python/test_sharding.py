"""DTensor arguments, FSDP2 and tensor parallelism, over ranks that meet through Gloo.

All checks share the test's own process and one more, as that takes seconds to start.
"""

import contextlib
import functools
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fulmen

RANKS = 2
R, P = Replicate(), Partial()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def compare(mesh, function, inputs, placements, result, *, talks=False):
    """The sharded call must have the placement `result`, and the whole call's value and gradients.

    Inputs that `placements` doesn't name stay plain tensors.
    """
    whole = {name: x.clone().requires_grad_() for name, x in inputs.items()}
    split = {name: x.clone().requires_grad_() for name, x in inputs.items()}
    for name, placement in placements.items():
        split[name] = distribute_tensor(inputs[name], mesh, [placement]).requires_grad_()
    with contextlib.nullcontext() if talks else CommDebugMode() as traffic:
        out = function(**split)
    assert talks or traffic.get_total_counts() == 0
    assert out.placements == (result,)
    expected = function(**whole)
    close(out.full_tensor(), expected)
    dout = torch.randn_like(expected)
    actual = torch.autograd.grad(out.full_tensor(), list(split.values()), dout)
    wanted = torch.autograd.grad(expected, list(whole.values()), dout)
    for got, gradient in zip(actual, wanted, strict=True):
        close(got.full_tensor() if isinstance(got, DTensor) else got, gradient)


def randn(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def qkv(kv_heads=2):
    return randn(q=(2, 12, 4, 8), k=(2, 20, kv_heads, 8), v=(2, 20, kv_heads, 6))


def check_attention(mesh):
    fixed = {"alibi_slopes": torch.rand(4), "mask": torch.rand(2, 1, 12, 20) < 0.8, "causal": True}

    def attend(**inputs):
        return fulmen.attention(**inputs, **fixed)

    inputs = qkv() | randn(bias=(4, 12, 20), sinks=(4,))
    for axis in (0, 2):
        compare(mesh, attend, inputs, dict.fromkeys("qkv", Shard(axis)), Shard(axis))
    compare(mesh, attend, qkv(1), {"q": Shard(2), "k": R, "v": R}, Shard(2))
    compare(mesh, attend, inputs, dict.fromkeys("qkv", Shard(3)), R, talks=True)
    for offset in (None, 3, torch.tensor([-2, 5], dtype=torch.int32)):
        fixed["q_offset"] = offset
        compare(mesh, attend, inputs, dict.fromkeys("qkv", Shard(1)), Shard(1), talks=True)
    fixed["mask"] = fulmen.BlockMask.from_mask_mod(lambda b, h, i, j: i + h > j, 1, 4, 12, 20)
    compare(mesh, attend, inputs, dict.fromkeys("qkv", Shard(2)), Shard(2))
    compare(mesh, attend, inputs, dict.fromkeys("qkv", Shard(1)), R, talks=True)


def check_heads_that_do_not_divide(mesh):
    inputs = randn(q=(1, 5, 6, 8), k=(1, 5, 3, 8), v=(1, 5, 3, 8))
    compare(mesh, fulmen.attention, inputs, dict.fromkeys("qkv", Shard(2)), R, talks=True)


def check_packed_and_merged(mesh):
    starts = torch.tensor([0, 3, 10], dtype=torch.int32)
    options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "return_lse": True}

    def attend(q, k, v):
        halves = fulmen.attention(q, k, v, **options), fulmen.attention(q, v, k, **options)
        return fulmen.merge_attention(*halves[0], *halves[1])[0]

    inputs = randn(q=(10, 4, 8), k=(10, 2, 8), v=(10, 2, 8))
    compare(mesh, attend, inputs, dict.fromkeys("qkv", Shard(1)), Shard(1))
    compare(mesh, attend, inputs, dict.fromkeys("qkv", Shard(0)), R, talks=True)


def check_the_explicit_backward_pass(mesh):
    inputs = list(qkv(1).values())
    out, lse = fulmen.attention(*inputs, causal=True, return_lse=True)
    expected = fulmen.attention_backward(out, *inputs, out, lse, causal=True)
    for axis in (0, 1, 2):
        dout = distribute_tensor(out, mesh, [Shard(axis)])
        actual = fulmen.attention_backward(dout, *inputs, out, lse, causal=True)
        close([x.full_tensor() for x in actual], list(expected))


def check_dropout(mesh):
    """Replicas agree though each rank draws a seed; shards differ though they are alike."""
    x = torch.randn(1, 9, 1, 8).expand(2, -1, -1, -1)
    replicated, sharded = (distribute_tensor(x, mesh, [placement]) for placement in (R, Shard(0)))
    torch.manual_seed(dist.get_rank())
    own = fulmen.attention(*[replicated] * 3, dropout=0.5).to_local()
    assert torch.equal(*DTensor.from_local(own[None], mesh, [Shard(0)]).full_tensor())
    assert not torch.equal(*fulmen.attention(*[sharded] * 3, dropout=0.5).full_tensor())


def check_a_paged_step(mesh):
    lists = torch.tensor([[2, 0]], dtype=torch.int32), torch.tensor([6], dtype=torch.int32)
    tensors = [torch.randn(1, 6, heads, 8) for heads in (4, 2, 2)] + [*torch.zeros(2, 3, 4, 2, 8)]
    options = {"k_scale": torch.tensor([0.5, 2.0])}

    def step(q, k, v, *pools):
        q = fulmen.append_kv(k, v, *pools, *lists, q=q, **options)
        return *fulmen.paged_attention(q, *pools, *lists, return_lse=True, **options), *pools

    expected = step(*map(torch.clone, tensors))
    for pools in (Shard(2), R):
        placements = [Shard(2)] * 3 + [pools] * 2
        split = [
            distribute_tensor(x.clone(), mesh, [y])
            for x, y in zip(tensors, placements, strict=True)
        ]
        close([x.full_tensor() for x in step(*split)], list(expected))


def check_linear(mesh):
    inputs = randn(x=(2, 6, 16), weight=(12, 16), bias=(12,), residual=(2, 6, 12))
    compare(mesh, fulmen.linear, inputs, {"weight": Shard(0), "bias": Shard(0)}, Shard(2))
    compare(mesh, fulmen.linear, inputs, {"x": Shard(2), "weight": Shard(1), "bias": R}, P)
    compare(mesh, fulmen.linear, inputs, {"x": Shard(1), "weight": R}, Shard(1))
    compare(mesh, fulmen.linear, inputs, {"x": Shard(1), "weight": Shard(0)}, Shard(2), talks=True)
    del inputs["residual"]
    for activation, placement in (("swiglu", Shard(0)), ("gelu", Shard(1))):

        def layer(activation=activation, **x):
            return fulmen.linear(**x, activation=activation)

        compare(mesh, layer, inputs, {"weight": placement}, R, talks=True)


def check_quantised_weights(mesh):
    x, weight = torch.randn(3, 64), torch.randn(8, 64)
    for format in ("int8", "mxfp4"):
        split = fulmen.quantize(distribute_tensor(weight, mesh, [Shard(0)]), format)
        out = fulmen.linear(x, split)
        assert out.placements == (Shard(1),)
        close(out.full_tensor(), fulmen.linear(x, fulmen.quantize(weight, format)))


def check_gemm_and_experts(mesh):
    def gemm(**x):
        return fulmen.gemm(**x, alpha=0.5, beta=2.0)

    def grouped(**x):
        return fulmen.grouped_gemm(**x, group_ends=torch.tensor([1, 5], dtype=torch.int32))

    def experts(**x):
        return fulmen.mixture_of_experts(**x, top_k=2)

    inputs = randn(a=(2, 6, 8), b=(8, 4), c=(6, 4))
    compare(mesh, gemm, inputs, {"a": Shard(0)}, Shard(0))
    compare(mesh, gemm, inputs, {"a": Shard(2), "b": Shard(0)}, P)
    inputs = randn(a=(6, 8), b=(2, 8, 4), bias=(2, 4))
    compare(mesh, grouped, inputs, {"b": Shard(2)}, Shard(1))
    compare(mesh, grouped, inputs, {"b": Shard(1)}, P)
    inputs = randn(x=(6, 8), router_logits=(6, 4), up=(4, 6, 8), down=(4, 8, 3))
    placements = {"x": Shard(0), "router_logits": Shard(0), "up": R, "down": Shard(0)}
    compare(mesh, experts, inputs, placements, Shard(0), talks=True)


def check_the_delta_rule_and_token_logprobs(mesh):
    def rule(g, beta, **x):
        return fulmen.gated_delta_rule(g=-g.abs(), beta=beta.sigmoid(), normalize_qk=True, **x)

    inputs = randn(q=(2, 6, 2, 8), k=(2, 6, 2, 8), v=(2, 6, 4, 3), g=(2, 6, 4), beta=(2, 6, 4))
    for axis in (0, 2):
        split = dict.fromkeys(inputs, Shard(axis))
        compare(mesh, rule, inputs | randn(initial_state=(2, 4, 8, 3)), split, Shard(axis))
    score = functools.partial(fulmen.token_logprobs, token_ids=torch.randint(10, (2, 6)))
    for axis in (0, 1):
        compare(mesh, score, randn(logits=(2, 6, 10)), {"logits": Shard(axis)}, Shard(axis))
    compare(mesh, score, randn(logits=(2, 6, 10)), {"logits": Shard(2)}, R, talks=True)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (4, 3, 4)).unbind(-2)
        heads = fulmen.attention(q, k, v, causal=True)
        return fulmen.linear(heads.flatten(2), self.out.weight, self.out.bias)


def check_models(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    blocks, x = [Block() for _ in range(3)], torch.randn(2, 7, 16)
    whole, sharded, parallel = blocks
    for block in blocks[1:]:
        block.load_state_dict(whole.state_dict())
    fully_shard(sharded, mesh=mesh)
    plan = {"qkv": ColwiseParallel(use_local_output=False), "out": RowwiseParallel()}
    parallelize_module(parallel, mesh, plan)
    whole(x).square().sum().backward()
    (RANKS * sharded(x.chunk(RANKS)[dist.get_rank()]).square().sum()).backward()
    parallel(x).full_tensor().square().sum().backward()
    for block in blocks[1:]:
        for ours, theirs in zip(block.parameters(), whole.parameters(), strict=True):
            close(ours.grad.full_tensor(), theirs.grad)


def check_a_compiled_graph(mesh):
    def layer(q, k, v, weight):
        return fulmen.linear(fulmen.attention(q, k, v, causal=True).flatten(2), weight)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def either(**x):
        return compiled(**x) if isinstance(x["q"], DTensor) else layer(**x)

    placements = dict.fromkeys("qkv", Shard(2)) | {"weight": Shard(1)}
    compare(mesh, either, qkv() | randn(weight=(5, 24)), placements, P, talks=True)


def run_rank(rank, meeting):
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    try:
        # The compiler comes first, as it must also cope with being the first to meet a DTensor.
        for name in sorted(name for name in globals() if name.startswith("check_")):
            torch.manual_seed(0)
            globals()[name](mesh)
    finally:
        dist.destroy_process_group()


def test_sharded_calls_give_the_whole_calls_results(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    other = subprocess.Popen([sys.executable, __file__, tmp_path / "meeting"])
    try:
        run_rank(0, tmp_path / "meeting")
        assert other.wait(600) == 0
    finally:
        other.kill()


if __name__ == "__main__":
    run_rank(1, sys.argv[1])
