"""Holds prompts to the context."""

from collections.abc import Sequence
from typing import TypeVar

from fulmen.llm.tokenizer import Tokenizer

Tokens = TypeVar("Tokens", list[int], Sequence[int])

# Tokenizing takes up to 300 bytes for each token, so a longer text is first counted in pieces.
_SAFE_BYTES = 2**19
_PIECE = 2**15
_TOKENS_PER_CUT = 16  # What a cut through a word or a special token may add.


def has_more_tokens(text: str, most: int, tokenizer: Tokenizer) -> bool:
    """True only if it is certain. If it is False, the text can be tokenized in bounded memory."""
    if len(text) <= _SAFE_BYTES // (1 if text.isascii() else 4):
        return False
    count = 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE].encode(errors="replace").decode()
        count += len(tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
        if count > most:
            return True
    return False


def truncated(prompt: Tokens, keep: int | None, context: int, max_tokens: object) -> Tokens:
    """Its last `keep` tokens. -1 keeps as many as leave room for `max_tokens`."""
    if keep is None:
        return prompt
    if type(keep) is not int or (keep < 1 and keep != -1):
        raise ValueError(f"truncate_prompt_tokens is {keep!r}; expected -1, or at least 1")
    if keep == -1:
        room = max_tokens if isinstance(max_tokens, int) and 0 <= max_tokens < context else 1
        keep = context - room
    return prompt[-keep:]
