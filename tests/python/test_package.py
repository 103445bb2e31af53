"""Importing fulmen, what it says of the machine, and what happens once in a process."""

import re

import pytest
from processes import run_python

import fulmen


def test_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", fulmen.__version__)


def test_the_cpu_is_always_there():
    assert fulmen.built_backends()[0] == "cpu"
    cpu = fulmen.devices()[0]
    assert (cpu.device, cpu.backend, cpu.problem) == ("cpu", "cpu", "")
    assert cpu.description


@pytest.mark.gpu
def test_the_gpu_is_listed(target):
    gpu = fulmen.devices()[1]
    assert (gpu.device, gpu.problem) == ("cuda:0", "")
    assert gpu.backend in (target.backend, "sm90")
    assert target.backend in fulmen.built_backends()


def test_names():
    assert set(fulmen.__all__) <= set(dir(fulmen))
    assert all(hasattr(fulmen, name) for name in fulmen.__all__)
    assert not hasattr(fulmen, "nonsense")


def test_importing_does_not_import_torch():
    run_python("""
        import sys, fulmen
        fulmen.devices(), fulmen.built_backends()
        assert "torch" not in sys.modules
    """)


def test_without_torch_attention_says_what_is_missing():
    run_python("""
        import sys
        sys.modules["torch"] = None
        import fulmen
        try:
            fulmen.attention
        except ModuleNotFoundError as error:
            assert "fulmen.attention needs PyTorch" in str(error), error
        else:
            raise AssertionError
    """)


def test_the_first_call_may_be_compiled():
    run_python("""
        import fulmen, torch

        @torch.compile(fullgraph=True, backend="aot_eager")
        def attend(q):
            return fulmen.attention(q, q, q, causal=True)

        q = torch.randn(1, 9, 2, 16)
        assert torch.equal(attend(q), fulmen.attention(q, q, q, causal=True))
    """)


@pytest.mark.gpu
@pytest.mark.heavy
def test_a_copy_warns_once_and_fulmen_check_reports_bad_values(target):
    run_python("""
        import os, warnings
        os.environ["FULMEN_CHECK"] = "1"
        import fulmen, torch

        q = torch.randn(1, 9, 2, 65, dtype=torch.float16, device="cuda")[..., 1:]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fulmen.attention(q, q, q)
            fulmen.attention(q, q, q)
        (warning,) = [warning for warning in caught if "copied" in str(warning.message)]
        assert str(warning.message).startswith("attention: q is copied"), warning
        assert warning.filename == "<string>", warning

        offsets = torch.tensor([0, 4, 10], dtype=torch.int32, device="cuda")
        try:
            fulmen.attention(q[0], q[0], q[0], cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        except ValueError as error:
            assert "cu_seqlens_q[2] is 10" in str(error), error
        else:
            raise AssertionError("FULMEN_CHECK let a bad offset pass")

        pool = torch.zeros(3, 4, 2, 64, dtype=torch.float16, device="cuda")
        cache = (pool, pool.clone(), offsets[None, :2], offsets[1:2] + 1)
        token = q[:, :1]
        for call in (fulmen.paged_attention, lambda *rest: fulmen.append_kv(token, *rest)):
            try:
                call(token, *cache)
            except ValueError as error:
                assert "page_table[0, 1] is 4" in str(error), error
            else:
                raise AssertionError("FULMEN_CHECK let a bad page pass")
    """)
