"""`patch(model, exact=True)` against what the engine reports, bit for bit."""

import copy
import itertools

import pytest
import torch
from accuracy import assert_within, errors, largest_finite, rounding_step
from checkpoints import random_model, random_prompt, save
from families import EXPERTS, LAYER_TYPES, model_named, with_experts
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM

from fulmen import LLM, SamplingParams, token_logprobs
from fulmen.transformers import patch

RELATIVES = [
    "smollm2",
    "llama-biased",
    "llama-d64",
    "mistral",
    "ministral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen2-moe",
    "qwen3-unusual",
    "qwen3-d128",
    "qwen3-moe-unusual",
    "qwen3.5",
    "qwen3.5-d128",
    "qwen3.5-moe",
    "smollm3",
]
SHARED = random_prompt(40)
PROMPTS = [[*SHARED, 1], [7], random_prompt(16, 1), [*SHARED, 2, 3]]


def build(name, **changes):
    return with_experts(name, **changes) if name in EXPERTS else model_named(name, **changes)


def sample(folder, dtype, prompts=PROMPTS, temperature=1.0, **options):
    """Each whole sequence, and the log-probabilities of all its tokens but the first."""
    options = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 256} | options
    params = SamplingParams(
        temperature=temperature, seed=0, max_tokens=9, ignore_eos=True, logprobs=0
    )
    with LLM(folder, dtype=str(dtype)[6:], reproducible=True, **options) as llm:
        outputs = llm.generate(prompts[:-1], params) + llm.generate(prompts[-1:], params)
        stats = llm.stats()
    if "speculative_config" in options:
        assert 0 < stats.accepted_tokens < stats.draft_tokens
    return [(x.prompt_token_ids + x.token_ids, [y.logprob for y in x.logprobs]) for x in outputs]


