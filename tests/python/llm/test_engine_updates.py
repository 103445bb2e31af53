"""After an update, an engine has the bits of one that was loaded from the new weights."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import edit_json, edit_weights, greedy, random_model, save
from families import EXPERTS, MODELS, model_named
from quantized_checkpoints import (
    BLOCK_FP8,
    FORMATS,
    MOE,
    in_blocks,
    save_gpt_oss_in_mxfp4,
    written_by_compressed_tensors,
)
from safetensors.torch import load_file
from thread_ranks import two_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from updates import PROMPT, bits, fresh_bits, open_llm, trained

NORM = "model.norm.weight"


def on(target, pairs):
    return [(name, tensor.to(target.device)) for name, tensor in pairs]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder, the weights that a trainer has made of it, and their bits on the CPU."""
    model, root = random_model("llama"), tmp_path_factory.mktemp("llama")
    old, new = save(model, root / "old"), save(trained(model), root / "new")
    return old, model.state_dict(), fresh_bits(new, device="cpu")


@pytest.mark.parametrize("name", [*MODELS, *EXPERTS])
def test_every_family_takes_its_trainers_weights(llms_on_target, name, tmp_path):
    model = model_named(name)
    old = save(model, tmp_path / "old")
    expected = fresh_bits(new := save(trained(model), tmp_path / "new"))
    weights = on(llms_on_target, reversed(model.state_dict().items()))
    with open_llm(old) as llm:
        before = bits(llm)
        llm.update_weights(weights)
        assert bits(llm) == expected != before
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(model.named_parameters())  # Which has no buffers, and no tied head.
        assert bits(llm) == expected
        llm.update_weights(old)
        llm.sleep(1)
        llm.wake_up()
        assert bits(llm) == before
    with open_llm(new, load_format="dummy") as llm:
        llm.update_weights(weights)
        assert bits(llm) == expected


@pytest.mark.parametrize("format", [*FORMATS, "int4"])
@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss", "gpt2"])
def test_an_update_is_rounded_as_a_load_is(llms_on_target, name, format, tmp_path):
    sizes = {"n_embd": 128} if name == "gpt2" else {"hidden_size": 128, "intermediate_size": 128}
    model = model_named(name, **sizes, moe_intermediate_size=128)
    options = {"quantization": format, "dtype": "float16"}
    with open_llm(save(model, tmp_path / "old"), **options) as llm:
        llm.update_weights(on(llms_on_target, trained(model).named_parameters()))
        assert bits(llm) == fresh_bits(save(model, tmp_path / "new"), **options)


def save_block_fp8(root):
    def quantize(tensors):
        for name in [name for name in tensors if "_proj" in name and tensors[name].ndim == 2]:
            stored = in_blocks(tensors[name], exponents=True)[0]
            tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}

    edit_weights(save(model_named("deepseek-v3"), root), quantize)
    edit_json(root / "config.json", quantization_config=BLOCK_FP8)
    return (root,)


@pytest.mark.parametrize("write", [save_block_fp8, save_gpt_oss_in_mxfp4])
def test_a_quantised_checkpoint_takes_tensors_of_its_own_form(llms_on_target, write, tmp_path):
    old = write(tmp_path / "old")[0]
    new = shutil.copytree(old, tmp_path / "new")
    changed = {}

    def halve_scales(tensors):
        for name in [name for name in tensors if "_scale" in name]:
            tensors[name].view(torch.uint8).sub_(1)
            changed[name] = tensors[name]

    edit_weights(new, halve_scales)
    with open_llm(old) as llm:
        before = bits(llm)
        llm.update_weights(on(llms_on_target, changed.items()))
        assert bits(llm) == fresh_bits(new) != before
        stored = load_file(old / "model.safetensors")
        name = next(
            name for name in stored if "_scale" not in name and stored[name].element_size() == 1
        )
        with pytest.raises(TypeError, match=f"{name} has dtype bfloat16; .*quantization"):
            llm.update_weights({name: stored[name].bfloat16()})
        llm.update_weights(old)
        assert bits(llm) == before


def test_names_may_come_through_torch_s_wrappers(llama):
    folder, weights, expected = llama
    model = random_model("llama")
    model.load_state_dict(weights)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    wrapped = torch.compile(torch.nn.DataParallel(model))  # Its names are DDP's.
    with open_llm(folder, device="cpu") as llm:
        llm.update_weights(wrapped.named_parameters())
        assert bits(llm) == expected


def test_packed_integers_come_back_with_their_int64_shapes_beside_them(tmp_path):
    model = random_model("llama", hidden_size=128, intermediate_size=128)
    folder, _ = written_by_compressed_tensors(model, "W4A16_ASYM", tmp_path)
    stored = load_file(folder / "model.safetensors")
    with open_llm(folder) as llm:
        expected = bits(llm)
        for weights in (folder, stored, iter(stored.items())):
            llm.sleep(2)
            llm.update_weights(weights)
            llm.wake_up()
            assert bits(llm) == expected


