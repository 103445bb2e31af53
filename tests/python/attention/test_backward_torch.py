"""Training under torch's compilers, autocast, checkpointing and CUDA graphs."""

import cases
import pytest
import torch
from accuracy import GRADIENTS, Expected, assert_equal
from cases import Case, each
from operators import forbid_dispatch, opcheck
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fulmen
from fulmen import _core

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def attend(q, k, v):
    return fulmen.attention(q, k, v, causal=True, deterministic=True)


def attend_in_halves(q, k, v, offset):
    options = {"causal": True, "out_dtype": torch.float32, "return_lse": True}
    half = k.shape[1] // 2
    first = fulmen.attention(q, k[:, :half], v[:, :half], q_offset=offset, **options)
    second = fulmen.attention(q, k[:, half:], v[:, half:], q_offset=offset - half, **options)
    return fulmen.merge_attention(*first, *second)


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def gradients_of(function, tensors, dout):
    inputs = leaves(tensors)
    return torch.autograd.grad(function(*inputs), inputs, dout)


def assert_same_gradients(actual, expected):
    __tracebackhide__ = True
    for name, *pair in zip(GRADIENTS, actual, expected, strict=True):
        assert_equal(name, *pair)


@pytest.fixture
def backward_calls(poison, monkeypatch):
    """The arguments of every call to the C++ backward pass."""
    calls, function = [], _core.attention_backward
    monkeypatch.setattr(_core, "attention_backward", lambda *a: (calls.append(a), function(*a)))
    return calls


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)]
)
def test_compiles_once_for_all_lengths_and_offsets(target, backend):
    compiled = torch.compile(attend_in_halves, fullgraph=True, dynamic=True, backend=backend)
    for step, (q_len, k_len, offset) in enumerate([(20, 50, 7), (140, 300, 99), (33, 90, -5)]):
        inputs = leaves(Case(q_len, k_len, batch=3, heads=4, kv_heads=2).build(target)[0])
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out, lse = compiled(*inputs, offset)
        dout, dlse = target.randn_like(inputs[0]).float(), target.randn_like(lse)
        expected = Expected(*inputs, dout, dlse, causal=True, q_offset=offset)
        expected.check(out=out, lse=lse)
        expected.check_gradients(torch.autograd.grad((out, lse), inputs, (dout, dlse)))


def test_attention_backward_compiles(cpu):
    inputs, options = cases.PACKED.build(cpu)
    out, lse = fulmen.attention(*inputs, return_lse=True, **options)
    arguments = (cpu.randn_like(out), *inputs, out, lse)
    options |= {"dlse": cpu.randn_like(lse), "out_dtype": torch.float32, "deterministic": True}
    compiled = torch.compile(fulmen.attention_backward, fullgraph=True, backend="aot_eager")
    expected = fulmen.attention_backward(*arguments, **options)
    assert_same_gradients(compiled(*arguments, **options), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_unused_lse_has_no_gradient_tensor(cpu, compiled, backward_calls):
    inputs, _ = cases.SMALL.build(cpu)
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    gradients_of(function, inputs, inputs[0])
    assert ["dlse" in tensors for tensors, *_ in backward_calls] == [False]


@pytest.mark.parametrize("enabled", [False, True])
def test_torchs_deterministic_mode_reaches_the_kernel(target, enabled, backward_calls):
    inputs, options = cases.SMALL.build(target)
    torch._C._set_deterministic_algorithms(enabled)
    try:
        target.gradients(*inputs, inputs[0], **options)
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert [scalars.get("deterministic", False) for _, scalars, _ in backward_calls] == [enabled]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, reentrant):
    tensors, _ = cases.SMALL.build(target)
    inputs, dout = leaves(tensors), target.randn_like(tensors[0])
    checkpoint(attend, *inputs, use_reentrant=reentrant).backward(dout)
    assert_same_gradients([x.grad for x in inputs], gradients_of(attend, tensors, dout))


def test_compiled_checkpointing_under_autocast(cpu):
    def block(*inputs):
        with torch.autocast("cpu"):
            return checkpoint(attend, *inputs, use_reentrant=False)

    inputs, _ = cases.SMALL.build(cpu, torch.float32)
    dout = inputs[0].bfloat16()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_same_gradients(gradients_of(compiled, inputs, dout), gradients_of(block, inputs, dout))


def test_autocast_gives_gradients_in_the_inputs_dtype(target):
    low, _ = cases.SMALL.build(target)
    inputs, dout = leaves(x.float() for x in low), target.randn_like(low[0])
    with torch.autocast(target.device, torch.bfloat16):
        out, lse = target.attention(*inputs, causal=True, deterministic=True, return_lse=True)
        explicit = target.attention_backward(
            dout, *inputs, out, lse, causal=True, deterministic=True
        )
    expected = target.gradients(*low, dout, causal=True, deterministic=True)
    assert_same_gradients(explicit, expected)
    assert_same_gradients(torch.autograd.grad(out, inputs, dout), [x.float() for x in expected])


