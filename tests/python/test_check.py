"""`fulmen check` passes right kernels, and catches wrong ones."""

import argparse
import math

import pytest
import torch

import fulmen
from fulmen.bench.records import Result, Row
from fulmen.check import command, trials
from fulmen.check.rule import Trial, share_of_allowance


def check(monkeypatch, *names):
    """The last trial of these families, in their first dtypes."""
    families = {name: trials.FAMILIES[name] for name in names}
    cut = {name: trials.Family(x.dtypes[:1], x.trials[-1:]) for name, x in families.items()}
    monkeypatch.setattr(trials, "FAMILIES", cut)
    parser = argparse.ArgumentParser()
    command.add_check(parser)
    args = parser.parse_args(["--device", "cpu"])
    return args.run(args)


def test_every_family_passes(monkeypatch, capsys):
    count = len(trials.FAMILIES)
    assert check(monkeypatch, *trials.FAMILIES) == 0
    assert capsys.readouterr().out.count(" ok 0.") == count


@pytest.mark.parametrize("value", [1.0, math.nan])
@pytest.mark.parametrize(
    ("function", "family"),
    [("attention", "forward, fp32"), ("linear", "GEMM"), ("linear", "int8 weights")],
)
def test_one_wrong_row_fails_the_check(function, family, value, monkeypatch, capsys):
    right = getattr(fulmen, function)

    def wrong(*tensors, **options):
        out = right(*tensors, **options)
        out.flatten(0, -2)[-1] += value
        return out

    monkeypatch.setattr(fulmen, function, wrong)
    assert check(monkeypatch, family, "GEMM, 8 bits") == 1
    printed = capsys.readouterr().out
    assert (printed.count("WRONG"), printed.count(" ok ")) == (1, 1)


@pytest.mark.parametrize(
    ("message", "status", "shown"),
    [
        ("gemm: int8 is beyond the sm80 backend here; it needs sm_75", 0, "not on this GPU"),
        ("an illegal instruction", 1, "FAILED: ValueError: an illegal instruction"),
    ],
)
def test_only_a_documented_refusal_is_no_failure(message, status, shown, monkeypatch, capsys):
    def refuse(*_):
        raise ValueError(message)

    monkeypatch.setattr(fulmen, "gemm", refuse)
    assert check(monkeypatch, "GEMM, 8 bits") == status
    assert shown in capsys.readouterr().out


def test_a_result_may_have_twice_the_plain_error_and_a_gradient_three_times():
    def formula(dtype):
        return [torch.tensor([3.0 + (dtype == torch.bfloat16) / 4])] * 2

    def share(*errors):
        results = [torch.tensor([3.0 + error]) for error in errors]
        return share_of_allowance(Trial(results, formula, torch.bfloat16))

    step = 2**-6
    assert (share(0.5 + step, 0), share(0, 0.75 + step)) == (1, 1)


def test_a_timed_shape_gets_one_line():
    case = command.speed_cases("fp16", backward=False)[0]
    results = {
        name: Result(flops=1, samples=[t]) for name, t in (("fulmen", 1e-4), ("flash", 2e-4))
    }
    line = command.speed_line(Row(case.suite, "cuda", False, case.shape, results))
    assert (
        " ".join(line.split()) == "forward B=2 S=4096 H=16:4 D=128 fp16 causal 100.0 µs 2.00x FA2"
    )