@pytest.mark.parametrize(
    ("name", "unread"),
    [
        ("gpt2", "transformer.h.0.attn.bias"),
        ("llama2", "model.layers.1.self_attn.rotary_emb.inv_freq"),
        ("gemma4-e", "model.layers.5.self_attn.k_proj.weight"),
        ("deepseek-v3", "model.layers.2.eh_proj.weight"),
    ],
)
def test_random_weights_give_way_to_a_checkpoint_with_tensors_to_spare(name, unread, tmp_path):
    folder = save(model_named(name), tmp_path)
    edit_weights(folder, lambda tensors: tensors.update({unread: torch.ones(2, 2)}))
    with open_llm(folder, load_format="dummy") as llm:
        llm.update_weights(folder)
        assert bits(llm) == fresh_bits(folder)


def test_experts_that_were_stored_stacked_take_them_apart(llms_on_target, tmp_path):
    model = random_model("qwen3_moe", **MOE)
    old = save(model, tmp_path / "old", save_original_format=False)
    apart = load_file(save(trained(model), tmp_path / "new") / "model.safetensors")
    last = "model.layers.1.mlp.experts.2.up_proj.weight"
    assert last not in load_file(old / "model.safetensors")
    with open_llm(old) as llm:
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(on(llms_on_target, [pair for pair in apart.items() if pair[0] != last]))
        with pytest.raises(RuntimeError, match=r"lacks model\.layers\.1\.mlp\.experts\.gate_up"):
            bits(llm)
        with pytest.raises(ValueError, match="has no place"):
            llm.update_weights({last.replace(".2.", ".3."): apart[last]})
        llm.update_weights({last: apart[last]})
        assert bits(llm) == fresh_bits(tmp_path / "new")


def test_a_tied_head_that_is_stored_too_follows_the_embeddings(llms_on_target, tmp_path):
    model = model_named("smollm2")
    table = model.model.embed_tokens.weight
    old = save(model, tmp_path / "old")
    edit_weights(old, lambda tensors: tensors.update({"lm_head.weight": table.detach().clone()}))
    with open_llm(old) as llm:
        llm.update_weights(trained(model).named_parameters())
        assert bits(llm) == fresh_bits(save(model, tmp_path / "new"))
        with pytest.raises(ValueError, match=r"lm_head\.weight differs from model\.embed_tokens"):
            llm.update_weights({"model.embed_tokens.weight": table, "lm_head.weight": -table})


def test_the_scales_of_an_fp8_cache_are_updated(llms_on_target, llama, tmp_path):
    scale = {"model.layers.0.self_attn.k_scale": torch.tensor(0.013)}
    new = shutil.copytree(llama[0], tmp_path / "new")
    edit_weights(new, lambda tensors: tensors.update(scale))
    with open_llm(llama[0], kv_cache_dtype="fp8") as llm:
        before = bits(llm)
        with pytest.raises(ValueError, match="expected a positive scale"):
            llm.update_weights({name: -value for name, value in scale.items()})
        with pytest.raises(RuntimeError, match=r"lacks model\.layers\.0\.self_attn\.k_scale"):
            bits(llm)
        llm.update_weights(on(llms_on_target, scale.items()))
        assert bits(llm) == fresh_bits(new, kv_cache_dtype="fp8") != before


def test_weights_come_one_by_one_in_any_layout_and_through_one_buffer(llama):
    old, weights, expected = llama
    with open_llm(old) as llm:
        for name, tensor in weights.items():
            llm.update_weights([(name, tensor.t().contiguous().t())])
        assert bits(llm) == expected
        llm.update_weights(old)
        buffer = torch.empty(max(tensor.numel() for tensor in weights.values()))
        llm.update_weights((k, buffer[: v.numel()].view_as(v).copy_(v)) for k, v in weights.items())
        assert bits(llm) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("form", [list, iter])
def test_an_update_waits_for_torchs_stream(llms_on_target, llama, form):
    old, weights, _ = llama
    sources = {name: tensor.cuda() for name, tensor in weights.items()}
    late = {name: torch.zeros_like(tensor) for name, tensor in sources.items()}
    with open_llm(old) as llm, open_llm(old) as other:
        other.update_weights(weights)
        bits(llm)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            torch._foreach_copy_(list(late.values()), list(sources.values()))
            llm.update_weights(form(late.items()))
            torch._foreach_zero_(list(late.values()))
        assert bits(llm) == bits(other)