def layouts(sequences, device):
    """The model's keywords, and for each sequence the places of its tokens in the flat batch."""
    ends = [0, *itertools.accumulate(map(len, sequences))]
    width = max(map(len, sequences)) + 3
    for side in ("left", "right", "holes"):
        ids, mask = torch.zeros(2, len(sequences), width, dtype=torch.long, device=device)
        for row, tokens in enumerate(sequences):
            order = torch.randperm(width) if side == "holes" else torch.arange(width)
            places = (order.flip(0) if side == "left" else order)[: len(tokens)].sort().values
            ids[row, places], mask[row, places] = torch.tensor(tokens, device=device), 1
        inputs = {"input_ids": ids, "attention_mask": mask}
        if side == "holes":
            inputs["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
        yield inputs, mask.flatten().nonzero()[:, 0].tensor_split(ends[1:-1])
    ids = torch.tensor([[*itertools.chain(*sequences)]], device=device)
    positions = torch.cat([torch.arange(len(x), device=device) for x in sequences])[None]
    places = torch.arange(ends[-1], device=device).tensor_split(ends[1:-1])
    yield {"input_ids": ids, "position_ids": positions}, places
    yield {"input_ids": ids, "cu_seq_lens_q": torch.tensor(ends, dtype=torch.int32)}, places


def check_bits(model, samples, temperature=1.0):
    for inputs, places in layouts([tokens for tokens, _ in samples], model.device):
        logits, ids = model(**inputs).logits.flatten(0, 1), inputs["input_ids"].flatten()
        for own, (_, reported) in zip(places, samples, strict=True):
            found = token_logprobs(logits[own[:-1]], ids[own[1:]], temperature=temperature)
            assert found[-len(reported) :].tolist() == reported


def check_model(target, model, dtype, folder):
    samples = sample(save(model.to(dtype), folder), dtype)
    check_bits(patch(model.to(target.device).train(), exact=True), samples)


@pytest.mark.parametrize("name", ["llama3", "qwen3", "qwen3-moe"])
def test_it_has_the_engines_bits_in_any_layout(llms_on_target, dtype, name, tmp_path):
    check_model(llms_on_target, build(name), dtype, tmp_path)


@pytest.mark.parametrize("name", RELATIVES)
def test_so_have_the_relatives(llms_on_target, name, tmp_path):
    check_model(llms_on_target, build(name), torch.bfloat16, tmp_path)


@pytest.mark.parametrize("name", ["llama3", "ministral", "mixtral", "phi3", "qwen3-moe", "smollm3"])
def test_window_settings_that_disagree_are_read_as_the_engine_reads_them(name, tmp_path):
    model = build(name, use_sliding_window=name == "qwen3-moe", **LAYER_TYPES).bfloat16()
    samples = sample(save(model, tmp_path), torch.bfloat16, device="cpu")
    check_bits(patch(model, exact=True), samples)


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen2-moe", "qwen3"])
def test_layer_types_that_the_engine_would_read_otherwise_are_refused(name):
    with pytest.raises(ValueError, match=r"layer_types has .*(Ministral|use_sliding_window)"):
        patch(build(name, use_sliding_window=False, **LAYER_TYPES), exact=True)


def test_long_sequences_and_sums_that_are_split(llms_on_target, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1280, "num_hidden_layers": 1}
    model = build("qwen3", max_position_embeddings=2048, **sizes).bfloat16()
    prompts = [random_prompt(1020), random_prompt(509, 1)]
    samples = sample(save(model, tmp_path), torch.bfloat16, prompts, max_num_batched_tokens=300)
    patch(model.to(llms_on_target.device), exact=True)
    for tokens, reported in samples:
        ids = torch.tensor([tokens], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=9).logits
        assert token_logprobs(logits, ids[:, -9:]).tolist() == [reported]


def test_drafts_change_nothing(llms_on_target, tmp_path):
    """The drafter is the model with a little noise, so some drafts are accepted and some not."""
    model, drafter = build("qwen3").bfloat16(), build("qwen3").bfloat16()
    drafter.lm_head.weight.data += 0.02 * torch.randn_like(drafter.lm_head.weight)
    drafts = {"method": "draft_model", "num_speculative_tokens": 3, "adaptive": False}
    drafts["model"] = str(save(drafter, tmp_path / "drafter"))
    options = {"speculative_config": drafts, "logprobs_mode": "processed_logprobs"}
    samples = sample(save(model, tmp_path / "model"), torch.bfloat16, **options)
    check_bits(patch(model.to(llms_on_target.device), exact=True), samples)


def test_a_loaded_model_stays_exact_as_its_mode_changes(llms_on_target, tmp_path):
    samples = sample(save(build("qwen3-moe").bfloat16(), tmp_path), torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).to(llms_on_target.device)
    patch(model, exact=True)
    for training in (True, False):
        check_bits(model.train(training), samples)


@pytest.mark.parametrize("temperature", [0.05, 0.7, 1, 1.3])
def test_processed_logprobs_at_a_temperature(llms_on_target, temperature, tmp_path):
    model = build("llama3").bfloat16()
    options = {"temperature": temperature, "logprobs_mode": "processed_logprobs"}
    samples = sample(save(model, tmp_path), torch.bfloat16, **options)
    check_bits(patch(model.to(llms_on_target.device), exact=True), samples, temperature)


@pytest.mark.parametrize("name", ["smollm2", "qwen3.5-moe"])
def test_float32_weights_under_autocast(llms_on_target, name, tmp_path):
    model = build(name)
    samples = sample(save(model, tmp_path), torch.bfloat16)
    patch(model.to(llms_on_target.device), exact=True)
    with torch.autocast(llms_on_target.device, torch.bfloat16):
        check_bits(model, samples)
        ids = torch.tensor([SHARED], device=model.device)
        model(ids, labels=ids).loss.backward()
    assert all(x.grad.dtype == torch.float32 and x.grad.any() for x in model.parameters())


def gradients(model, **inputs):
    ids = torch.tensor([SHARED[:20], SHARED[20:]], device=model.device)
    mask = torch.ones_like(ids)
    mask[1, 16:] = 0  # Less than any window: eager attention in float64 needs a key in each row.
    labels = ids.masked_fill(mask == 0, -100)
    output = model.train()(ids, attention_mask=mask, labels=labels, **inputs)
    output.loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    model.zero_grad()
    return found | {"logits": output.logits.detach()[mask == 1]}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, torch.bfloat16) for name in ("llama3", "qwen3", "qwen3-moe", "qwen3.5-moe")),
        *((x, torch.float32) for x in ("llama-biased", "phi3", "qwen3-moe-unusual", "qwen3.5-moe")),
        ("smollm3", torch.float16),
    ],
    ids=str,
)
def test_gradients_obey_the_accuracy_rule(llms_on_target, name, kind):
    """In 16 bits a near tie of the router's may go either way, so every expert is chosen."""
    model = (build if kind == torch.float32 else model_named)(name).to(kind)
    model.to(llms_on_target.device).set_attn_implementation("eager")
    model.config._experts_implementation = "eager"
    exact, plain = gradients(copy.deepcopy(model).double()), gradients(model)
    for key, found in gradients(patch(model, exact=True)).items():
        allowed = (2 if key == "logits" else 3) * largest_finite(errors(plain[key], exact[key]))
        step = rounding_step(kind, largest_finite(exact[key]))
        assert_within(key, found, exact[key], allowed + step)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    model = patch(build("qwen3-moe-unusual").bfloat16(), exact=True)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)


def test_frozen_weights_change_no_other_gradient():
    model = patch(build("qwen3.5-moe").bfloat16(), exact=True)
    expected = gradients(model)
    for weight in [*model.parameters()][::2]:
        weight.requires_grad_(False)
    for name, found in gradients(model).items():
        assert torch.equal(found, expected[name]), name


