"""Writes a response: whole, or as its events."""

import time
from collections.abc import Callable, Iterator, Sequence

from fulmen.llm import Completion
from fulmen.llm.results import Part
from fulmen.server.errors import ApiError
from fulmen.server.json_text import Json, encode_json
from fulmen.server.order import Order
from fulmen.server.part_answer import PartAnswer
from fulmen.server.responses.items import ToolKind, output_item, text_part

# For each type of item: how the events that fill it are named, and its text's key when it is done.
_FILLERS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def _head(kind: str, fields: Json) -> str:
    """An event, up to its sequence number."""
    return f'event: {kind}\ndata: {encode_json({"type": kind} | fields)[:-1]},"sequence_number":'


class ResponseAnswer(PartAnswer):
    """`echoed` is the request's own fields. `keep` gets the id and the JSON of the response."""

    def __init__(
        self,
        echoed: Json,
        tools: dict[str, ToolKind],
        keep: Callable[[str, str], None],
        order: Order,
        completions: Sequence[Completion],
    ) -> None:
        super().__init__(order, completions)
        self._tools = tools
        self._keep = keep
        self._id = f"resp_{order.id}"
        envelope = {"id": self._id, "object": "response", "created_at": int(time.time())}
        self._envelope = envelope | echoed | {"model": order.model, "error": None}
        self._count = 0
        self._delta_head: str | None = None

    def whole(self) -> Iterator[str]:
        yield self._finish()[1]

    def opening(self) -> str:
        begun = {"response": self._response("in_progress", [])}
        return self._event("response.created", begun) + self._event("response.in_progress", begun)

    def closing(self) -> str:
        events = "" if self._completion.parts else self._go_to(self._parts[0])
        events += self._go_to(None)
        status, text = self._finish()
        return f'{events}{_head(f"response.{status}", {})}{self._count},"response":{text}}}\n\n'

    def failure(self, error: ApiError) -> str:
        problem = {"error": {"code": "server_error", "message": str(error)}}
        return self._event("response.failed", {"response": self._response("failed", []) | problem})

    @property
    def _parts(self) -> list[Part]:
        """Clients take a response with no item for one that is not over."""
        return self._completion.parts or [Part("content")]

    def _response(self, status: str, output: list[Json]) -> Json:
        state = {"status": status, "output": output, "incomplete_details": None, "usage": None}
        return self._envelope | state

    def _finish(self) -> tuple[str, str]:
        """The status and the JSON. It is stored before the client can ask for it."""
        completion = self._completion
        status = "incomplete" if completion.finish_reason == "length" else "completed"
        response = self._response(status, [self._item(*each) for each in enumerate(self._parts)])
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        read, written = len(completion.prompt_token_ids), len(completion.token_ids)
        response["usage"] = {
            "input_tokens": read,
            "input_tokens_details": {
                "cached_tokens": completion.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
            "total_tokens": read + written,
        }
        text = encode_json(response)
        self._keep(self._id, text)
        return status, text

    def _item(self, index: int, part: Part, status: str | None = None) -> Json:
        is_cut = self._completion.finish_reason == "length" and index == len(self._parts) - 1
        is_whole = part.is_finished if part.kind == "tool_call" else not is_cut
        status = status or ("completed" if is_whole else "incomplete")
        return output_item(part, f"{self._order.id}_{index}", self._tools, status)

    def _event(self, kind: str, fields: Json) -> str:
        self._count += 1
        return f"{_head(kind, fields)}{self._count - 1}}}\n\n"

    def _place(self, item: Json) -> Json:
        place = {"item_id": item["id"], "output_index": self._index}
        return place | {"content_index": 0} if "content" in item else place

    def _filling(self, item: Json) -> tuple[str, Json]:
        """The stem of the names of an item's delta and done events, and what both have."""
        extra: Json = {"logprobs": []} if item["type"] == "message" else {}
        return f"response.{_FILLERS[item['type']][0]}", self._place(item) | extra

    def _open(self, part: Part) -> str:
        item = self._item(self._index, part, "in_progress")
        added = {"output_index": self._index, "item": item}
        events = self._event("response.output_item.added", added)
        if "content" in item:
            added = self._place(item) | {"part": text_part(part, "")}
            events += self._event("response.content_part.added", added)
        stem, fields = self._filling(item)
        # A free-form input is known only once its JSON is whole.
        self._delta_head = None if "input" in item else _head(f"{stem}.delta", fields)
        return events

    def _piece(self, text: str) -> str:
        if self._delta_head is None:
            return ""
        self._count += 1
        return f'{self._delta_head}{self._count - 1},"delta":{encode_json(text)}}}\n\n'

    def _close(self, part: Part) -> str:
        item = self._item(self._index, part)
        stem, fields = self._filling(item)
        text, events = item.get("input", part.text), ""
        if "input" in item:
            events = self._event(f"{stem}.delta", fields | {"delta": text})
        events += self._event(f"{stem}.done", fields | {_FILLERS[item["type"]][1]: text})
        if "content" in item:
            done = self._place(item) | {"part": item["content"][0]}
            events += self._event("response.content_part.done", done)
        done = {"output_index": self._index, "item": item}
        return events + self._event("response.output_item.done", done)
