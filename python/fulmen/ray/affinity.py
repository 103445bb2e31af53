"""Names a request's conversation, the same in each of its turns."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

# A plain prompt has no turns, so its start stands for it.
_PROMPT_CHARACTERS = 1024
_PROMPT_TOKENS = 256


def _texts(content: object) -> Iterator[str]:
    """Clients move marks such as cache_control from turn to turn, so only the text counts."""
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, dict) else part
        if isinstance(text, str):
            yield text


def _opening(body: dict[str, Any]) -> object:
    """Not the system prompt, which many conversations share and some agents change each turn."""
    turns = body.get("messages") or body.get("input")
    if isinstance(turns, list):
        users = (turn for turn in turns if isinstance(turn, dict) and turn.get("role") == "user")
        return "".join(_texts(next(users, {}).get("content")))
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str | list):
        return prompt[: _PROMPT_CHARACTERS if isinstance(prompt, str) else _PROMPT_TOKENS]
    return turns


def session_of(body: dict[str, Any]) -> str | None:
    """None if any replica will do."""
    name = body.get("prompt_cache_key") or _opening(body)
    return hashlib.sha256(json.dumps(name).encode()).hexdigest() if name else None
