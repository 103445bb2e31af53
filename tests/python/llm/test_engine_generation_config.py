"""generation_config.json: each setting does what it does in transformers, or is refused."""

import json
import shutil

import pytest
import torch
import transformers
from checkpoints import EOS, edit_json, random_model, random_prompt, save

from fulmen import LLM, SamplingParams

PROMPT = random_prompt(9)

REFUSED = {
    "num_beams": 4,
    "num_return_sequences": 2,
    "penalty_alpha": 0.6,
    "guidance_scale": 1.5,
    "typical_p": 0.9,
    "epsilon_cutoff": 0.1,
    "eta_cutoff": 0.1,
    "top_h": 0.4,
    "encoder_repetition_penalty": 1.2,
    "encoder_no_repeat_ngram_size": 2,
    "forced_bos_token_id": 1,
    "forced_eos_token_id": 1,
    "exponential_decay_length_penalty": [3, 1.5],
    "force_words_ids": [[1]],
    "constraints": [{}],
    "dola_layers": "high",
    "watermarking_config": {"bias": 2.0},
    "stop_strings": ["a"],
    "max_time": 1.0,
    "token_healing": True,
}


def followed(plain):
    """Settings that each change `plain`, the greedy completion under no setting."""
    a, b, c, d = plain[:4]
    liked = [[[7], 50.0]]
    return [
        {"max_new_tokens": 5, "max_length": 11},
        {"max_new_tokens": None, "max_length": 15},
        {"eos_token_id": [EOS, c]},
        {"eos_token_id": [EOS, c], "min_new_tokens": 3, "min_length": 1},
        {"eos_token_id": [EOS, c], "min_length": len(PROMPT) + 3},
        {"eos_token_id": [EOS, d], "min_length": len(PROMPT) + 3},
        {"suppress_tokens": [b, d, 1000]},
        {"begin_suppress_tokens": [a, c]},
        {"bad_words_ids": [[c], [PROMPT[-1], a]]},
        {"bad_words_ids": [[a, b, c], [d, a]]},
        {"bad_words_ids": [[c]], "eos_token_id": [EOS, c]},
        {"sequence_bias": [[[a, b], -3.0], [[b], -3.0], [[9], 2.5], [[9, 9], -9.0]]},
        {"sequence_bias": [[[7], 9.0], [[8], 6.0]], "repetition_penalty": 3.0},
        *({"sequence_bias": liked, "no_repeat_ngram_size": size} for size in (1, 2, 3)),
    ]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def write(folder, **settings):
    usual = {"do_sample": False, "max_new_tokens": 24, "eos_token_id": EOS}
    (folder / "generation_config.json").write_text(json.dumps(usual | settings))


def ours(folder, params=None, **options):
    with LLM(folder, dtype="float32", **options) as llm:
        return llm.generate([PROMPT], params)[0].token_ids


def theirs(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()


def test_followed_settings_give_transformers_tokens(folder):
    write(folder)
    plain = theirs(folder)
    for settings in followed(plain):
        write(folder, **settings)
        expected = theirs(folder)
        assert expected != plain, settings
        for ahead in (False, True):
            assert ours(folder, async_scheduling=ahead) == expected, settings


def test_without_the_file_config_json_holds_the_settings(folder):
    write(folder)
    plain = ours(folder)
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", do_sample=False, max_length=20, bad_words_ids=[plain[:2]])
    assert ours(folder) == theirs(folder) != plain[:11]


def test_a_request_outranks_the_files_lengths(folder):
    write(folder, max_new_tokens=2, min_new_tokens=9, sequence_bias=[[[EOS], 99.0]])
    assert len(ours(folder, SamplingParams(max_tokens=50))) == 10
    assert len(ours(folder, SamplingParams(max_tokens=50, min_tokens=3))) == 4
    write(folder, max_new_tokens=None, max_length=len(PROMPT))
    assert len(ours(folder, SamplingParams(ignore_eos=True))) == 128 - len(PROMPT)


def test_other_settings_are_refused_by_name_unless_they_are_set_aside(folder):
    write(folder)
    plain = ours(folder)
    for name, value in REFUSED.items():
        write(folder, **{name: value})
        with pytest.raises(ValueError, match=rf"generation_config.json: {name} is .*not supported"):
            LLM(folder)
        assert ours(folder, override_generation_config={name: None}) == plain

    write(folder, num_beams=4, suppress_tokens=plain, eos_token_id=plain[2])
    assert ours(folder, SamplingParams(temperature=0), generation_config="vllm") == plain[:3]


def test_transformers_own_defaults_are_accepted(folder):
    write(folder)
    plain = ours(folder)
    defaults = transformers.GenerationConfig._get_default_generation_params()
    write(folder, **defaults)
    assert ours(folder) == plain


def test_a_link_that_leads_nowhere_is_an_error(folder):
    path = folder / "generation_config.json"
    path.unlink()
    path.symlink_to(folder / "lost")
    with pytest.raises((ValueError, OSError), match=r"generation_config\.json"):
        LLM(folder)
