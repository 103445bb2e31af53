"""What `fulmen bench serve` sends to each route, and how it reads the stream that comes back."""

import json
import string
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

Body = dict[str, Any]

_OPENAI_OPTIONS = {"repetition_penalty": 1, "stream_options": {"include_usage": True}}


class Route(NamedTuple):
    path: str
    # The fields for a prompt, which is token ids or a text, and a number of tokens to make.
    fields: Callable[[Any, int], Body]
    # Whether an event brings a token. It goes by the bytes, since parsing them all is too slow.
    brings_token: Callable[[bytes], bool]
    # The prompt's and the completion's tokens, from the stream's last two events.
    usage: Callable[[Sequence[bytes]], tuple[int, int]]
    takes_ids: bool = False

    def prompt(self, rng: Random, length: int, vocabulary: int) -> list[int] | str:
        """A letter after a space is one token in nearly every vocabulary."""
        if self.takes_ids:
            return rng.choices(range(vocabulary), k=length)
        return " " + " ".join(rng.choices(string.ascii_lowercase, k=length))


def _data(event: bytes) -> Any:
    data = json.loads(event.partition(b"data: ")[2])
    if error := data.get("error") or data.get("response", {}).get("error"):
        raise ValueError(error["message"])
    return data


def _before(ending: bytes, last: Sequence[bytes]) -> Any:
    if ending not in last[1]:
        if b'"error"' in last[1]:
            _data(last[1])
        raise ValueError("the stream ended early")
    return _data(last[0])


def _openai_usage(last: Sequence[bytes]) -> tuple[int, int]:
    usage = _before(b"data: [DONE]", last)["usage"]
    return usage["prompt_tokens"], usage["completion_tokens"]


def _responses_usage(last: Sequence[bytes]) -> tuple[int, int]:
    if not (usage := _data(last[1]).get("response", {}).get("usage")):
        raise ValueError("the stream ended early")
    return usage["input_tokens"], usage["output_tokens"]


def _messages_usage(last: Sequence[bytes]) -> tuple[int, int]:
    usage = _before(b"message_stop", last)["usage"]
    return usage["input_tokens"] + usage.get("cache_read_input_tokens", 0), usage["output_tokens"]


def _messages(text: str, count: int) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": count}


ROUTES = {
    "completions": Route(
        "/v1/completions",
        lambda ids, count: {"prompt": ids, "max_tokens": count, **_OPENAI_OPTIONS},
        lambda event: b'"text"' in event,
        _openai_usage,
        takes_ids=True,
    ),
    "chat": Route(
        "/v1/chat/completions",
        lambda text, count: _messages(text, count) | _OPENAI_OPTIONS,
        lambda event: b'"delta"' in event and b'"role"' not in event,
        _openai_usage,
    ),
    "responses": Route(
        "/v1/responses",
        lambda text, count: {"input": text, "max_output_tokens": count},
        lambda event: b'.delta"' in event,
        _responses_usage,
    ),
    "messages": Route(
        "/v1/messages", _messages, lambda event: b"content_block_delta" in event, _messages_usage
    ),
}
