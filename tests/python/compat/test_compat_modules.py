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
from fulmen.compat import _install
from fulmen.compat import cuda_llm_ops as ops

PACKAGES = ("flash_attn", "flash_attn_3", "flash_attn_interface", "cuda_llm_ops")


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
    monkeypatch.setattr(compat.flash_attn, "__path__", list(compat.flash_attn.__path__))
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in PACKAGES:
            del sys.modules[name]
    monkeypatch.undo()
    _install._remind_transformers()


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
        importlib.import_module("flash_attn.modules")
    import flash_attn_interface
    from flash_attn.layers.rotary import apply_rotary
    from flash_attn.ops.triton import rotary

    assert flash_attn_interface is compat.flash_attn_3.flash_attn_interface
    assert apply_rotary is rotary.apply_rotary
    assert importlib.metadata.version("flash-attn-3").startswith("3.")


def test_bert_padding_has_einops_functions():
    einops = pytest.importorskip("einops")
    from fulmen.compat.flash_attn.bert_padding import rearrange

    assert rearrange is einops.rearrange


def test_the_originals_other_modules_stay_reachable(undo_install, tmp_path, monkeypatch):
    files = {
        "__init__.py": "import flash_attn_2_cuda",
        "losses/__init__.py": "",
        "losses/entropy.py": "from flash_attn.ops.triton.entropy import rotary",
        "ops/triton/entropy.py": "from flash_attn.ops.triton import rotary",
        "ops/triton/rotary.py": "import a_missing_triton",
    }
    for name, text in files.items():
        path = tmp_path / "flash_attn" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    compat.install()
    from flash_attn.losses.entropy import rotary

    assert rotary.__name__ == "fulmen.compat.flash_attn.ops.triton.rotary"


def test_transformers_finds_it_after_having_looked(undo_install):
    from transformers.utils import is_flash_attn_greater_or_equal as has_flash_attn

    if has_flash_attn("2.0"):
        pytest.skip("flash_attn is installed")
    compat.install()
    assert has_flash_attn("2.8")


def test_install_refuses_to_replace_a_module_in_use(undo_install):
    sys.modules["cuda_llm_ops"] = types.ModuleType("cuda_llm_ops")
    with pytest.raises(RuntimeError, match="another cuda_llm_ops has been imported"):
        compat.install()
    assert "flash_attn" not in sys.modules
