"""Reads a request to /v1/messages, or to its count_tokens."""

import itertools

from fulmen.chat.conversation import joined
from fulmen.chat.literals import to_json
from fulmen.server.agents import ignore_others, read_options
from fulmen.server.dialogue import Dialogue
from fulmen.server.errors import ApiError, unexpected
from fulmen.server.fields import Fields
from fulmen.server.json_text import Json
from fulmen.server.messages.answer import NO_THREADS, MessageAnswer
from fulmen.server.options import read_answer_rule, read_texts
from fulmen.server.order import Order
from fulmen.server.served import Served
from fulmen.server.settings import MOST_MESSAGES, MOST_STOP_STRINGS, MOST_TOOLS

_NOT_SUPPORTED: Json = {"container": None, "compaction": None, "mcp_servers": []}
_WITHOUT_EFFECT = ("cache_control", "metadata", "service_tier", "speed", "inference_geo")
_TEXT_BLOCKS = ("text", "document", "search_result", "tool_reference")
_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
# Claude Code's first line is for Anthropic's accounts. It changes with each request, and so would
# keep all that follows out of the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def _blocks(fields: Fields, key: str) -> list[Fields]:
    value = fields.raw(key)
    if isinstance(value, str):
        return [Fields({"type": "text", "text": value})]
    if not isinstance(value, list | None):
        raise unexpected(fields.path(key), value, "a string or a list of blocks")
    return fields.each(key, MOST_MESSAGES)


def _text(block: Fields) -> str:
    kind = block.one_of("type", _TEXT_BLOCKS)
    if kind in ("text", "tool_reference"):
        return block.need("text" if kind == "text" else "tool_name", str)
    block.optional("citations").only_defaults({"enabled": False})
    if kind == "search_result":
        about, text = block.get("source", str), _content(block)
    else:
        about, source = block.get("context", str), block.inner("source")
        is_plain = source.one_of("type", ("text", "content")) == "text"
        text = source.need("data", str) if is_plain else _content(source)
    return "\n".join(filter(None, (block.get("title", str), about, text)))


def _content(owner: Fields) -> str:
    return "\n".join(map(_text, _blocks(owner, "content")))


def _result(block: Fields) -> Json:
    text = _content(block)
    content = f"Error: {text}" if block.flag("is_error") else text
    return {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": content}


def _reply(blocks: list[Fields]) -> Json:
    reply: Json = {"role": "assistant", "content": [], "reasoning": "", "tool_calls": []}
    for block in blocks:
        kind = block.one_of("type", ("text", "thinking", "redacted_thinking", "tool_use"))
        if kind == "text":
            reply["content"].append(_text(block))
        elif kind == "thinking":
            reply["reasoning"] = joined(reply["reasoning"], block.need("thinking", str))
        elif kind == "tool_use":
            call = {"id": block.need("id", str), "name": block.need("name", str)}
            reply["tool_calls"].append(call | {"arguments": block.need("input", dict)})
    return reply


def _messages_of(message: Fields) -> list[Json]:
    role = message.one_of("role", ("user", "assistant", "system"))
    if message.raw("content") is None:
        raise unexpected(message.path("content"), None, "a string or a list of blocks")
    blocks = _blocks(message, "content")
    if role == "assistant":
        return [_reply(blocks)]
    messages: list[Json] = []
    for are_results, run in itertools.groupby(blocks, lambda b: b.raw("type") == "tool_result"):
        if are_results:
            messages += map(_result, run)
        else:
            messages.append({"role": role, "content": list(map(_text, run))})
    return messages


def _read_messages(fields: Fields) -> Dialogue:
    messages = [m for given in fields.each("messages", MOST_MESSAGES) for m in _messages_of(given)]
    fields.at_most("messages", messages, MOST_MESSAGES)
    # A last reply is the start of the answer.
    is_prefill = bool(messages) and messages[-1]["role"] == "assistant"
    is_prefill = is_prefill and not messages[-1]["tool_calls"]
    if is_prefill and not any(messages[-1]["content"]):
        is_prefill, messages = False, messages[:-1]
    if not messages:
        raise unexpected("messages", fields.raw("messages"), "at least one message with content")
    texts = map(_text, _blocks(fields, "system"))
    kept = (text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts)
    if system := list(filter(None, kept)):
        messages.insert(0, {"role": "system", "content": system})
    return Dialogue(messages=messages, continue_final_message=is_prefill)


def _read_tools(fields: Fields, dialogue: Dialogue) -> None:
    for tool in fields.each("tools", MOST_TOOLS):
        tool.one_of("type", ["custom"], default="custom")
        function = {}
        if examples := tool.get("input_examples", list):
            about = tool.get("description", str) or ""
            function["description"] = f"{about}\nExamples of its input: {to_json(examples)}"
        dialogue.add_tool(tool, "input_schema", function)
        tool.pass_over(("cache_control", "defer_loading", "eager_input_streaming"))
        ignore_others(tool, "tools")
    choice = fields.optional("tool_choice")
    kind = choice.one_of("type", _CHOICES, default="auto")
    dialogue.tool_choice = _CHOICES[kind]
    dialogue.parallel_calls = not choice.flag("disable_parallel_tool_use")
    if kind == "tool":
        dialogue.force_tool(choice)


def _read_dialogue(fields: Fields, served: Served) -> Dialogue:
    served.read_name(fields)
    if fields.raw("thread") is not None:
        message = "thread is not supported; expected the whole conversation in messages"
        raise ApiError(message, "thread", code=NO_THREADS)
    dialogue = _read_messages(fields)
    _read_tools(fields, dialogue)
    output = fields.optional("output_config")
    dialogue.set_effort(output.get("effort", str))
    if fields.raw("thinking") is not None:
        kind = fields.inner("thinking").one_of("type", ("enabled", "adaptive", "disabled"))
        dialogue.set_thinking(kind != "disabled")
    dialogue.read_template_options(fields)
    dialogue.answer = read_answer_rule(fields, (fields, "output_format"), (output, "format"))
    ignore_others(output)
    for edit in fields.optional("context_management").each("edits", MOST_TOOLS):
        # The template decides which reasoning a later turn sees.
        if not (kind := edit.need("type", str)).startswith("clear_thinking"):
            raise unexpected(edit.path("type"), kind, "clear_thinking, as nothing else is edited")
    fields.only_defaults(_NOT_SUPPORTED)
    fields.pass_over(_WITHOUT_EFFECT)
    return dialogue


def read_message(fields: Fields, served: Served) -> Order:
    dialogue = _read_dialogue(fields, served)
    options, delivery = read_options(fields)
    options["stop"] += read_texts(fields, "stop_sequences", MOST_STOP_STRINGS)
    budget = fields.optional("thinking").get("budget_tokens", int)
    if budget is not None and served.chat_format.reasoning:
        options["thinking_token_budget"] = budget
        dialogue.names["thinking_token_budget"] = "thinking.budget_tokens"
    ignore_others(fields)
    return dialogue.order(fields, served, options, delivery, MessageAnswer)


def count_tokens(fields: Fields, served: Served) -> Json:
    _, tokens = _read_dialogue(fields, served).encode(fields, served, must_fit=False)
    ignore_others(fields)
    return {"input_tokens": len(tokens)}
