"""What tokenizer_config.json and its older companions change in a tokenizer.json.

transformers keeps only the vocabulary and the post-processor of that file. If the checkpoint has a
tokenizer class, the class decides how text is normalised and split.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from fulmen.llm.files import read_settings

Settings = dict[str, Any]

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral")
# The start of a model_type, and the class that it gets if the checkpoint names none.
_USUAL_CLASSES = {
    "qwen3_5": "Qwen3_5Tokenizer",
    **dict.fromkeys(("qwen2", "qwen3"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gpt2", "codegen"), "GPT2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3"), "GemmaTokenizer"),
}
# These model types get their usual class, or none, whatever the checkpoint names.
_OVERRULED_TYPES = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
_CLASSLESS_TYPES = ("mistral", "mixtral", "ministral", "phi3", "granite", "olmo", "glm4", "minimax")

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


def _split_words(backend: Tokenizer, words: str, add_prefix_space: bool) -> None:
    split = pre_tokenizers.Split(Regex(words), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])


def _as_qwen(backend: Tokenizer, settings: Settings, letters: str = r"\p{L}") -> None:
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}[{letters}]+|\p{{N}}"
    words += rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"
    _split_words(backend, words, bool(settings.get("add_prefix_space")))
    backend.normalizer = normalizers.NFC()


def _as_gpt2(backend: Tokenizer, settings: Settings) -> None:
    backend.normalizer = None
    has_prefix = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=has_prefix)


def _decode_pieces(backend: Tokenizer, *, strip: bool) -> None:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * strip)


def _as_llama(backend: Tokenizer, settings: Settings) -> None:
    has_prefix = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    _decode_pieces(backend, strip=has_prefix)


def _as_gemma(backend: Tokenizer, _settings: Settings) -> None:
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", behavior="merged_with_previous")
    _decode_pieces(backend, strip=False)


_END = "<|endoftext|>"
_QWEN_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END)
_GPT2_TOKENS = dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END)
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
# What each class does, its default tokens, and whether it is for a vocabulary of bytes.
_CLASSES: dict[str, tuple[Callable[[Tokenizer, Settings], None], dict[str, str], bool]] = {
    "Qwen2Tokenizer": (_as_qwen, _QWEN_TOKENS, True),
    "Qwen3_5Tokenizer": (partial(_as_qwen, letters=r"\p{L}\p{M}"), _QWEN_TOKENS, True),
    "GPT2Tokenizer": (_as_gpt2, _GPT2_TOKENS, True),
    "CodeGenTokenizer": (_as_gpt2, _GPT2_TOKENS, True),
    "LlamaTokenizer": (_as_llama, _LLAMA_TOKENS, False),
    "GemmaTokenizer": (_as_gemma, _GEMMA_TOKENS, False),
}


def _class_name(settings: Settings, config: Settings) -> str:
    model_type = str(config.get("model_type"))
    if model_type.startswith(_CLASSLESS_TYPES):
        named = settings.get("tokenizer_class") if "auto_map" in settings else None
    elif model_type in _OVERRULED_TYPES:
        named = None
    else:
        named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    usual = (name for start, name in _USUAL_CLASSES.items() if model_type.startswith(start))
    return str(named or next(usual, "")).removesuffix("Fast")


def _added_token(value: Any, **flags: bool) -> AddedToken:
    """A token is stored as its text, or as an object with its `content` and flags."""
    given = value if isinstance(value, dict) else {"content": value}
    return AddedToken(given["content"], **{k: given[k] for k in _FLAGS if k in given} | flags)


def _is_token(value: object) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _merged_settings(folder: Path) -> Settings:
    """special_tokens_map.json counts only where there is no added_tokens_decoder."""
    settings = read_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_settings(folder / "special_tokens_map.json")
    extra = settings.get("extra_special_tokens")
    return settings | extra if isinstance(extra, dict) else settings


def _add_tokens(backend: Tokenizer, folder: Path, settings: Settings) -> dict[str, str]:
    named = {k: v for k, v in settings.items() if k.endswith("_token") and _is_token(v)}
    lists = [settings[key] for key in _TOKEN_LISTS if isinstance(settings.get(key), list)]
    special = [_added_token(v, special=True) for v in (*named.values(), *sum(lists, []))]  # noqa: RUF017
    special_texts = {token.content for token in special}
    names = {name: token.content for name, token in zip(named, special, strict=False)}

    known = backend.get_added_tokens_decoder()
    if "added_tokens_decoder" in settings:
        listed = {int(i): _added_token(v) for i, v in settings["added_tokens_decoder"].items()}
    else:
        older = read_settings(folder / "added_tokens.json").items()
        listed = {int(i): _added_token(text, special=text in special_texts) for text, i in older}
        listed |= known
    new = [listed[i] for i in sorted(listed) if repr(listed[i]) != repr(known.get(i))]
    for token in new:
        token.special |= token.content in names.values()
    present = {token.content for token in (*known.values(), *new)}
    backend.add_tokens(new + [token for token in special if token.content not in present])
    return names


def configure(backend: Tokenizer, folder: Path) -> dict[str, str]:
    """Applies the folder's settings, and returns the tokens that have names, such as eos_token."""
    settings, config = _merged_settings(folder), read_settings(folder / "config.json")
    if rules := _CLASSES.get(_class_name(settings, config)):
        set_up, defaults, is_for_bytes = rules
        if is_for_bytes == ("ByteLevel" in repr(backend.decoder)):  # Some name the wrong class.
            set_up(backend, settings)
            has = backend.token_to_id
            settings = {k: text for k, text in defaults.items() if has(text) is not None} | settings
    if settings.get("fix_mistral_regex") and config.get("model_type") in _MISTRAL_TYPES:
        _split_words(backend, _TEKKEN_WORDS, add_prefix_space=False)
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    try:
        return _add_tokens(backend, folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        path = folder / "tokenizer_config.json"
        raise ValueError(f"{path} lists a token that is not valid: {error!r}") from None