def test_the_models_other_outputs_remain():
    model, ids = build("qwen3-moe"), torch.tensor([SHARED])
    asked = {"labels": ids, "output_hidden_states": True, "output_router_logits": True}
    expected, found = model(ids, **asked), patch(model, exact=True)(ids, **asked)
    for name in ("loss", "aux_loss", "logits", "hidden_states", "router_logits"):
        torch.testing.assert_close(found[name], expected[name], rtol=1e-4, atol=1e-4)
    assert torch.equal(model(inputs_embeds=model.model.embed_tokens(ids)).logits, found.logits)
    assert torch.equal(model(ids, logits_to_keep=3).logits, found.logits[:, -3:])
    assert torch.equal(model.lm_head(found.hidden_states[-1][0, 5]), found.logits[0, 5])


def test_a_copy_has_its_own_weights_and_a_second_patch_changes_nothing():
    model, ids = patch(build("llama3"), exact=True), torch.tensor([SHARED])
    expected, twin = model(ids).logits, copy.deepcopy(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert torch.equal(patch(patch(twin), exact=True)(ids).logits, expected)


def test_modules_that_come_later_are_exact_too(cpu, tmp_path):
    model = patch(build("llama3").bfloat16(), exact=True)
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    model.model.layers[1] = build("llama3").bfloat16().model.layers[0]
    check_bits(model, sample(save(model, tmp_path), torch.bfloat16, device="cpu"))


def test_a_checkpoint_wrapper_still_runs_its_module_twice():
    model, calls = build("llama3"), []
    layer = model.model.layers[0]
    layer.mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    layer.mlp = checkpoint_wrapper(layer.mlp)
    gradients(patch(model, exact=True))
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", {}, "model_type is 'gpt2'; expected one of llama, "),
        ("granite", {}, "model_type is 'granite'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'; expected silu"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout is 0.1; expected 0"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "is 'dynamic'"),
    ],
)
def test_other_models_are_refused_and_left_as_they_were(family, settings, message):
    model, ids = random_model(family, **settings), torch.tensor([SHARED])
    expected = model(ids).logits
    with pytest.raises(ValueError, match=message):
        patch(model, exact=True)
    assert torch.equal(model(ids).logits, expected)


def test_an_adapter_is_refused_whenever_it_is_added():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["v_proj"])
    with pytest.raises(ValueError, match=r"v_proj is a peft.*merge any adapter"):
        patch(peft.get_peft_model(build("llama3"), settings), exact=True)
    model = peft.get_peft_model(patch(build("llama3"), exact=True), settings)
    with pytest.raises(ValueError, match="merge any adapter"):
        model(input_ids=torch.tensor([SHARED]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.lm_head.float(), "torch.float32 follows one in torch.bfloat16"),
        (lambda x: x.model.norm.float(), "torch.bfloat16 follows one in torch.float32"),
        (lambda x: setattr(x.lm_head, "forward", abs), "replaced the forward of a Linear"),
        (
            lambda x: x.model.layers[0].self_attn.v_proj.register_forward_hook(print),
            "v_proj of a LlamaAttention has a hook",
        ),
        (
            lambda x: prune.l1_unstructured(x.model.layers[0].mlp.up_proj, "weight", 0.5),
            "up_proj of a LlamaMLP has a hook",
        ),
        (
            lambda x: x.model.layers[1].register_forward_pre_hook(lambda _, x: x[0].bfloat16()),
            "cast the residual stream to torch.bfloat16",
        ),
    ],
)
def test_later_changes_that_would_alter_the_bits_are_refused(change, message):
    model = patch(build("llama3").bfloat16(), exact=True)
    change(model)
    with pytest.raises(ValueError, match=message):
        model(torch.tensor([SHARED]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 3, 3)}, r"is \[1, 1, 3, 3\]; expected \[1, 3\]"),
        ({"attention_mask": torch.zeros(1, 3)}, "no token but padding"),
        ({"position_ids": torch.tensor([[0, 1, 5]])}, "position_ids skip or repeat"),
        ({"position_ids": torch.tensor([[0, 1]])}, r"position_ids is \[1, 2\]"),
        ({"output_attentions": True}, "output_attentions is set"),
        ({"is_causal": False}, "is_causal is false"),
    ],
)
def test_inputs_that_the_engine_has_no_equal_of_are_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        patch(build("llama3"), exact=True)(torch.tensor([[1, 2, 3]]), **inputs)


def test_it_generates_only_without_a_cache():
    model, ids = build("llama3"), torch.tensor([SHARED])
    expected = model.generate(ids, max_new_tokens=3)
    patch(model, exact=True)
    assert torch.equal(model.generate(ids, max_new_tokens=3, use_cache=False), expected)
    with pytest.raises(ValueError, match=r"given a cache.*sample with fulmen.LLM"):
        model.generate(ids, max_new_tokens=3)
