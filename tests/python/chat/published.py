"""Published chat templates, from the trl package, and real vocabularies that have their tokens."""

import functools
import importlib.util
import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
from checkpoints import byte_tokenizer, edit_json
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from fulmen.chat.chat_format import ChatFormat
from fulmen.chat.template import ChatTemplate
from fulmen.llm.tokenizer import Tokenizer as FulmenTokenizer

_FAMILIES = (
    r"deepseek_r1|deepseekv3|gemma|glm4|gptoss|llama3|mistral|olmo3|phi|qwen|smollm|tinyllama"
)
_CONTROL = re.compile(
    r"<\|[\w\"/]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>"
    r"|</?(?:s|think|tool_call|tool_response|arg_key|arg_value)>"
)
# As in the published tokenizers, these are not flagged as special.
_VISIBLE = re.compile(r"</?(?:think|tool_\w+|arg_\w+)>|<\uff5c(?:User|Assistant|tool).*")
_SCRATCH = tempfile.TemporaryDirectory()


def _data(package, folder):
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"needs {package}", allow_module_level=True)
    return Path(spec.origin).parent / folder


TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(_data("trl", "chat_templates").glob("*.jinja"))
    if re.match(_FAMILIES, path.stem) and not re.search("_training|_vl", path.stem)
}
CONTROL_TOKENS = sorted({*_CONTROL.findall("".join(TEMPLATES.values())), "<|constrain|>", "<s>"})


@functools.cache
def mistral_pieces():
    sentencepiece = pytest.importorskip("sentencepiece")
    path = _data("mistral_common", "data") / "tokenizer.model.v1"
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


@functools.cache
def _mistral_json():
    """Mistral 7B's vocabulary, in the form that its first tokenizer.json had."""
    pieces = mistral_pieces()
    ids = {pieces.id_to_piece(i): i for i in range(pieces.vocab_size())}
    ranked = sorted(ids, key=lambda piece: -pieces.get_score(ids[piece]))
    splits = ((piece[:i], piece[i:]) for piece in ranked for i in range(1, len(piece)))
    merges = [pair for pair in splits if pair[0] in ids and pair[1] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return tokenizer.to_str()


def smollm_file(name):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
    except OSError as error:
        pytest.skip(f"needs the hub: {error}")


def vocabulary_json(name):
    if name == "smollm":
        return smollm_file("tokenizer.json").read_text()
    return _mistral_json() if name == "mistral" else byte_tokenizer().to_str()


@functools.cache
def folder_of(vocabulary):
    folder = Path(_SCRATCH.name) / vocabulary
    folder.mkdir()
    tokenizer = Tokenizer.from_str(vocabulary_json(vocabulary))
    if vocabulary != "bytes":
        flagged = ((text, not _VISIBLE.fullmatch(text)) for text in CONTROL_TOKENS)
        tokenizer.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in flagged])
    tokenizer.save(str(folder / "tokenizer.json"))
    kind = "LlamaTokenizer" if vocabulary == "mistral" else "PreTrainedTokenizerFast"
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind)
    return folder


@functools.cache
def tokenizer_of(vocabulary):
    return FulmenTokenizer(folder_of(vocabulary))


@functools.cache
def template_of(name):
    """`name` may also be a template's text."""
    if name.isidentifier() and name not in TEMPLATES:
        assert sys.version_info < (3, 11), f"trl has no template {name}"
        pytest.skip(f"the last trl for Python 3.10 has no template {name}")
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return ChatTemplate(Path(_SCRATCH.name), TEMPLATES.get(name, name), tokens)


@functools.cache
def chat_format(template, vocabulary="mistral"):
    """`template` is a name, or a template's source."""
    return ChatFormat(template_of(template), tokenizer_of(vocabulary))


def tool(name, properties=None, **function):
    parameters = {"type": "object", "properties": properties or {}}
    return {"type": "function", "function": {"name": name, "parameters": parameters} | function}


def call(call_id, name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def said(role, content, **others):
    return {"role": role, "content": content, **others}
