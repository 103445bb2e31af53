"""What `help()` says of the public functions is true."""

import doctest
import inspect
import math
import re

import pytest
import torch

import fulmen
from fulmen._torch.operation import OPERATIONS

FUNCTIONS = [name for name in fulmen.__all__ if name in OPERATIONS and name != "merge_attention"]
DTYPES = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "int8")


def arguments_in_help(name):
    """{argument: its description}"""
    section = inspect.getdoc(getattr(fulmen, name)).split("\nArgs:\n")[1].split("\n\n")[0]
    entries = re.split(r"^    (\w+): ", section, flags=re.MULTILINE)[1:]
    return {x: " ".join(text.split()) for x, text in zip(entries[::2], entries[1::2], strict=True)}


def call(name, target, dtype=torch.float32, dim=32, value_dim=32, **options):
    """A small call, whose main inputs have that dtype."""

    def numbers(*shape, dtype=dtype):
        count = torch.arange(math.prod(shape), device=target.device)
        return (count % 7 - 3).view(shape).to(dtype)

    q, v, lse = numbers(1, 3, 2, dim), numbers(1, 3, 2, value_dim), numbers(1, 2, 3).float()
    x, weights = numbers(3, 32), numbers(2, 32, 32)
    cache = q.clone(), v.clone(), target.ints([[0]]), target.ints([3])
    layer = weights, weights[..., :16]
    arguments = {
        "attention": (q, q, v),
        "attention_backward": (v, q, q, v, v, lse),
        "paged_attention": (q, *cache),
        "append_kv": (q, v, *cache),
        "gated_delta_rule": (q, q, v, -lse.mT.abs(), lse.mT.sigmoid()),
        "gemm": (x, weights[0].T),
        "linear": (x, weights[0]),
        "quantize": (weights, options.pop("format", "int8")),
        "grouped_gemm": (x, weights.mT, target.ints([1, 3])),
        "mixture_of_experts": (x, lse[0].T, *layer),
        "routed_experts": (x, target.ints([[0], [1], [0]]), lse[0, :1].T, *layer),
    }[name]
    options |= {"top_k": 1} if name == "mixture_of_experts" else {}
    options = ({} if name == "quantize" else {"backend": target.backend}) | options
    result = getattr(fulmen, name)(*arguments, **options)
    return cache[:2] if name == "append_kv" else result


@pytest.mark.parametrize("name", [x for x in fulmen.__all__ if callable(getattr(fulmen, x))])
def test_everything_has_help_whose_examples_run(name):
    public = getattr(fulmen, name)
    assert public.__doc__
    assert name not in OPERATIONS or ">>>" in public.__doc__
    torch.manual_seed(0)
    names = {"fulmen": fulmen, "torch": torch}
    examples = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, None)
    assert doctest.DocTestRunner().run(examples).failed == 0


@pytest.mark.parametrize("name", [*FUNCTIONS, "merge_attention"])
def test_it_lists_the_functions_own_arguments(name):
    assert list(arguments_in_help(name)) == list(
        inspect.signature(getattr(fulmen, name)).parameters
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_dtypes_that_it_names_are_those_that_work(target, name):
    described = arguments_in_help(name)
    named = re.findall(
        r"\w+", described["q" if name == "attention_backward" else next(iter(described))]
    )
    for dtype in DTYPES:
        if dtype in named:
            call(name, target, getattr(torch, dtype))
        else:
            with pytest.raises(TypeError):
                call(name, target, getattr(torch, dtype))


@pytest.mark.parametrize("name", ["attention", "paged_attention", "append_kv"])
def test_its_head_dims_are_the_limits(target, name):
    limits = re.findall(r"at most (\d+)", " ".join(arguments_in_help(name).values()))
    dim, value_dim = map(int, limits)
    call(name, target, torch.float16, dim, value_dim)
    for dims in ((dim + 1, value_dim), (dim, value_dim + 1)):
        with pytest.raises(ValueError, match="head dim"):
            call(name, target, torch.float16, *dims)


@pytest.mark.parametrize(
    ("name", "option"),
    [("quantize", "format"), ("gemm", "activation"), ("paged_attention", "backend")],
)
def test_its_names_are_those_that_the_error_lists(cpu, name, option):
    with pytest.raises(ValueError, match="expected") as error:
        call(name, cpu, **{option: "none"})
    allowed = set(re.findall(r'"(\w+)"', str(error.value))) - {"none", "auto"}
    assert set(re.findall(r'"(\w+)"', arguments_in_help(name)[option])) == allowed


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "quantize"])
def test_its_defaults_are_those_of_the_cpp_options(cpu, name):
    parameters = inspect.signature(getattr(fulmen, name)).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
    torch.testing.assert_close(call(name, cpu, **defaults), call(name, cpu), atol=0, rtol=0)


def test_unknown_and_missing_options_are_refused(cpu):
    with pytest.raises(
        TypeError, match=r"attention\(\) got an unexpected keyword argument 'casual'"
    ):
        call("attention", cpu, casual=True)
    with pytest.raises(TypeError, match="missing required keyword-only argument 'top_k'"):
        fulmen.mixture_of_experts(*torch.ones(4, 1, 1))
