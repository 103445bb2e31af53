"""Writes one entry of a chat's `choices`."""

from collections.abc import Iterable

from fulmen.llm import Completion, Delta
from fulmen.llm.results import Part
from fulmen.server import logprobs
from fulmen.server.choices import Choice, as_one_delta
from fulmen.server.json_text import Json


class ChatChoice(Choice):
    _last_call: Part | None = None
    _call_count = 0

    def chunk(self, delta: Delta) -> Json | None:
        message = self._message(delta, delta.pieces)
        if message or delta.finish_reason or delta.logprobs or self._delivery.token_ids:
            return self._finished(delta, "delta", message)
        return None

    def whole(self, completion: Completion) -> Json:
        delta = as_one_delta(completion)
        message = self._message(delta, ((part, part.text) for part in completion.parts))
        message.setdefault("content", None)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._finished(delta, "message", message)

    def _message(self, delta: Delta, pieces: Iterable[tuple[Part, str]]) -> Json:
        message: Json = {"role": "assistant"} if self._is_first else {}
        if delta or (delta.finish_reason and not delta.completion.parts):
            message["content"] = delta
        for part, text in pieces:
            if part.kind == "reasoning":  # Clients know it under either name.
                text = message.get("reasoning", "") + text
                message["reasoning"] = message["reasoning_content"] = text
            elif part.kind == "tool_call":
                message.setdefault("tool_calls", []).append(self._call(part, text))
        return message

    def _call(self, part: Part, text: str) -> Json:
        """Only a call's first piece has its id and its name."""
        if part is self._last_call:
            return {"index": self._call_count - 1, "function": {"arguments": text}}
        self._last_call = part
        self._call_count += 1
        function = {"name": part.name, "arguments": text}
        return {"index": self._call_count - 1, **part.as_tool_call(), "function": function}

    def _finished(self, delta: Delta, key: str, message: Json) -> Json:
        scores = None
        if delta.logprobs is not None:
            scores = logprobs.chat_logprobs(delta.logprobs, self._spelling, self._name)
        entry = self._entry(delta, key, message, scores)
        if delta.finish_reason == "stop" and self._last_call and self._last_call.is_finished:
            entry["finish_reason"] = "tool_calls"
        return entry


class QuietChatChoice(ChatChoice):
    """For a client that doesn't want the reasoning."""

    def _message(self, delta: Delta, pieces: Iterable[tuple[Part, str]]) -> Json:
        return super()._message(delta, (each for each in pieces if each[0].kind != "reasoning"))
