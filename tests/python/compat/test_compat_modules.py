"""cuda_llm_ops, and the drop-ins under their originals' names."""

import importlib.metadata
import importlib.util
import sys
import types

import pytest
import torch
from accuracy import assert_equal, assert_rounded
from drop_ins import check_against

from fulmen import compat
from fulmen.compat import cuda_llm_ops as ops

NAMES = ("flash_attn", "flash_attn.flash_attn_interface", "flash_attn.bert_padding", "cuda_llm_ops")


@pytest.mark.parametrize(
    ("arguments", "options"), [((), {}), ((0.3, True), {"scale": 0.3, "causal": True})]
)
def test_flash_attention(target, dtype, arguments, options):
    def call(*tensors):
        out = ops.flash_attention(*(x.transpose(1, 2) for x in tensors), *arguments)
        assert out.is_contiguous()
        return out.transpose(1, 2)

    check_against(options, call, *target.randn(3, 2, 4, 19, 32, dtype=dtype).transpose(2, 3))


def test_products(target):
    a, b = target.randn(33, 72, dtype=torch.float16), target.randn(72, 40, dtype=torch.float16)
    product = ops.tensor_core_gemm(a, b)
    assert product.dtype == torch.float32
    assert_rounded("product", product, a.double() @ b.double())
    a, b = (torch.randint_like(x, -128, 128, dtype=torch.int8) for x in (a, b))
    assert_equal("product", ops.tensor_core_gemm_int8(a, b), (a.double() @ b.double()).int())


def test_errors():
    x = torch.ones(2, 4, 4)
    with pytest.raises(ValueError, match=r"flash_attention: q is \[2, 4, 4\]"):
        ops.flash_attention(x, x, x)
    with pytest.raises(TypeError, match=r"a is torch\.float32; expected torch\.float16"):
        ops.tensor_core_gemm(x[0], x[0])
    with pytest.raises(ValueError, match=r"b is \[2, 4, 4\]; expected a matrix"):
        ops.tensor_core_gemm_int8(x[0].char(), x.char())


@pytest.fixture
def undo_install(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in NAMES:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield
    for name in NAMES:
        sys.modules.pop(name, None)


def test_install(undo_install):
    compat.install()
    compat.install()
    import cuda_llm_ops
    import flash_attn.bert_padding
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    assert (flash_attn, cuda_llm_ops) == (compat.flash_attn, ops)
    assert flash_attn.bert_padding.pad_input is compat.flash_attn.bert_padding.pad_input
    assert flash_attn_varlen_func is compat.flash_attn.flash_attn_varlen_func
    assert flash_attn.__version__.startswith("2.8.")
    assert importlib.util.find_spec("flash_attn") is not None
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    assert importlib.metadata.version("pytest") == pytest.__version__
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("flash_attn.layers")


def test_install_refuses_to_replace_a_module_in_use(undo_install):
    sys.modules["cuda_llm_ops"] = types.ModuleType("cuda_llm_ops")
    with pytest.raises(RuntimeError, match="another cuda_llm_ops has been imported"):
        compat.install()
    assert "flash_attn" not in sys.modules
