"""Errors in OpenAI's shape."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping

_LONGEST_VALUE = 60
_LONGEST_MESSAGE = 600
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """`param` is the field at fault, as a path such as messages[0].role."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param = param
        self.status = status
        self.code = code

    def body(self) -> dict[str, object]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def shown(value: object) -> str:
    """A client's value, short and on one line."""
    if isinstance(value, dict | list):
        kind = "object" if isinstance(value, dict) else "list"
        return f"an empty {kind}" if not value else "an object" if kind == "object" else "a list"
    text = json.dumps(value[:_LONGEST_VALUE] if isinstance(value, str) else value)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def unexpected(param: str, value: object, expected: str) -> ApiError:
    came = "missing" if value is None else shown(value)
    return ApiError(f"{param} is {came}; expected {expected}", param)


def overflow(param: str, size: str, context: int) -> ApiError:
    """LiteLLM knows an overflow by its first sentence, and LangChain by its second."""
    message = f"This model's maximum context length is {context} tokens, with the completion."
    message += f" The prompt is too long: {param} has {size}"
    return ApiError(message, param, code="context_length_exceeded")


@contextlib.contextmanager
def blaming(param: str, fields: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turns the library's refusals into 400s. Those begin with an option's name, which `fields`
    maps to the request's name for it. `param` is at fault for the others."""
    try:
        yield
    except (TypeError, ValueError) as error:
        message = str(error)
        option = re.split(r"\W", message, maxsplit=1)[0]
        if fields and option in fields:
            param = fields[option]
            message = param + message.removeprefix(option)
        elif not message.startswith(param):
            message = f"{param}: {message}"
        raise ApiError(message, param) from None
