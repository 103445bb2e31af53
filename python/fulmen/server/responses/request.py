"""Reads a request to /v1/responses."""

import dataclasses
import functools
import json
from typing import Any

from fulmen.chat.text_grammar import TextGrammar
from fulmen.server.agents import ignore_others, read_options
from fulmen.server.dialogue import Dialogue
from fulmen.server.errors import ApiError, unexpected
from fulmen.server.fields import Fields
from fulmen.server.json_text import Json, encode_json
from fulmen.server.options import read_answer_rule
from fulmen.server.order import Order
from fulmen.server.responses.answer import ResponseAnswer
from fulmen.server.responses.items import CUSTOM_KEY, ToolKind, full_name, read_items
from fulmen.server.responses.store import Stored
from fulmen.server.served import Served
from fulmen.server.settings import LONGEST_GRAMMAR, MOST_MESSAGES, MOST_TOOLS

_NOT_SUPPORTED: Json = {
    **dict.fromkeys(("conversation", "prompt", "moderation")),
    "background": False,
    "context_management": [],
    "top_logprobs": 0,
    "truncation": "disabled",
}
_SYNTAXES = {
    "lark": ("Lark grammar", TextGrammar.of_lark),
    "regex": ("regular expression", TextGrammar.of_regex),
}
_WITHOUT_EFFECT = ("stream_options", "max_tool_calls")  # That one counts hosted tools.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "metadata")),
    **dict.fromkeys(("parallel_tool_calls", "store"), True),
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


def _referenced_item(reference: Fields, served: Served, caller: str, outputs: Json) -> Json:
    """An item's id is a prefix, its response's id, and its index. `outputs` caches them."""
    item_id, param = reference.need("id", str), reference.path("id")
    if item_id not in outputs:
        response_id = "resp_" + item_id.partition("_")[2].rpartition("_")[0]
        response = json.loads(served.responses.get(caller, response_id, param).response)
        outputs |= {item["id"]: item for item in response["output"]}
    if not (item := outputs.get(item_id)):
        raise unexpected(param, item_id, "the id of a stored item, once")
    outputs[item_id] = None  # Else a small request could repeat a large item without end.
    return dict(item)


def _items(fields: Fields, served: Served) -> tuple[list[Json], list[Fields]]:
    """The whole conversation, as it is stored and as it is read."""
    items: list[Any] = []
    if (previous := fields.get("previous_response_id", str)) is not None:
        stored = served.responses.get(fields.caller, previous, "previous_response_id")
        items = json.loads(stored.history) + json.loads(stored.response)["output"]
    earlier = len(items)
    if isinstance(text := fields.raw("input"), str):
        items.append({"role": "user", "content": text})
    else:
        outputs: Json = {}
        for given, item in zip(fields.each("input", MOST_MESSAGES), text or (), strict=True):
            is_reference = given.raw("type") == "item_reference" or item.keys() == {"id"}
            items.append(
                _referenced_item(given, served, fields.caller, outputs) if is_reference else item
            )
    if not items:
        raise unexpected("input", text, "a string, or a list of items")
    fields.at_most("input", items, MOST_MESSAGES)
    return items, [Fields(item, f"input[{i - earlier}]") for i, item in enumerate(items)]


