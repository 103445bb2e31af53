"""Runs each test that takes `target` on every backend, and with `dtype` in each of its dtypes.

A test marked `gpu` runs on the GPU backends only, and one that takes `cpu` on the CPU only. Code
that names no backend, such as the engine, gets the one that the GPU prefers; FULMEN_BACKEND=sm80
runs that, and everything else, on the older one alone. There, a test is skipped when it comes to a
call that needs what capabilities.py says the GPU lacks.
"""

import contextlib
import functools
import math
import os
import sys

import capabilities
import pytest
import torch
from target import Target

import fulmen
from fulmen import _core
from fulmen._torch import bridge, paged
from fulmen._torch.operation import OPERATIONS

# transformers would use these in its reference models, where they take neither float64 nor the CPU.
sys.modules.update(fla=None, causal_conv1d=None)

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
GPU_BACKENDS = ("sm80", "sm90")
FORCED = os.environ.get("FULMEN_BACKEND")
TARGETS = (
    [Target(FORCED, "cuda")]
    if FORCED in GPU_BACKENDS
    else [Target("cpu", "cpu"), *(Target(backend, "cuda") for backend in GPU_BACKENDS)]
)
LLM_DEFAULTS = fulmen.LLM.__init__.__kwdefaults__


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "heavy: takes gigabytes of memory or many seconds")
    config.addinivalue_line("filterwarnings", "ignore:.*is copied to padded workspace")
    config.addinivalue_line("filterwarnings", "ignore:.*are read byte by byte")
    config.addinivalue_line("filterwarnings", "ignore:.*is computed in float32")
    config.addinivalue_line("filterwarnings", "ignore:.*is read by a much slower SIMT kernel")


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    with_dtype = "dtype" in metafunc.fixturenames
    rows = []
    for target in TARGETS:
        if not target.on_gpu and metafunc.definition.get_closest_marker("gpu"):
            continue
        marks = [pytest.mark.gpu] if target.on_gpu else []
        if with_dtype:
            for dtype in DTYPES:
                name = f"{target.backend}-{str(dtype).removeprefix('torch.')}"
                rows.append(pytest.param(target, dtype, marks=marks, id=name))
        else:
            rows.append(pytest.param(target, marks=marks, id=target.backend))
    metafunc.parametrize(
        ["target", "dtype"] if with_dtype else ["target"], rows, indirect=["target"]
    )


@contextlib.contextmanager
def poisoned_allocations():
    """In deterministic mode torch fills new byte tensors with 0xFF, a NaN in every float dtype."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


@pytest.fixture
def poison(monkeypatch):
    """Fills every output and workspace with NaN before C++ gets it.

    The kernels don't take this for a request to be deterministic: Python has read the mode by now.
    """

    def poisoned(function, tensors, scalars, results):
        for output in (*results.values(), tensors.get("q_out")):
            if output is not None and output.is_floating_point():
                output.fill_(math.nan)
            elif output is not None and output.dtype in (torch.int8, torch.int32):
                output.fill_(torch.iinfo(output.dtype).min)
        with poisoned_allocations():
            function(tensors, scalars, results)

    for name in OPERATIONS.keys() & dir(_core):
        monkeypatch.setattr(_core, name, functools.partial(poisoned, getattr(_core, name)))


@pytest.fixture(scope="session")
def gpu_problem():
    """Why GPU tests can't run, or None."""
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    gpus = [info for info in fulmen.devices() if info.device == "cuda:0"]
    if not gpus:
        return f"this build has only the backends {fulmen.built_backends()}"
    return gpus[0].problem or None


def skip_without(needed):
    for capability in needed:
        if not capabilities.present_gpu().has(capability):
            pytest.skip(f"sm80 lacks {capability} here")


@pytest.fixture(autouse=True)
def skips_by_capability(gpu_problem, monkeypatch):
    if gpu_problem:
        return

    def before_call(operation, tensors, scalars):
        if capabilities.runs_on_sm80(tensors, scalars):
            skip_without(capabilities.needs(operation, tensors, scalars))

    capabilities.watch_calls(monkeypatch, before_call)
    if not capabilities.present_gpu().has("bfloat16"):
        load = fulmen.LLM.__init__

        def load_if_able(llm, *arguments, **options):
            if (LLM_DEFAULTS | options)["device"] != "cpu":
                skip_without(capabilities.engine_needs(options.get("dtype")))
            load(llm, *arguments, **options)

        monkeypatch.setattr(fulmen.LLM, "__init__", load_if_able)


@pytest.fixture
def cpu(poison):
    torch.manual_seed(0)
    return Target("cpu", "cpu")


@pytest.fixture
def target(request, poison):
    target = request.param
    if target.on_gpu and (problem := request.getfixturevalue("gpu_problem")):
        pytest.skip(f"{target.backend}: {problem}")
    if target.backend == "sm90" and not target.is_preferred:
        pytest.skip("sm90: this GPU or this build has only sm80")
    torch.manual_seed(0)
    yield target
    if target.on_gpu:
        torch.cuda.synchronize()  # A kernel's fault then fails the test that caused it.
        if request.node.get_closest_marker("heavy"):
            torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def llms_on_the_cpu(monkeypatch):
    """Most of the engine's tests expect fp32, so a GPU must be asked for."""
    monkeypatch.setitem(LLM_DEFAULTS, "device", "cpu")


@pytest.fixture
def llms_on_target(target, monkeypatch, llms_on_the_cpu):
    if not target.is_preferred:
        pytest.skip(f"the engine takes {target.backend} here only with FULMEN_BACKEND")
    monkeypatch.setitem(LLM_DEFAULTS, "device", target.device)
    return target


@pytest.fixture
def without_exchange_api():
    """Makes the binding work as it does under a torch that has no DLPack C interface."""
    assert not bridge.connect_torch(exchange_api=False)
    yield
    bridge.connect_torch()


@pytest.fixture
def fences(monkeypatch):
    """Puts a fence on both sides of every output and workspace; calling it checks them all."""
    width, pattern = 2**18, 0x5A
    buffers = []

    def fenced(allocate):
        def allocate_fenced(*arguments):
            if (like := allocate(*arguments)) is None:
                return None
            size = width + like.nbytes + width
            buffers.append(torch.full((size,), pattern, dtype=torch.uint8, device=like.device))
            inside = buffers[-1][width:-width].fill_(0xFF)
            return inside.view(like.dtype).view(like.shape)

        return allocate_fenced

    def check():
        assert buffers
        for buffer in buffers:
            size = len(buffer) - 2 * width
            assert (buffer[:width] == pattern).all(), f"written before a buffer of {size} bytes"
            assert (buffer[-width:] == pattern).all(), f"written after a buffer of {size} bytes"

    with monkeypatch.context() as patch:
        patch.setattr(bridge, "new_workspace", fenced(bridge.new_workspace))
        patch.setattr(paged, "new_like", fenced(paged.new_like))
        for results in (operation.results for operation in OPERATIONS.values()):
            for name, result in results.items():
                patch.setitem(results, name, result._replace(new=fenced(result.new)))
        bridge.connect_torch(exchange_api=False)
        yield check
    bridge.connect_torch()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
