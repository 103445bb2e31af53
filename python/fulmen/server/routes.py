"""The routes that take a JSON body. `app` gives them all the same key, limits and cancelling."""

from collections.abc import Callable
from typing import TypeVar

from fulmen.server import tokens
from fulmen.server.chat_completions.request import read_chat
from fulmen.server.completions import read_completion
from fulmen.server.errors import ApiError
from fulmen.server.fields import Fields
from fulmen.server.options import Order
from fulmen.server.served import Served

T = TypeVar("T")
Reader = Callable[[Fields, Served], T]

GENERATING: dict[str, Reader[Order]] = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat,
}
CONVERTING: dict[str, Reader[object]] = {
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def error_body(path: str, error: ApiError) -> dict[str, object]:
    """The error as the clients of that path expect it."""
    return error.body()
