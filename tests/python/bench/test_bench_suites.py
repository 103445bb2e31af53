"""The benchmark's shapes, their work, and how flags select among them."""

import argparse

import pytest

from fulmen.bench import command
from fulmen.bench.attention import suites
from fulmen.bench.attention.command import select_cases
from fulmen.bench.attention.inputs import copies_needed
from fulmen.bench.attention.shapes import SHAPE_EXAMPLE, Shape, parse_shape


def select(*flags, device="cuda"):
    parser = argparse.ArgumentParser()
    command.add_commands(parser)
    return select_cases(parser.parse_args(["attention", *flags]), device, threads=4)


def test_work_is_halved_when_causal_and_grows_by_two_and_a_half_backward():
    full = 4 * 3 * 8 * 100 * 100 * 64
    assert Shape((100,) * 3, 8, 2, 64).flops() == full
    assert Shape((100,) * 3, 8, 2, 64, causal=True).flops() == full / 2
    assert Shape((100,) * 3, 8, 2, 64).flops(backward=True) == full * 2.5


def test_packed_work_is_the_sum_over_sequences():
    assert Shape((10, 30), 2, 2, 8).flops() == 4 * 2 * 8 * (100 + 900)
    assert Shape((10, 30), 2, 2, 8).work_weighted_length() == (10 * 100 + 30 * 900) / 1000


def test_the_grid_is_the_standard_one():
    grid = suites.grid()
    assert len(set(grid)) == 42
    assert {(shape.batch * shape.length, shape.dtype) for shape in grid} == {(16384, "bf16")}
    assert {shape.heads * shape.head_dim for shape in grid if not shape.grouped} == {2048}
    grouped = {(s.heads_label, s.head_dim, s.causal) for s in grid if s.grouped}
    assert grouped == {("32:8", 128, True)}


def test_off_grid_shapes_are_off_the_grid():
    shapes = set(suites.off_grid())
    assert not shapes & set(suites.grid())
    assert {32, 96, 192} <= {shape.head_dim for shape in shapes}
    assert {1000, 3333} <= {shape.length for shape in shapes}
    assert "fp16" in {shape.dtype for shape in shapes}


@pytest.mark.parametrize("shape", suites.packed(), ids=str)
def test_a_packed_batch_is_compared_with_like_dense_work(shape):
    dense = shape.dense_equivalent()
    assert shape.length_label == "64-8192"
    assert not dense.packed
    assert dense.length == pytest.approx(shape.work_weighted_length(), abs=64)
    assert dense.flops() == pytest.approx(shape.flops(), rel=0.15)


def test_only_memory_bound_shapes_rotate_their_inputs():
    short, long = (parse_shape(f"b=8,s={s},h=16,d=128,causal", "bf16") for s in (512, 16384))
    assert copies_needed(short, "cuda") * short.input_bytes() > 256 * 2**20
    assert copies_needed(long, "cuda") == 1


def test_shapes_are_parsed():
    assert parse_shape(SHAPE_EXAMPLE, "bf16") == Shape((4096,) * 4, 32, 8, 128, True, "fp16")
    assert parse_shape("S=5 H=3 D=7", "fp32") == Shape((5,), 3, 3, 7, False, "fp32")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s=8,h=2,d=4,fp4", "unknown part 'fp4'"),
        ("s=0,h=2,d=4", "s must be a positive integer"),
        ("s=8,h=two,d=4", "h must be a positive integer"),
        ("s=8,h=4,hk=3,d=4", "hk=3 must divide h=4"),
        ("", "lacks s, h, d"),
    ],
)
def test_bad_shapes_are_explained(text, message):
    with pytest.raises(ValueError, match=message):
        parse_shape(text, "bf16")


def test_the_default_is_the_forward_grid_or_both_passes_on_the_cpu():
    assert {(case.suite, case.backward) for case in select()} == {("grid", False)}
    on_cpu = {(case.suite, case.backward) for case in select(device="cpu")}
    assert on_cpu == {("cpu", False), ("cpu", True)}


def test_filters_combine():
    cases = select("--head-dim", "64,256", "--length", "512", "--no-causal")
    assert [(c.shape.head_dim, c.shape.length, c.shape.causal) for c in cases] == [
        (64, 512, False),
        (256, 512, False),
    ]


def test_each_suite_gets_its_own_contenders_and_device():
    cases = select("--suite", "all", "--backward", "--peers", "cudnn")
    assert {case.suite: (case.device, *case.contenders) for case in cases} == {
        "grid": ("cuda", "fulmen", "cudnn", "deterministic"),
        "off-grid": ("cuda", "fulmen", "cudnn", "deterministic"),
        "random": ("cuda", "fulmen", "cudnn", "deterministic"),
        "models": ("cuda", "fulmen", "cudnn", "deterministic"),
        "packed": ("cuda", "fulmen", "dense"),
        "variants": ("cuda", "fulmen", "cudnn"),
        "variant-cost": ("cuda", "fulmen", "plain"),
        "host": ("cuda", "fulmen", "sdpa"),
        "cpu": ("cpu", "fulmen", "sdpa"),
    }


def test_a_variant_is_timed_only_in_the_passes_that_it_changes():
    forward, backward = (
        {case.shape.variant for case in select("--suite", "variants", flag)}
        for flag in ("--forward", "--backward")
    )
    assert (forward - backward, backward - forward) == ({"fp8"}, {"learned-bias"})


def test_fulmen_can_be_timed_alone():
    cases = select("--backward", "--peers", "none", "--no-deterministic")
    assert {case.contenders for case in cases} == {("fulmen",)}


def test_a_quick_run_compiles_nothing_unless_asked():
    assert select("--quick", "--backward")[0].contenders == (
        "fulmen",
        "cudnn",
        "flash",
        "efficient",
    )
    assert select("--quick", "--peers", "flex")[0].contenders == ("fulmen", "flex")
