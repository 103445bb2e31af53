"""The forward pass under torch's compilers, modes and transforms."""

import cases
import pytest
import torch
from accuracy import assert_equal
from cases import Case, each
from operators import forbid_dispatch, forbid_result
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fulmen

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def attend(q, k, v):
    return fulmen.attention(q, k, v, causal=True)


def test_a_plain_call_skips_the_dispatcher_and_the_lse(target, monkeypatch):
    (q, k, v), options = cases.PACKED.build(target)
    forbid_dispatch(monkeypatch)
    forbid_result(monkeypatch, "attention", "lse")
    target.attention(q, k, v, **options)
    with torch.no_grad():
        assert not target.attention(torch.nn.Parameter(q), k, v, **options).requires_grad
    with torch.inference_mode():
        target.attention(q.clone(), k, v, **options)


def test_modes_see_the_operator(cpu):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    inputs, _ = cases.SMALL.build(cpu)
    for mode in (Functions(), Dispatches()):
        seen.clear()
        with mode:
            attend(*inputs)
        assert seen == [torch.ops.fulmen.attention.default]


def test_a_subclass_survives(cpu):
    class Tagged(torch.Tensor):
        pass

    (q, k, v), _ = cases.SMALL.build(cpu)
    assert type(attend(q, k.as_subclass(Tagged), v)) is Tagged


def test_the_profiler_sees_the_operator(cpu):
    inputs, _ = cases.SMALL.build(cpu)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attend(*inputs)
    assert "fulmen::attention" in [event.name for event in profile.events()]


def test_a_lazily_negated_tensor(cpu):
    (q, k, v), _ = cases.SMALL.build(cpu, torch.float32)
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert_equal("out", attend(q, k, negated), attend(q, k, -v))


def test_meta_and_fake_tensors(cpu):
    inputs, _ = cases.SMALL.build(cpu)
    options = {"return_lse": True, "out_dtype": torch.float32}
    real = fulmen.attention(*inputs, **options)
    meta = fulmen.attention(*(x.to("meta") for x in inputs), **options)
    with FakeTensorMode() as mode:
        fake = fulmen.attention(*map(mode.from_tensor, inputs), **options)
    for results in (meta, fake):
        for actual, expected in zip(results, real, strict=True):
            assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
            assert actual.dtype == expected.dtype


class Attend(torch.nn.Module):
    def forward(self, q, k, v):
        return attend(q, k, v)


TRACERS = {
    "make_fx": lambda inputs: make_fx(attend)(*inputs),
    "export": lambda inputs: torch.export.export(Attend(), inputs).module(),
    "functionalize": lambda _: torch.func.functionalize(attend),
}
if hasattr(torch.jit, "trace"):
    TRACERS["jit"] = lambda inputs: torch.jit.trace(attend, inputs)


@each("trace", TRACERS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers_record_the_call(cpu, trace):
    traced = trace(cases.SMALL.build(cpu)[0])
    inputs, _ = cases.SMALL.build(cpu)
    assert_equal("out", traced(*inputs), attend(*inputs))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(cpu):
    inputs, _ = cases.SMALL.build(cpu)
    mapped = torch.vmap(attend)(*(x[:, None] for x in inputs))
    assert_equal("out", mapped[:, 0], attend(*inputs))


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_the_inputs_only(target, low):
    (q, k, v), options = cases.PACKED.build(target, torch.float32)
    expected = target.attention(q.to(low), k.to(low), v.to(low), return_lse=True, **options)
    with torch.autocast(target.device, low):
        out, lse = target.attention(q, k.to(low), v, return_lse=True, **options)
        wide = target.attention(q, k, v, out_dtype=torch.float32, **options)
        merged, _ = fulmen.merge_attention(wide, lse, wide, lse)
    assert_equal("out", out, expected[0])
    assert_equal("lse", lse, expected[1])
    assert wide.dtype == merged.dtype == torch.float32


def test_compiles_once_for_all_lengths_and_offsets(target):
    def chunk(q, k, v, offset):
        return fulmen.attention(q, k, v, causal=True, window=(40, None), q_offset=offset)

    compiled = torch.compile(chunk, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, (q_len, k_len, offset) in enumerate([(20, 50, 7), (33, 150, 90), (140, 141, -5)]):
        inputs, _ = Case(q_len, k_len, heads=4).build(target)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out = compiled(*inputs, offset)
        assert_equal("out", out, chunk(*inputs, offset))


def test_compiled_options_may_change(cpu):
    compiled = torch.compile(fulmen.attention, fullgraph=True, backend="aot_eager")
    inputs, _ = cases.SMALL.build(cpu)
    for step in range(12):
        options = {"q_offset": step, "window": (step + 2, 0), "scale": 0.5 if step < 6 else 0.25}
        assert_equal("out", compiled(*inputs, **options), fulmen.attention(*inputs, **options))


def test_compiles_packed_sequences(cpu):
    compiled = torch.compile(fulmen.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for case in (cases.OPTIONS["packed_offset_for_each"], Case((4, 9), (7, 9), q_offset=(1, 2))):
        inputs, options = case.build(cpu)
        out, lse = compiled(*inputs, return_lse=True, **options)
        expected = fulmen.attention(*inputs, return_lse=True, **options)
        assert_equal("out", out, expected[0])
        assert_equal("lse", lse, expected[1])
