"""A tokenizer's settings mean what they mean to transformers."""

import json

import pytest
import transformers
from checkpoints import EOS, edit_json, save_reciter
from packaging.version import Version
from published import vocabulary_json
from transformers import AutoTokenizer

from fulmen import LLM
from fulmen.llm.tokenizer import Tokenizer

TEXTS = [
    "Hello  world, it's   1234 e\u0301!\n\n\tIT'S ok",
    " <s>a</s> b <|endoftext|>c<|im_end|>",
    "x <new> y<other>z <pad2>",
]
NEW = {"content": "<new>", "lstrip": True, "rstrip": False, "normalized": False, "special": True}
OTHER = {"content": "<other>", "special": False}
LLAMA, GPT2 = {"tokenizer_class": "LlamaTokenizerFast"}, {"tokenizer_class": "GPT2Tokenizer"}
KEEPS_BYTE_LEVEL = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="older releases may read a byte-level vocabulary as SentencePiece's",
)


@pytest.mark.parametrize(
    ("vocabulary", "model_type", "settings", "files"),
    [
        ("mistral", "llama", LLAMA, {}),
        ("mistral", "llama", LLAMA | {"legacy": True, "add_bos_token": False}, {}),
        ("mistral", "llama", LLAMA | {"add_prefix_space": False}, {}),
        ("mistral", "mistral", LLAMA | {"add_prefix_space": False}, {}),
        ("mistral", "phi3", LLAMA | {"legacy": False, "split_special_tokens": True}, {}),
        ("mistral", "gemma2", dict.fromkeys(("bos_token", "eos_token", "pad_token"), "</s>"), {}),
        ("mistral", "llama", {"added_tokens_decoder": {"32000": NEW, "32001": OTHER}}, {}),
        ("smollm", "llama", GPT2, {}),
        pytest.param("smollm", "llama", LLAMA, {}, marks=KEEPS_BYTE_LEVEL),
        ("smollm", "gpt2", {"add_prefix_space": True}, {}),
        ("smollm", "qwen2", LLAMA | {"extra_special_tokens": {"image_token": "<new>"}}, {}),
        ("smollm", "qwen3", {"add_prefix_space": True, "pad_token": "<pad2>"}, {}),
        ("smollm", "qwen3_5", {"additional_special_tokens": ["<other>", "<new>"]}, {}),
        ("bytes", "llama", {"eos_token": "<s>"}, {"special_tokens_map": {"eos_token": NEW}}),
        (
            "bytes",
            "llama",
            {"pad_token": "<new>"},
            {"added_tokens": {"<other>": 258, "<new>": 259}},
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_ids_and_text_are_those_of_transformers(tmp_path, vocabulary, model_type, settings, files):
    (tmp_path / "tokenizer.json").write_text(vocabulary_json(vocabulary))
    files = files | {"config": {"model_type": model_type}, "tokenizer_config": settings}
    for name, values in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(values))
    ours, theirs = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(
                ids, skip_special_tokens=skip
            )
    assert ours.eos_token_ids == [theirs.eos_token_id] * (theirs.eos_token is not None)


def test_the_tokenizer_s_own_end_token_ends_a_completion(tmp_path):
    folder = save_reciter(tmp_path, "ab")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=1)
    (completion,) = LLM(folder, device="cpu").generate("")
    assert (completion.text, completion.stop_reason) == ("ab", EOS)


def test_a_token_that_is_not_valid_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text(vocabulary_json("bytes"))
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={"258": {"id": 1}})
    with pytest.raises(ValueError, match=r"tokenizer_config\.json lists a token"):
        Tokenizer(tmp_path)
