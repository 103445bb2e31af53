"""Renders conversations so that only the template can write a special token.

A user's "<|im_end|>" would otherwise end the turn, and let the next words speak as the system.
"""

import re
import secrets
from typing import Any

from fulmen.chat.formats.harmony import with_thinking
from fulmen.chat.template import ChatTemplate
from fulmen.llm.tokenizer import Tokenizer


class Prompter:
    """Puts a mark inside each special token that a client spells. The rendered text is cut at the
    marks, and the tokenizer gets one piece at a time."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, *, has_channels: bool) -> None:
        self._has_channels = has_channels
        self._template = template
        self._tokenizer = tokenizer
        self._mark = secrets.token_hex(16)  # No filter alters it, and no client can guess it.
        tails: dict[str, list[str]] = {}
        for text in tokenizer.special_tokens:
            if len(text) > 1:
                tails.setdefault(text[0], []).append(re.escape(text[1:]))
        starts = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in tails.items()]
        self._first_character = re.compile("|".join(starts) or "(?!)")

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if self._has_channels:
            messages = list(map(with_thinking, messages))
        return self._template.render(self._marked(messages), **self._marked(variables))

    def encode(self, rendered: str) -> list[int]:
        pieces = rendered.split(self._mark)
        encode = self._tokenizer.encode
        return [token for piece in pieces for token in encode(piece, add_special_tokens=False)]

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._first_character.sub(lambda match: match[0] + self._mark, value)
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        if isinstance(value, dict):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        return value
