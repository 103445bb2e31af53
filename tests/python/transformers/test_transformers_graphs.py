"""A forward pass is one graph, which serves other padding and packing too, and never waits."""

import pytest
import torch
from hf_models import Twins, build, with_gradients

MASKS = ([[0] * 3 + [1] * 9, [1] * 12], [[1, 0, 0] + [1] * 9, [1] * 7 + [0] * 5])
LENGTHS = ([7, 1, 4, 3, 9], [12, 2, 2, 2, 6])


def batches(target, kind):
    """Two of one shape."""
    for mask, lengths in zip(MASKS, LENGTHS, strict=True):
        inputs = {"input_ids": torch.randint(2, 50, (2, 12))}
        if "padded" in kind:
            inputs["attention_mask"] = torch.tensor(mask)
        if "packed" in kind:
            inputs["position_ids"] = torch.cat([torch.arange(n) for n in lengths]).view(2, 12)
        yield {name: x.to(target.device) for name, x in inputs.items()}


def assert_trains_alike(compiled, model, inputs):
    results = [with_gradients(x, x(**inputs).logits.flatten(0, 1)) for x in (compiled, model)]
    torch.testing.assert_close(*results, **tolerance(model))


def tolerance(model):
    """Both sides are Fulmen, through different kernels."""
    step = 8 * torch.finfo(model.dtype).eps
    return {"atol": 4 * step, "rtol": step}


@pytest.mark.parametrize(("family", "kind"), [("mistral", "packed"), ("llama", "plain")])
def test_a_whole_model_compiles(target, fresh_compiler, family, kind):
    model = Twins(target, family, num_hidden_layers=1, use_cache=False).ours
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs in batches(target, kind):
            assert_trains_alike(compiled, model, inputs)


def test_layers_compile_once_for_all(target, fresh_compiler):
    model, compiled = (
        build("llama", "fulmen", use_cache=False).to(target.device) for _ in range(2)
    )
    compiled.load_state_dict(model.state_dict())
    for number, layer in enumerate(compiled.model.layers):
        compiled.model.layers[number] = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs in batches(target, "padded packed"):
            assert_trains_alike(compiled, model, inputs)


@pytest.mark.parametrize(
    ("family", "kind"), [("bert", "padded"), ("mistral", "packed"), ("llama", "padded packed")]
)
def test_a_model_exports_for_any_length(target, family, kind):
    model = Twins(target, family, num_hidden_layers=1, use_cache=False).ours
    first, second = batches(target, kind)
    length = torch.export.Dim("length", min=2, max=300)
    shapes = {name: {1: length} for name in first}
    program = torch.export.export(model, (), first, dynamic_shapes=shapes, strict=False)
    assert "torch.ops.fulmen.attention" in program.graph_module.code
    shorter = {name: x[:, :9] for name, x in second.items()}
    results = (x(**shorter).logits for x in (program.module(), model))
    torch.testing.assert_close(*results, **tolerance(model))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "padded", "packed", "padded packed"])
def test_a_forward_pass_does_not_wait(target, kind):
    model = build("llama", "fulmen").to(target.device, torch.bfloat16)
    inputs = next(batches(target, kind))
    model(**inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = model(**inputs).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()