def _read_free_form(tool: Fields, name: str, dialogue: Dialogue, classes: set[str]) -> Json:
    """Returns what the model is shown of it. `classes` is `TextGrammar.of_lark`'s."""
    text: Json = {"type": "string"}
    given = tool.optional("format")
    if given.one_of("type", ("text", "grammar"), default="text") == "grammar":
        kind, read = _SYNTAXES[given.one_of("syntax", _SYNTAXES)]
        definition, param = given.need("definition", str), given.path("definition")
        earlier = sum(len(grammar.as_json) for grammar in dialogue.grammars.values())
        if earlier + len(definition) > LONGEST_GRAMMAR:
            raise unexpected(param, definition, f"at most {LONGEST_GRAMMAR} characters in all")
        try:
            dialogue.grammars[name] = read(definition, classes)
        except ValueError as error:
            raise ApiError(f"{param} can't be enforced: {error}", param) from None
        text["description"] = f"Text that follows this {kind}:\n{definition}"
    schema = {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
    return {"parameters": schema | {"additionalProperties": False}, "strict": None}


def _read_tools(fields: Fields, dialogue: Dialogue) -> dict[str, ToolKind]:
    kinds, classes = {}, set[str]()
    for outer in fields.each("tools", MOST_TOOLS):
        namespace, about, tools = None, None, [outer]
        if outer.one_of("type", ("function", "custom", "namespace")) == "namespace":
            namespace, about = dialogue.read_tool_name(outer), outer.get("description", str)
            tools = outer.each("tools", MOST_TOOLS)
        for tool in tools:
            is_custom = tool.one_of("type", ("function", "custom")) == "custom"
            kind = ToolKind(tool.need("name", str), namespace, is_custom)
            description = "\n".join(filter(None, (about, tool.get("description", str))))
            name = full_name(kind.name, namespace)
            function: Json = {"name": name, "description": description or None}
            function |= _read_free_form(tool, name, dialogue, classes) if is_custom else {}
            dialogue.add_tool(tool, "parameters", function)
            kinds[name] = kind
            tool.pass_over(("defer_loading", "output_schema"))
            ignore_others(tool, "tools")
        fields.at_most("tools", kinds, MOST_TOOLS)
    return kinds


def _read_tool_choice(fields: Fields, dialogue: Dialogue) -> None:
    if (choice := dialogue.read_tool_choice(fields)) is None:
        return
    if choice.one_of("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
        dialogue.force_tool(choice)
    else:
        dialogue.allow_tools(choice, choice.each("tools", MOST_TOOLS))


def _read_output(fields: Fields, dialogue: Dialogue) -> None:
    reasoning, text = fields.optional("reasoning"), fields.optional("text")
    dialogue.set_effort(reasoning.get("effort", str))
    reasoning.pass_over(("summary", "generate_summary"))  # The reasoning itself is returned.
    text.only_defaults({"verbosity": "medium"})
    dialogue.answer = read_answer_rule(fields, (text, "format"))
    if "message.output_text.logprobs" in (fields.get("include", list) or ()):
        raise ApiError(
            "include asks for log-probabilities; /v1/chat/completions has them", "include"
        )
    ignore_others(reasoning)
    ignore_others(text)


def read_response(fields: Fields, served: Served) -> Order:
    served.read_name(fields)
    items, given = _items(fields, served)
    dialogue = Dialogue(messages=read_items(given), names={"prompt": "input"})
    if instructions := fields.get("instructions", str):
        dialogue.messages.insert(0, {"role": "system", "content": instructions})
    tools = _read_tools(fields, dialogue)
    _read_tool_choice(fields, dialogue)
    _read_output(fields, dialogue)
    dialogue.read_template_options(fields)
    options, delivery = read_options(fields)
    if (limit := fields.get("max_output_tokens", int)) is not None:
        options["max_tokens"], dialogue.names["max_tokens"] = limit, "max_output_tokens"
    fields.only_defaults(_NOT_SUPPORTED)
    fields.pass_over(_WITHOUT_EFFECT)
    ignore_others(fields)

    history = encode_json(items) if fields.flag("store", default=True) else None
    caller = fields.caller  # So that `keep` doesn't hold the whole body.

    def keep(response_id: str, response: str) -> None:
        if history is not None:
            served.responses.put(caller, response_id, Stored(history, response))

    echoed = {
        k: usual if (value := fields.raw(k)) is None else value for k, usual in _ECHOED.items()
    }
    answer = functools.partial(ResponseAnswer, echoed, tools, keep)
    order = dialogue.order(fields, served, options, delivery, answer)
    return dataclasses.replace(order, is_stored=history is not None)


def get_response(fields: Fields, served: Served) -> object:
    fields.only_defaults({"stream": "false"})
    return json.loads(served.responses.get(fields.caller, fields.need("id", str), "id").response)


def delete_response(fields: Fields, served: Served) -> object:
    response_id = fields.need("id", str)
    served.responses.get(fields.caller, response_id, "id")
    served.responses.delete(fields.caller, response_id)
    return {"id": response_id, "object": "response", "deleted": True}
