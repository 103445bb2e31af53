"""Turns a request's options into the engine's, which know tokens and no text."""

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fulmen.llm.grammar_process import mask_bytes
from fulmen.llm.output_processor import ChatParams
from fulmen.llm.params import SamplingParams, unsigned_seed
from fulmen.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fulmen.chat.formats.base import ReasoningFormat

_AGAINST_GRAMMARS = ("ignore_eos", "min_tokens", "allowed_token_ids")


class Thinking(NamedTuple):
    opening: list[int]
    closing: list[int]
    budget: int
    has_begun: bool


def _mask_of(tokens: Sequence[int], vocab_size: int) -> bytes:
    try:
        ids = list(map(operator.index, tokens))
    except TypeError:
        raise TypeError("allowed_token_ids is not a list of token ids") from None
    if not ids:
        raise ValueError("allowed_token_ids is empty; expected at least one token")
    mask = bytearray(mask_bytes(vocab_size))
    for token in ids:
        if not 0 <= token < vocab_size:
            expected = f"expected 0 to {vocab_size - 1}"
            raise ValueError(f"allowed_token_ids has the token {token}; {expected}")
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)


def _spellings(words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """A word has other tokens in mid-sentence, where its first one takes in the space."""
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        raise TypeError("bad_words is not a list of strings")
    tokenizer.require("bad_words")
    texts = [space + word.lstrip() for word in words for space in ("", " ")]
    try:
        if "" in texts:
            raise ValueError("one is blank; expected a word")
        return [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    except ValueError as error:
        raise ValueError(f"bad_words can't be used: {error}") from None


def engine_options(
    params: SamplingParams, tokenizer: Tokenizer, vocab_size: int, *, has_grammar: bool
) -> dict[str, object]:
    """The options as fulmen._core takes them, which checks those that pass through unchanged."""
    if params.stop_strings():
        tokenizer.require("stop strings")
    for name in _AGAINST_GRAMMARS if has_grammar else ():
        if getattr(params, name):
            raise ValueError(f"{name} can't be used with a grammar, which decides what comes next")
    options = vars(params) | {"seed": unsigned_seed(params.seed)}
    if hasattr(params.logit_bias, "items"):
        options["logit_bias"] = dict(params.logit_bias or {})
    if params.allowed_token_ids is not None:
        options["allowed_tokens"] = _mask_of(params.allowed_token_ids, vocab_size)
    if params.bad_words:
        options["bad_words_ids"] = _spellings(params.bad_words, tokenizer)
    return options


def thinking_of(
    params: SamplingParams, tags: "ReasoningFormat | None", tokenizer: Tokenizer
) -> Thinking | None:
    """A model that doesn't reason keeps to any budget."""
    from fulmen.chat.reader import Stage

    budget = params.thinking_token_budget
    if type(budget) is not int or not -1 <= budget < 2**31:
        raise ValueError(f"thinking_token_budget is {budget!r}; expected a count, or -1 for none")
    if tags is None or budget == -1:
        return None
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    has_begun = isinstance(params, ChatParams) and params.reply.stage is Stage.REASONING
    return Thinking(encode(tags.opening), encode(tags.closing), budget, has_begun)


def for_prompt(options: dict[str, object], prompt: Sequence[int]) -> dict[str, object]:
    """A plain prompt opens the reasoning if it ends with that tag, and perhaps a line break."""
    if isinstance(thinking := options.get("thinking"), Thinking):
        tail = list(prompt[-len(thinking.opening) - 1 :])
        if thinking.opening in (tail[1:], tail[:-1], tail) and tail[-1] != thinking.closing[-1]:
            return options | {"thinking": thinking._replace(has_begun=True)}
    return options
