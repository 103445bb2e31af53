"""The routes that reach the model. `app` gives them all the same key, limits and cancelling."""

from collections.abc import Callable
from typing import TypeVar

from fulmen.server import tokens
from fulmen.server.chat_completions.request import read_chat
from fulmen.server.completions import read_completion
from fulmen.server.errors import ApiError
from fulmen.server.fields import Fields
from fulmen.server.messages import answer as anthropic
from fulmen.server.messages.request import count_tokens, read_message
from fulmen.server.order import Order
from fulmen.server.responses.request import delete_response, get_response, read_response
from fulmen.server.served import Served

T = TypeVar("T")
Reader = Callable[[Fields, Served], T]

GENERATING: dict[str, Reader[Order]] = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat,
    "/v1/responses": read_response,
    "/v1/messages": read_message,
}
CONVERTING: dict[str, Reader[object]] = {
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/v1/messages/count_tokens": count_tokens,
}
# These have no body, and their fields are the parts of the path and the query.
LOOKUPS: dict[tuple[str, str], Reader[object]] = {
    ("GET", "/v1/responses/{id}"): get_response,
    ("DELETE", "/v1/responses/{id}"): delete_response,
}


def error_body(path: str, error: ApiError) -> dict[str, object]:
    """The error as the clients of that path expect it."""
    return anthropic.error_body(error) if path.startswith("/v1/messages") else error.body()
