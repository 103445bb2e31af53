"""The architectures that each need something of their own. architectures.py goes through all."""

import pickle

import pytest
import torch
import transformers
from architectures import build, verdict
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
