"""The architectures that each need something of their own. architectures.py goes through all."""

import pickle

import pytest
import torch
import transformers
from architectures import SPECIAL, VOCABULARY, build, verdict
from drop_ins import kernel_calls

import fulmen.transformers


@pytest.mark.parametrize(
    "name",
    [
        "bart",  # Declares only sdpa.
        "t5",  # A position bias.
        "deepseek_v32",  # Sparse indices.
        "minimax_m3_vl_text",  # Sparse blocks.
        "t5gemma2",  # Joins two masks.
        "doge",  # Computes with the mask.
        "nemotron_asr_streaming_encoder",  # Takes its mask for bools.
        "falcon",  # In 5.17, calls torch's function itself.
        "sam_vision_model",  # A class of layer for each implementation.
    ],
)
def test_equals_eager_attention(name):
    assert verdict(name)[0] == "same"


@pytest.mark.parametrize("name", ["bridgetower", "deberta-v2", "gpt_neo", "mamba"])
def test_a_model_that_would_not_use_fulmen_is_refused(name):
    with pytest.raises(ValueError, match=r"declares no support|has attention code of its own"):
        build(name, "fulmen")
    with pytest.raises(ValueError, match=r"fulmen\.transformers\.patch: \w+ (declares|has)"):
        fulmen.transformers.patch(build(name, "eager"))


def test_a_backbone_without_attention_is_no_obstacle():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    config = transformers.DetrConfig(backbone_config=backbone, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="fulmen")
    with kernel_calls() as calls:
        model(torch.randn(1, 3, 32, 32))
    assert len(calls) == 3


def test_a_built_vision_tower_is_switched_and_can_be_pickled():
    model, pixels = build("sam_vision_model", "eager"), torch.randn(1, 3, 32, 32)
    expected = model(pixels).last_hidden_state
    switched = pickle.loads(pickle.dumps(fulmen.transformers.patch(model)))
    with kernel_calls() as calls:
        torch.testing.assert_close(switched(pixels).last_hidden_state, expected)
    assert len(calls) == 2


LENGTHS = [7, 2, 11]
POSITIONS = {"position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None]}
OFFSETS = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 7, 9, 20]))
needs_indexers = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "create_compression_mask"),
    reason="this release's indexers take an ordinary mask",
)


@needs_indexers
@torch.no_grad()
def test_qwen4_is_never_packed_in_only_some_of_its_layers():
    eager, ours = (build("qwen4_text", x, **SPECIAL["qwen4_exp_text"]) for x in ("eager", "fulmen"))
    ids, close = torch.randint(VOCABULARY, (1, 20)), {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(ours(ids, **POSITIONS)[0], eager(ids, **POSITIONS)[0], **close)
    fulmen.transformers.patch(ours)
    with pytest.raises(ValueError, match=r"would mix the packed sequences; expected cu_seq_lens_q"):
        ours(ids, **POSITIONS)
    apart = torch.cat([eager(x)[0] for x in ids.split(LENGTHS, 1)], 1)
    torch.testing.assert_close(ours(ids, **POSITIONS, **OFFSETS)[0], apart, **close)
    options = {"attention_mask": (torch.arange(20) > 2).long()[None], "max_new_tokens": 2}
    assert torch.equal(ours.generate(ids, **options), eager.generate(ids, **options))


@needs_indexers
@torch.no_grad()
def test_packing_that_only_the_plain_layers_would_follow_is_refused():
    kinds = {"layer_types": ["full_attention", "indexed_attention"]}
    assert verdict("minimax_m3_vl_text", **kinds) == ("same", "plain padded generate")
    model, ids = build("minimax_m3_vl_text", "fulmen", **kinds), torch.randint(VOCABULARY, (1, 20))
    for marks in (POSITIONS, POSITIONS | OFFSETS):
        with pytest.raises(ValueError, match="would mix the packed sequences"):
            model(ids, **marks)
