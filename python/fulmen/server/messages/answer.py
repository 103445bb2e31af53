"""Writes a message, whole or as its events, and errors in Anthropic's shape."""

from collections.abc import Iterator

from fulmen.chat.literals import arguments_of
from fulmen.llm import Delta
from fulmen.llm.results import Part
from fulmen.server.errors import ApiError
from fulmen.server.json_text import Json, encode_json
from fulmen.server.part_answer import PartAnswer

NO_THREADS = "thread_unsupported_request"
"""The SDK's tool runner asks for a thread, and after this error goes on without one."""

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# For each kind of part: the type of its deltas, and their text's key.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}
# Clients send thinking back only if it has one. Nothing checks it, as the text is not secret.
_SIGNATURE = "ZnVsbWVu"


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":  # These words make Claude Code compact.
        message = f"prompt is too long. {message}"
    body: Json = {"type": _ERROR_TYPES.get(error.status, "invalid_request_error")}
    if error.code == NO_THREADS:
        body["details"] = {"error_code": NO_THREADS}
    return {"type": "error", "error": body | {"message": message}}


def _event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {encode_json({'type': kind} | fields)}\n\n"


def _block(part: Part, text: str) -> Json:
    if part.kind == "content":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    given = arguments_of(text)
    if given and not part.is_finished:
        given.popitem()  # Its value was cut short.
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": given}


class MessageAnswer(PartAnswer):
    _has_begun = False
    _delta_head = ""

    def whole(self) -> Iterator[str]:
        content = [_block(part, part.text) for part in self._completion.parts]
        yield encode_json(self._message(content, len(self._completion.token_ids)) | self._ending())

    def opening(self) -> str:
        return ""  # The first event tells how much of the prompt was cached, so it has to wait.

    def events(self, deltas: list[tuple[int, Delta]]) -> str:
        if self._has_begun:
            return super().events(deltas)
        self._has_begun = True
        return _event("message_start", message=self._message([], 0)) + super().events(deltas)

    def closing(self) -> str:
        usage = self._usage(len(self._completion.token_ids))
        ending = _event("message_delta", delta=self._ending(), usage=usage)
        return self._go_to(None) + ending + _event("message_stop")

    def failure(self, error: ApiError) -> str:
        return _event("error", error=error_body(error)["error"])

    def _usage(self, written: int) -> Json:
        cached = self._completion.cached_tokens
        return {
            "input_tokens": len(self._completion.prompt_token_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
        }

    def _message(self, content: list[Json], written: int) -> Json:
        message = {"id": f"msg_{self._order.id}", "type": "message", "role": "assistant"}
        state = {"stop_reason": None, "stop_sequence": None, "usage": self._usage(written)}
        return {**message, "model": self._order.model, "content": content, **state}

    def _ending(self) -> Json:
        completion = self._completion
        calls = [part for part in completion.parts if part.kind == "tool_call"]
        if completion.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if calls and calls[-1].is_finished:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        stop = completion.stop_reason if isinstance(completion.stop_reason, str) else None
        return {"stop_reason": "stop_sequence" if stop else "end_turn", "stop_sequence": stop}

    def _open(self, part: Part) -> str:
        kind, key = _DELTAS[part.kind]
        empty = _event("content_block_delta", index=self._index, delta={"type": kind, key: ""})
        self._delta_head = empty.removesuffix('""}}\n\n')
        return _event("content_block_start", index=self._index, content_block=_block(part, ""))

    def _piece(self, text: str) -> str:
        return f"{self._delta_head}{encode_json(text)}}}}}\n\n"

    def _close(self, part: Part) -> str:
        stop = _event("content_block_stop", index=self._index)
        if part.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return _event("content_block_delta", index=self._index, delta=signature) + stop
