"""The paged operations under torch's compilers, modes and autograd."""

import pytest
import torch
from cases import each
from operators import forbid_dispatch, forbid_result, opcheck
from paged import (
    SMALL,
    SMALL_PACKED,
    Cache,
    assert_same_bits,
    check_append,
    check_attention,
    named_arguments,
)
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx

import fulmen

pytestmark = pytest.mark.usefixtures("fresh_compiler")

each_case = each("case", {"batched": SMALL, "packed_fp8": SMALL_PACKED.but(fp8=True)})


def step(k, v, k_pages, v_pages, page_table, lengths, options):
    """What one layer of a model does."""
    cache = (k_pages, v_pages, page_table, lengths)
    return fulmen.paged_attention(
        fulmen.append_kv(k, v, *cache, **options),
        *cache,
        cu_seqlens_q=options["cu_seqlens"],
        window=(30, 0),
        k_scale=options["k_scale"],
        v_scale=options["v_scale"],
    )


def assert_same_step(function, tokens, cache, options):
    __tracebackhide__ = True
    expected = cache.clone()
    assert_same_bits("out", function(*tokens, *cache, options), step(*tokens, *expected, options))
    assert_same_bits("k_pages", cache.k_pages, expected.k_pages)
    assert_same_bits("v_pages", cache.v_pages, expected.v_pages)


def test_a_plain_call_skips_the_dispatcher_and_the_lse(target, monkeypatch):
    forbid_dispatch(monkeypatch)
    forbid_result(monkeypatch, "paged_attention", "lse")
    tokens, cache, options = SMALL_PACKED.but(fp8=True).for_append(target, rotary_dim=8)
    step(*tokens, *cache, options)
    with torch.no_grad():
        assert not step(*map(torch.nn.Parameter, tokens), *cache, options).requires_grad
    with torch.inference_mode():
        step(*tokens, *cache.clone(), options)


@each_case
def test_autocast_casts_nothing(target, case):
    lowered = torch.autocast(target.device, torch.bfloat16)(step)
    assert_same_step(lowered, *case.for_append(target, torch.float16, rotary_dim=8))


@each_case
def test_without_the_exchange_api(target, case, without_exchange_api):
    tokens, cache, options = case.for_append(target, rotary_dim=8)
    check_append(target, *tokens, cache, **options)
    q, cache, options = case.for_attention(target)
    check_attention(target, q, cache, **options)


def test_meta_and_fake_tensors(cpu):
    (k, v), cache, options = SMALL.for_append(cpu)

    def results(convert):
        pages = list(map(convert, cache))
        q = fulmen.append_kv(convert(k), convert(v), *pages, q=convert(options["q"]))
        tensors = (q, *fulmen.paged_attention(q, *pages, return_lse=True))
        return [(x.shape, x.stride(), x.dtype) for x in tensors]

    expected = results(torch.clone)
    assert results(lambda x: x.to("meta")) == expected
    with FakeTensorMode() as mode:
        assert results(mode.from_tensor) == expected


@each("case", {"batched": SMALL, "packed": SMALL_PACKED.but(scales="each_head")})
def test_opcheck(cpu, case):
    tokens, cache, options = case.for_append(cpu, rotary_dim=8)
    cache = cache.with_pools(torch.nan_to_num)
    opcheck(step, *tokens, *cache, options | {"interleaved": True, "v_scale": 2.0})
    opcheck(fulmen.append_kv, *tokens, *cache, cu_seqlens=options["cu_seqlens"])


@each_case
@shape_config.patch(use_duck_shape=False)  # Or sizes that start out equal are tied together.
def test_compiles_once_for_all_batches(target, case):
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, lengths in enumerate([(20, 45, 70), (150, 33, 21, 90, 64)]):
        new = tuple(length // 3 for length in lengths) if case.fp8 else 6 + index
        problem = case.but(new=new, lengths=lengths).for_append(target, rotary_dim=14)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_step(compiled, *problem)


def test_compiles_with_both_pools_in_one_tensor_and_numbers_for_scales(target):
    def append(k, v, pool, page_table, lengths, scale):
        return fulmen.append_kv(k, v, pool[0], pool[1], page_table, lengths, k_scale=scale)

    compiled = torch.compile(append, fullgraph=True, backend="aot_eager")
    tokens, cache, _ = SMALL.for_append(target)
    actual, expected = (torch.stack(cache[:2]) for _ in range(2))
    for scale in (0.5, 0.25, 2):
        assert compiled(*tokens, actual, *cache[2:], scale) is None
        append(*tokens, expected, *cache[2:], scale)
        assert_same_bits("pool", actual, expected)


class Step(torch.nn.Module):
    def forward(self, *arguments):
        return step(*arguments)


TRACERS = {
    "make_fx": lambda inputs: make_fx(step)(*inputs),
    "export": lambda inputs: torch.export.export(Step(), inputs).module(),
}


@each("trace", TRACERS)
def test_tracers_record_both_calls(cpu, trace):
    case = SMALL_PACKED.but(fp8=True)
    tokens, cache, options = case.for_append(cpu, rotary_dim=8)
    assert_same_step(trace((*tokens, *cache, options)), *case.for_append(cpu, rotary_dim=8))


def test_autograd_notices_that_an_append_changed_a_pool(cpu):
    tokens, cache, _ = SMALL.for_append(cpu)
    weight = torch.ones((), requires_grad=True)
    product = weight * cache.v_pages
    fulmen.append_kv(*tokens, *cache)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


DIFFERENTIABLE = [
    *[("paged_attention", name) for name in ("q", *Cache._fields[:2], "k_scale")],
    *[("append_kv", name) for name in ("k", "v", "k_pages", "q", "cos", "v_scale")],
]


@pytest.mark.parametrize(("operation", "name"), DIFFERENTIABLE)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_gradient_is_refused(cpu, operation, name):
    arguments = named_arguments(cpu, operation)
    x = arguments[name].contiguous()

    def call(tensor):
        return getattr(fulmen, operation)(**arguments | {name: tensor}).sum()

    message = f"fulmen.{operation} has no gradient, but {name} "
    with pytest.raises(NotImplementedError, match=message + r"requires one.*torch\.no_grad"):
        call(x.clone().requires_grad_())
    with pytest.raises(NotImplementedError, match=message + "requires one"):
        torch.func.grad(call)(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=message + "has a forw"):
        call(forward_ad.make_dual(x, x))


def test_a_gradient_is_refused_when_compiled(cpu):
    compiled = torch.compile(fulmen.paged_attention, fullgraph=True, backend="aot_eager")
    arguments = named_arguments(cpu, "paged_attention")
    arguments["q"].requires_grad_()
    with pytest.raises(RuntimeError, match=r"fulmen\.paged_attention has no gradient"):
        compiled(**arguments)
    with torch.no_grad():
        assert_same_bits("out", compiled(**arguments), fulmen.paged_attention(**arguments))
