"""attn_implementation="fulmen" and fulmen.transformers.patch, against eager attention."""

import copy
import importlib
from unittest import mock

import pytest
import torch
import transformers
from accuracy import Expected
from drop_ins import kernel_calls
from hf_models import FAMILIES, WITH_SCORE_OPTIONS, Twins, build, with_gradients

import fulmen.transformers
from fulmen.transformers import _forward

PLAIN = [name for name in FAMILIES if name not in (*WITH_SCORE_OPTIONS, "bert")]
PADDINGS = {
    "none": ["111111111111", "111111111111"],
    "left": ["000011111111", "111111111111"],
    "right": ["111111111111", "111111100000"],
}


def tokens(target, *shape):
    return torch.randint(2, 50, shape, device=target.device)


def padding(target, name):
    return target.ints([list(map(int, row)) for row in PADDINGS[name]]).long()


def check_training(target, family):
    twins, ids = Twins(target, family), tokens(target, 2, 12)
    for name in PADDINGS:
        mask = padding(target, name)

        def run(model, mask=mask):
            return with_gradients(model, model(ids, attention_mask=mask).logits[mask.bool()])

        with kernel_calls() as calls:
            twins.check(run)
        assert len(calls) == 2


def check_generate(target, family, cache):
    twins, ids = Twins(target, family), tokens(target, 2, 16)
    for name in PADDINGS:
        mask = padding(target, name)

        def run(model, mask=mask):
            # Every model is made to take the same tokens, so that a near tie can't part them.
            result = model.generate(
                ids[:, :12],
                attention_mask=mask,
                max_new_tokens=4,
                prefix_allowed_tokens_fn=lambda row, so_far: [int(ids[row, len(so_far)])],
                cache_implementation=cache,
                disable_compile=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
            # After right padding, the first logits are of a position whose window may be empty.
            windowed = "sliding_window" in FAMILIES[family]
            first = result.logits[0][mask[:, -1] == 1] if windowed else result.logits[0]
            return {"logits": torch.cat([first, *result.logits[1:]])}

        twins.check(run)


def check_packed(target, family):
    twins, ids = Twins(target, family), tokens(target, 2, 12)
    lengths = [7, 1, 4, 3, 9]
    positions = torch.cat([torch.arange(n) for n in lengths]).view_as(ids).to(ids)

    def separately(model):
        logits = [model(part[None]).logits[0] for part in ids.flatten().split(lengths)]
        return with_gradients(model, torch.cat(logits))

    def packed(model, use_cache):
        logits = model(ids, position_ids=positions, use_cache=use_cache).logits
        return with_gradients(model, logits.flatten(0, 1))

    def packed_and_padded(model):
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": ids * 0 + 1}
        inputs = {name: torch.nn.functional.pad(x, (2, 3)) for name, x in inputs.items()}
        return with_gradients(model, model(**inputs).logits[:, 2:-3].flatten(0, 1))

    twins.check(lambda model: packed(model, use_cache=False), separately)
    twins.check(lambda model: packed(model, use_cache=True), separately)
    twins.check(packed_and_padded, separately)


@pytest.mark.parametrize("family", [*PLAIN, "bert"])
def test_training(target, family):
    check_training(target, family)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", PLAIN)
def test_generate(target, family, cache):
    check_generate(target, family, cache)


@pytest.mark.parametrize("family", PLAIN)
def test_packed_sequences_equal_separate_runs(target, family):
    check_packed(target, family)


@pytest.mark.parametrize("family", WITH_SCORE_OPTIONS)
def test_softcap_and_sinks(target, family):
    check_training(target, family)
    check_generate(target, family, "dynamic")
    check_generate(target, family, "static")
    check_packed(target, family)


def test_a_collators_offsets_alone_keep_sequences_apart(target):
    twins, ids, at = Twins(target, "mistral"), tokens(target, 1, 12), target.ints([0, 8, 12])
    positions = torch.arange(12, device=target.device)[None]

    def separately(model):
        parts = zip(ids.split(8, 1), positions.split(8, 1), strict=True)
        return {"logits": torch.cat([model(x, position_ids=p).logits for x, p in parts], 1)}

    offsets = {"cu_seq_lens_q": at, "cu_seq_lens_k": at}
    twins.check(lambda model: {"logits": model(ids, **offsets).logits}, separately)
    offsets["attention_mask"] = (positions < 11).long()
    twins.check(
        lambda model: {"logits": model(ids, **offsets).logits[:, :11]},
        lambda model: {"logits": separately(model)["logits"][:, :11]},
    )


@pytest.mark.parametrize("masked", [True, False])
def test_repeated_positions_are_one_sequence(target, masked):
    twins, ids = Twins(target, "llama"), tokens(target, 2, 12)
    mask = padding(target, "none") if masked else None
    steps = torch.arange(12, device=target.device)[None]
    for positions in (steps // 4, steps * 0):
        inputs = {"attention_mask": mask, "position_ids": positions}
        twins.check(lambda model, inputs=inputs: {"logits": model(ids, **inputs).logits})


def test_a_plain_batch_needs_no_mask(cpu):
    model = build("llama", "sdpa")
    model.set_attn_implementation("fulmen")
    with mock.patch.object(_forward, "attention", wraps=_forward.attention) as calls:
        model(tokens(cpu, 2, 12))
    assert [call.kwargs["mask"] for call in calls.call_args_list] == [None, None]


@pytest.mark.parametrize("family", ["llama", "codegen"])
def test_a_users_mask_replaces_the_causal_one(target, family):
    twins, ids = Twins(target, family), tokens(target, 2, 12)
    seen = ((torch.rand(2, 1, 12, 12) > 0.5) | torch.eye(12).bool()).to(target.device)

    def additive(model):
        mask = torch.where(seen, 0, torch.finfo(twins.dtype).min).to(model.dtype)
        return {"logits": model(ids, attention_mask=mask).logits}

    twins.check(additive)
    twins.check(lambda model: {"logits": model(ids, attention_mask=seen).logits}, additive)


def test_cross_attention(target):
    twins, ids = Twins(target, "gpt2", add_cross_attention=True), tokens(target, 2, 5)
    states, mask = target.randn(2, 12, 64), padding(target, "right")

    def run(model):
        encoder = {"encoder_hidden_states": states.to(model.dtype), "encoder_attention_mask": mask}
        return with_gradients(model, model(ids, **encoder).logits.flatten(0, 1))

    twins.check(run)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(target, reentrant):
    twins, ids, mask = Twins(target, "gpt2"), tokens(target, 2, 12), padding(target, "left")
    twins.ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    twins.check(lambda m: with_gradients(m, m(ids, attention_mask=mask).logits[mask.bool()]))


def test_a_step_with_a_static_cache_compiles_to_one_graph(target, fresh_compiler):
    twins = Twins(target, "llama", num_hidden_layers=1)
    ids, mask = tokens(target, 2, 12), padding(target, "left")

    @torch.no_grad()
    def last_step(model):
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        model(ids[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
        inputs = model.prepare_inputs_for_generation(
            ids[:, -1:], attention_mask=mask, past_key_values=cache
        )
        step = torch.compile(
            model, fullgraph=True, backend="eager", disable=model is not twins.ours
        )
        return {"logits": step(**inputs).logits}

    twins.check(last_step)


def test_dropout_applies_in_training_only(target):
    model, ids = Twins(target, "codegen", attn_pdrop=0.5).ours, tokens(target, 1, 12)
    assert torch.equal(model(ids).logits, model(ids).logits)
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)


class CodeGenAttention(torch.nn.Module):
    """The shape of that layer in the releases where it bypasses the attention interface."""

    attn_dropout = torch.nn.Dropout(0.0)

    def _attn(self, query, key, value, attention_mask=None):
        return (query @ key.mT + attention_mask).softmax(-1) @ value, None

    def forward(self, x, attention_mask, position_ids):
        return self._attn(x.float(), x.float(), x, attention_mask)[0]


def test_patch_replaces_attention_code_that_it_knows(target):
    model, layer = build("codegen", "eager"), CodeGenAttention()
    model.transformer.h[0].attn = layer
    x, positions = target.randn(1, 2, 7, 32), target.ints([[0, 1, 2, 3, 0, 1, 2]])
    fulmen.transformers.patch(model)
    mask = transformers.masking_utils.create_causal_mask(model.config, x[:, 0], None, None)
    out = layer(x, attention_mask=mask, position_ids=positions)
    rows, at = x[0].transpose(0, 1), target.ints([0, 4, 7])
    expected = Expected(rows, rows, rows, causal=True, cu_seqlens_q=at, cu_seqlens_k=at)
    expected.check(out=out[0].transpose(0, 1))


@pytest.mark.parametrize("family", ["llama", "gptj"])
def test_patching_twice_and_copying(cpu, family):
    model = fulmen.transformers.patch(fulmen.transformers.patch(build(family, "eager")))
    with kernel_calls() as calls:
        copy.deepcopy(model)(tokens(cpu, 1, 5))
    assert len(calls) == 2
    with pytest.raises(ValueError, match="output_attentions"):
        model(tokens(cpu, 1, 5), output_attentions=True)
    with pytest.raises(TypeError, match="expected a transformers model"):
        fulmen.transformers.patch(torch.nn.Linear(2, 2))


def test_an_early_release_of_transformers_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.9.0")
    with pytest.raises(ImportError, match=r"transformers is 5\.9\.0; expected 5\.17 or later"):
        importlib.reload(fulmen.transformers)