def test_autocast_does_not_touch_the_backward_of_a_float32_forward(cpu):
    inputs = leaves(cases.SMALL.build(cpu, torch.float32)[0])
    out, dout = attend(*inputs), cpu.randn_like(inputs[0])
    with torch.autocast("cpu"):
        gradients = torch.autograd.grad(out, inputs, dout)
    assert_same_gradients(gradients, gradients_of(attend, inputs, dout))


@pytest.mark.gpu
@each("case", {"dense": Case(300, 400, causal=True), "packed": cases.PACKED})
@each("deterministic", {"default": False, "deterministic": True})
def test_a_cuda_graph_holds_a_training_step(target, case, deterministic):
    inputs, options = case.build(target)
    tensors = (*inputs, target.randn_like(inputs[0]))
    target.gradients(*tensors, deterministic=deterministic, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = target.gradients(*tensors, deterministic=deterministic, **options)
    for _ in range(2):
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        Expected(*tensors, **options).check_gradients(gradients)


def test_eager_training_skips_the_dispatcher(target, monkeypatch):
    inputs, _ = cases.SMALL.build(target)
    with torch.device(target.device):
        expected = gradients_of(attend, inputs, inputs[0])
    forbid_dispatch(monkeypatch)
    assert_same_gradients(gradients_of(attend, inputs, inputs[0]), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_that_have_no_memory_of_their_own(cpu):
    inputs, _ = cases.SMALL.build(cpu)
    expected = gradients_of(attend, inputs, inputs[0])
    _, pull_back = torch.func.vjp(attend, *inputs)
    with torch.no_grad():
        assert_same_gradients(pull_back(inputs[0]), expected)
    inputs = leaves(inputs)
    douts = inputs[0].detach().expand(2, -1, -1, -1, -1)
    batched = torch.autograd.grad(attend(*inputs), inputs, douts, is_grads_batched=True)
    assert_same_gradients([x[1] for x in batched], expected)


@each("case", {"dense": cases.SMALL.but(q_offset=30), "packed": Case((4, 9), (7, 9), scale=0.1)})
def test_opcheck(cpu, case):
    inputs, options = case.build(cpu)
    options["deterministic"] = True
    out, lse = fulmen.attention(*inputs, return_lse=True, **options)
    opcheck(fulmen.attention, *leaves(inputs), out_dtype=torch.float32, **options)
    opcheck(fulmen.attention_backward, cpu.randn_like(out), *inputs, out, lse, **options)
    partials = cases.partials(cpu, out.shape, torch.float32, torch.bfloat16)
    opcheck(fulmen.merge_attention, *leaves(partials))
    opcheck(torch.ops.fulmen.merge_attention_backward.default, out.float(), None, *partials)


@pytest.mark.gpu
def test_opcheck_on_the_gpu(target):
    opcheck(attend, *leaves(cases.SMALL.build(target)[0]))


def merged_with_itself(out):
    lse = out.new_zeros(out.shape[:-1]).mT
    return fulmen.merge_attention(out, lse, out, lse)[0]


FUNCTIONS = {"attention": lambda x: attend(x, x, x), "merge_attention": merged_with_itself}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_second_derivative_is_refused(cpu, name):
    x = cpu.randn(1, 5, 2, 8, dtype=torch.float32).requires_grad_()
    # The cube has a second derivative of its own, behind which a missing share could hide.
    loss = FUNCTIONS[name](x).sum() + x.pow(3).sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"fulmen.{name} has no second derivative"):
        torch.autograd.grad(gradient.sum(), x)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused(cpu, name):
    x = cpu.randn(1, 5, 2, 8, dtype=torch.float32)
    message = f"fulmen.{name} does not support forward-mode"
    with forward_ad.dual_level():
        FUNCTIONS[name](x)
        with pytest.raises(NotImplementedError, match=message):
            FUNCTIONS[name](forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match=message):
        torch.func.jvp(FUNCTIONS[name], (x,), (x,))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functional_gradients(cpu, name):
    def loss(x):
        return FUNCTIONS[name](x).square().sum()

    x = cpu.randn(1, 5, 2, 8, dtype=torch.float32)
    assert_equal("dx", torch.func.grad(loss)(x), gradients_of(loss, [x], None)[0])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda y: torch.func.grad(loss)(y).sum())(x)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(torch.func.grad(loss), (x,), (x,))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_for_each_sample(cpu):
    def loss(x):
        return attend(x, x, x).square().sum()

    x = cpu.randn(3, 5, 2, 8, dtype=torch.float32)
    each_sample = torch.vmap(torch.func.grad(loss))(x[:, None])
    assert_equal("dx", each_sample[:, 0], gradients_of(loss, [x], None)[0])


def test_a_gradient_known_to_be_zero(cpu):
    inputs = leaves(cases.SMALL.build(cpu)[0])
    for gradient in torch.autograd.grad(attend(*inputs).sgn().sum(), inputs):
        assert not gradient.any()


def test_offsets_changed_before_the_backward_pass_are_noticed(cpu):
    inputs, options = cases.PACKED.build(cpu)
    out = fulmen.attention(*leaves(inputs), **options)
    options["cu_seqlens_q"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