@pytest.mark.parametrize(
    ("wrong", "kind", "message"),
    [
        (("model.norm.wieght", torch.ones(48)), ValueError, "wieght has no place in the model"),
        (("model.layers.2.mlp.up_proj.weight", torch.ones(72, 48)), ValueError, "has no place"),
        ((NORM, torch.ones(47)), ValueError, r"has shape \[47\]; expected \[48\]"),
        ((NORM, torch.ones(1, 48)), ValueError, r"has shape \[1, 48\]; expected \[48\]"),
        ((NORM, torch.ones(48).int()), TypeError, "has dtype int32; expected float32"),
        ((NORM, torch.ones(48).double()), TypeError, "has dtype float64"),
        ((NORM, torch.ones(48, device="meta")), ValueError, "meta device"),
        ((NORM, [1.0] * 48), TypeError, "is a list; expected a torch.Tensor"),
        (torch.ones(2), TypeError, r"has a Tensor; expected \(name, tensor\) pairs"),
    ],
)
def test_a_fault_leaves_the_old_weights_or_no_answer(llama, wrong, kind, message):
    old, weights, expected = llama
    with open_llm(old) as llm:
        before, pairs = bits(llm), [*list(weights.items())[:5], wrong]
        for given in (pairs, iter([wrong])):
            with pytest.raises(kind, match=message):
                llm.update_weights(given)
            assert bits(llm) == before
        with pytest.raises(kind, match=message):
            llm.update_weights(iter(pairs))
        llm.update_weights({NORM: weights[NORM]})
        with pytest.raises(RuntimeError, match=r"lacks 5 weights, such as model\.embed_tokens"):
            bits(llm)
        llm.update_weights(weights)
        assert bits(llm) == expected


def test_a_folder_of_another_model_leaves_the_old_weights(llama, tmp_path):
    with open_llm(llama[0]) as llm:
        before = bits(llm)
        with pytest.raises(ValueError, match=r"has neither model\.safetensors"):
            llm.update_weights(tmp_path)
        with pytest.raises(ValueError, match=r"down_proj\.weight has shape"):
            llm.update_weights(save(random_model("llama", intermediate_size=80), tmp_path))
        with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm\.weight is missing from"):
            llm.update_weights(save(trained(random_model("llama", num_hidden_layers=1)), tmp_path))
        assert bits(llm) == before


def test_no_request_sees_two_versions(llama):
    old, weights, expected = llama

    def meddling():
        for pair in weights.items():
            yield pair
            for call in (lambda: bits(llm), llm.sleep):
                with pytest.raises(RuntimeError, match="busy with update_weights"):
                    call()

    with open_llm(old) as llm:
        (whole,) = llm.generate([PROMPT], greedy(6))
        stream = llm.stream(PROMPT, greedy(6))
        next(stream)
        with pytest.raises(RuntimeError, match="update_weights came while 1 completions are open"):
            llm.update_weights(weights)
        completion = list(stream)[-1].completion
        assert (completion.token_ids, completion.cached_tokens > 0) == (whole.token_ids, True)
        llm.update_weights(meddling())
        assert llm.generate([PROMPT], greedy(1))[0].cached_tokens == 0
        llm.reset_prefix_cache()
        assert bits(llm) == expected


def test_threads_get_the_answers_of_one_version_or_an_error(llama):
    old, weights, expected = llama

    def attempt(call):
        try:
            return call()
        except RuntimeError:
            return None

    with open_llm(old, async_scheduling=True) as llm, ThreadPoolExecutor(2) as pool:
        before = bits(llm)
        calls = [lambda: llm.update_weights(iter(weights.items())), lambda: llm.update_weights(old)]
        calls = [call for update in calls for call in (update, *[lambda: bits(llm)] * 3)]
        answers = [each for each in pool.map(attempt, calls * 10) if each is not None]
        assert all(each in (before, expected) for each in [*answers, bits(llm)])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smollm2", {}),
        ("gpt2", {}),
        ("deepseek-v3", {}),
        ("gemma4-moe", {}),
        ("qwen3.5", {}),
        ("llama-d64", {"quantization": "nvfp4"}),
    ],
)
def test_two_ranks_shard_an_update_as_they_shard_a_load(name, options, tmp_path):
    model = model_named(name)
    old = save(model, tmp_path / "old")
    new = save(trained(copy.deepcopy(model)), tmp_path / "new")
    with two_ranks():
        expected = fresh_bits(new, **options)
    with two_ranks(), open_llm(old, **options) as llm:
        before = bits(llm)
        llm.sleep(2)
        llm.update_weights(trained(model).state_dict())
        llm.wake_up()
        assert bits(llm) == expected
        with pytest.raises(ValueError, match="has no place"):
            llm.update_weights(iter([*model.named_parameters(), ("other", torch.ones(1))]))
        llm.update_weights(old)
        llm.sleep(1)
        llm.wake_up()
        assert bits(llm) == before
