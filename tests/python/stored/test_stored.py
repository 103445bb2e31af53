"""What users stored with a released version still opens, and means the same."""

from pathlib import Path

import pytest
import torch
from operators import Recorder
from processes import run_python
from torch.torch_version import TorchVersion
from write_files import FORMATS

import fulmen
from fulmen._torch import released

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/weights.pt"))
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


@each_release
@pytest.mark.parametrize("weights_only", [True, False])
def test_saved_weights_open(folder, weights_only):
    assert fulmen.QuantizedWeight.__module__ == "fulmen._quantized"
    saved = torch.load(folder / "weights.pt", weights_only=weights_only)
    assert [weight.format for weight, _ in saved.values()] == list(FORMATS)
    for weight, numbers in saved.values():
        assert type(weight) is fulmen.QuantizedWeight
        assert torch.equal(weight.dequantize(), numbers)
        assert torch.equal(fulmen.linear(torch.eye(32), weight), numbers.T)


@each_release
@pytest.mark.parametrize("weights_only", [True, False])
def test_a_saved_block_mask_opens(folder, weights_only):
    assert fulmen.BlockMask.__module__ == "fulmen._block_mask"
    mask, x = torch.load(folder / "mask.pt", weights_only=weights_only), torch.randn(1, 6, 2, 8)
    expected = fulmen.attention(x, x, x, causal=True)
    torch.testing.assert_close(fulmen.attention(x, x, x, mask=mask), expected)


@each_release
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_exported_programs_give_their_results(folder):
    results = torch.load(folder / "results.pt")
    if TorchVersion(torch.__version__) < results.pop("torch"):
        pytest.skip("torch can't load what a later torch exported")
    with Recorder() as recorder:
        for name, expected in results.items():
            program = torch.export.load(folder / f"{name}.pt2")
            actual = program.module()(*program.example_inputs[0])
            torch.testing.assert_close(list(actual), expected)
    if folder == RELEASES[-1]:
        called = {operator._opname for operator, _ in recorder.calls}
        assert called == {name for names in released.OPERATORS.values() for name in names}


def test_one_import_registers_every_operator_even_with_an_earlier_flop_counter():
    names = [name for names in released.OPERATORS.values() for name in names]
    run_python(
        "import torch.utils.flop_counter\n"
        "counter = torch.utils.flop_counter.FlopCounterMode()\n"
        "import fulmen.ops\n"
        f"for name in {names}: getattr(torch.ops.fulmen, name)\n"
        "assert torch.ops.fulmen.gemm in counter.flop_registry"
    )
