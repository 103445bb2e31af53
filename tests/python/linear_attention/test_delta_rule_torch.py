"""The gated delta rule among torch's features, and its errors."""

import pytest
import torch
from accuracy import assert_equal
from delta_rule import inputs, results, states
from operators import opcheck

import fulmen


@pytest.mark.parametrize("return_state", [False, True])
def test_opcheck(cpu, return_state):
    tensors = inputs(cpu, (5,), dtype=torch.float32)
    if return_state:
        tensors["initial_state"] = states(cpu, 2, tensors)
    leaves = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    options = {"cu_seqlens": cpu.ints([0, 2, 5]), "return_state": return_state}
    opcheck(fulmen.gated_delta_rule, **leaves, **options, normalize_qk=True)


def test_compiles_whole_with_dynamic_lengths(target):
    def function(**tensors):
        options = {"normalize_qk": True, "return_state": True, "backend": target.backend}
        return fulmen.gated_delta_rule(**tensors, **options)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (9, 70):
        tensors = {name: x.clone() for name, x in inputs(target, (3, length)).items()}
        incoming = target.randn_like(tensors["v"]), states(target, 3, tensors)
        eager = results(function, tensors, incoming)
        for name, result in results(compiled, tensors, incoming).items():
            assert_equal(name, result, eager[name])


def test_a_graph_follows_new_offsets(target):
    if not target.on_gpu:
        pytest.skip("graphs need a GPU")
    tensors, offsets = inputs(target, (200,)), target.ints([0, 100, 101, 200])
    options = {"cu_seqlens": offsets, "normalize_qk": True, "backend": target.backend}
    fulmen.gated_delta_rule(**tensors, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fulmen.gated_delta_rule(**tensors, **options)
    offsets.copy_(target.ints([0, 2, 150, 170]))
    graph.replay()
    assert_equal("out", out, fulmen.gated_delta_rule(**tensors, **options))


def test_autocast_leaves_the_gates_and_the_state_alone(cpu):
    tensors = inputs(cpu, (1, 9), dtype=torch.float32)
    options = {"initial_state": states(cpu, 1, tensors), "normalize_qk": True}
    with torch.autocast("cpu", torch.bfloat16):
        out = fulmen.gated_delta_rule(**tensors, **options)
    tensors |= {x: tensors[x].bfloat16() for x in "qkv"}
    assert_equal("out", out, fulmen.gated_delta_rule(**tensors, **options))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


PACKED = {"q": zeros(5, 2, 8), "k": zeros(5, 2, 8), "v": zeros(5, 4, 6), "g": zeros(5, 4)}
PACKED["beta"] = PACKED["g"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q has type NoneType"),
        (PACKED, ValueError, r"q has .*\[T, Hk, D\], with cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 5]).int()}, ValueError, r"q has .*\[T, Hk, D\]"),
        (PACKED | {"cu_seqlens": torch.tensor([0, 5])}, TypeError, "cu_seqlens has dtype int64"),
        (PACKED | {"cu_seqlens": torch.tensor([0, 6]).int()}, ValueError, r"cu_seqlens\[1\] is 6"),
        (PACKED | {"cu_seqlens": torch.zeros(0).int()}, ValueError, "cu_seqlens is empty"),
        ({"k": zeros(1, 5, 1, 8)}, ValueError, r"k has shape \[1, 5, 1, 8\]"),
        ({"v": zeros(1, 5, 3, 6)}, ValueError, "v has 3 heads; expected a positive multiple"),
        ({"v": zeros(1, 4, 4, 6)}, ValueError, "expected the tokens of q"),
        ({"v": zeros(1, 5, 4, 513)}, ValueError, "v has head dim 513; expected 1 to 512"),
        ({"v": zeros(1, 5, 4, 6).half()}, TypeError, "v has dtype float16"),
        ({"g": zeros(1, 5, 4, 8)}, ValueError, r"g has .*\[B, S, H\]"),
        ({"beta": zeros(1, 5, 2)}, ValueError, r"beta has shape \[1, 5, 2\]"),
        ({"initial_state": zeros(1, 4, 8, 6)}, TypeError, "initial_state has dtype bfloat16"),
        ({"initial_state": zeros(1, 4, 6, 8).float()}, ValueError, r"\[H, D, Dv\], for each of 1"),
        ({"scale": torch.inf}, ValueError, "scale is inf"),
        ({"return_state": 1}, TypeError, "return_state has type int"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {name: x[None] for name, x in PACKED.items()} | {"return_state": True}
    with pytest.raises(error, match=f"^gated_delta_rule: .*{message}"):
        fulmen.gated_delta_rule(**good | change)
