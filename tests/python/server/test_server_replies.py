"""Reasoning, tool calls and split text, from a model that recites known replies."""

import json

import pytest
from checkpoints import byte_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import HELLO, MODEL, Server, save_scripted

from fulmen.chat.reader import Reasoning, ReplyReader
from fulmen.llm.text import Detokenizer
from fulmen.server.tools import HERMES, LLAMA, Tool, ToolUse, detect_format

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "}é\\""}}\n</tool_call>'
OTHER_CALL = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
ARGUMENTS = '{"a": "}é\\""}'
REPLIES = {
    "split": "naïve 🦊 你好, END more",
    "thought": "<think>\nHm, 1 < 2.\n</think>\n\nYes.",
    "begun": "So.\n</think>\n\nNo.",
    "calls": f"<think>\nAsk.\n</think>\n\nWait.\n{CALL}\n{OTHER_CALL}",
    "bare": '{"name": "f", "parameters": {"a": "b"}}',
}
# The prompt's length picks the reply. The comments are what the server goes by.
TEMPLATE = "{# COMMENT #}{{ 'x' * (length - (1 if ending else 0)) }}{{ ending }}"
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in "fg"
]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_scripted(folder, REPLIES)


def serve(scripted, comment):
    folder, lengths = scripted
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("COMMENT", comment))
    server = Server(folder)
    server.lengths = lengths
    return server


@pytest.fixture(scope="module")
def qwen(scripted):
    with serve(scripted, "</think> <tool_call>") as server:
        yield server


@pytest.fixture(scope="module")
def llama(scripted):
    with serve(scripted, 'ipython "parameters"') as server:
        yield server


def ask(server, reply, ending="", extra=None, **options):
    """Reasoning, content, calls and the finish reason, once a stream is known to give the same."""
    variables = {"length": server.lengths[reply], "ending": ending}
    options |= {"temperature": 0, "extra_body": {"chat_template_kwargs": variables} | (extra or {})}
    with server.client.chat.completions.stream(model=MODEL, messages=HELLO, **options) as stream:
        for _ in stream:
            pass
        gathered = stream.current_completion_snapshot
    found = []
    for response in (server.chat(**options), gathered):
        message = response.choices[0].message
        calls = message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        reasoning = getattr(message, "reasoning", None)
        assert reasoning == getattr(message, "reasoning_content", None)
        named = [(call.function.name, call.function.arguments) for call in calls]
        found.append((reasoning, message.content, named, response.choices[0].finish_reason))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    ("stop", "text"),
    [(None, REPLIES["split"]), ("na", ""), ("END", "naïve 🦊 你好, "), (["🦊 你", "e!"], "naïve ")],
)
def test_characters_come_whole_and_stop_strings_not_at_all(qwen, stop, text):
    assert ask(qwen, "split", stop=stop) == (None, text, [], "stop")
    prompt = [1] * qwen.lengths["split"]
    chunks = qwen.complete(prompt, max_tokens=99, temperature=0, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_reasoning_comes_apart_from_the_answer(qwen, llama):
    assert ask(qwen, "thought") == ("Hm, 1 < 2.", "Yes.", [], "stop")
    assert ask(qwen, "thought", max_tokens=4) == ("Hm", None, [], "length")
    assert ask(qwen, "begun", ending="<think>") == ("So.", "No.", [], "stop")
    assert ask(qwen, "thought", ending="</think>")[:2] == (None, REPLIES["thought"])
    assert ask(llama, "thought")[:2] == (None, REPLIES["thought"])


def test_qwen_s_calls(qwen):
    calls = [("f", ARGUMENTS), ("g", "{}")]
    assert ask(qwen, "calls", tools=TOOLS) == ("Ask.", "Wait.", calls, "tool_calls")
    assert ask(qwen, "calls", tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
    unread = ("Ask.", f"Wait.\n{CALL}\n{OTHER_CALL}", [], "stop")
    assert ask(qwen, "calls", tools=TOOLS, tool_choice="none") == unread
    assert ask(qwen, "calls", tools=TOOLS, max_tokens=48)[2:] == ([("f", '{"a')], "length")


def test_llama_s_calls(llama):
    assert ask(llama, "bare", tools=TOOLS) == (None, None, [("f", '{"a": "b"}')], "tool_calls")
    assert ask(llama, "bare", tools=TOOLS[1:]) == (None, REPLIES["bare"], [], "stop")
    assert ask(llama, "split", tools=TOOLS) == (None, REPLIES["split"], [], "stop")


def test_arguments_are_streamed_as_they_come(qwen):
    extra = {"chat_template_kwargs": {"length": qwen.lengths["calls"]}}
    chunks = qwen.chat(tools=TOOLS, temperature=0, stream=True, extra_body=extra)
    parts = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [part.function.arguments for part in parts if part.index == 0] == list(ARGUMENTS)
    assert [part.function.name for part in parts if part.id] == ["f", "g"]


def read(pieces, call_format):
    use = ToolUse([Tool(name, {}, False) for name in "fg"], call_format, False, True)
    reader = ReplyReader(Reasoning.POSSIBLE, use)
    parts = [reader.push(piece, is_last=False) for piece in pieces]
    parts.append(reader.push("", is_last=True))
    calls = []
    for call in (call for part in parts for call in part.calls):
        if call.name:
            calls.append([call.name, ""])
        calls[call.index][1] += call.arguments
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


@pytest.mark.parametrize(
    ("call_format", "text", "content", "calls"),
    [
        (HERMES, "  a <tool b <think> ", "  a <tool b <think> ", []),
        (HERMES, f"{OTHER_CALL}\n", "", [["g", "{}"]]),
        (HERMES, f"a\n{OTHER_CALL}\nb", "a\nb", [["g", "{}"]]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}', "", [["f", '{"a": 1}']]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [["f", "{}"]]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [["f", "{}"]]),
        (HERMES, '<tool_call>{"name":"f","arguments":{},"id":"}"}</tool_call>', "", [["f", "{}"]]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {}\n</tool_call>', "", [["f", "{}"]]),
        (
            HERMES,
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>\\\\"}}</tool_call>',
            "",
            [["f", '{"a": "</tool_call>\\\\"}']],
        ),
        (HERMES, '<tool_call>\n{"name": "h", "arguments": {}}\n</tool_call>', None, []),
        (HERMES, "<tool_call>f(1)</tool_call>", None, []),
        (HERMES, '<tool_call>\n{"name": "f', None, []),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {}}', "", [["f", "{}"]]),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', "", [["g", "{}"]]),
        (LLAMA, '{"name": "f"}; {"name": "g"}', "", [["f", "{}"], ["g", "{}"]]),
        (LLAMA, '{"name": ["f"]} and so on', None, []),
        (LLAMA, 'See {"name": "f", "parameters": {}}', None, []),
    ],
)
def test_odd_calls_are_read_and_what_is_no_call_is_content(call_format, text, content, calls):
    expected = ("", text if content is None else content, calls)
    assert read([text], call_format) == read(text, call_format) == expected


WORDS = [*'\n <;a{},\\"', "<think>", "</think>", "<tool_call>", "</tool_call>", CALL, OTHER_CALL]
WORDS += ['{"name": "f", "arguments": {', '{"name": "g"}', REPLIES["bare"], "<|python_tag|>"]


@settings(deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(WORDS), max_size=8), st.sampled_from([HERMES, LLAMA]))
def test_a_reply_is_read_the_same_however_it_is_cut(words, call_format):
    text = "".join(words)
    assert read(text, call_format) == read(words, call_format) == read([text], call_format)


def test_a_format_that_only_looks_like_qwen_s_is_not_taken_for_it():
    assert detect_format("<tool_call>\n<function={{ name }}>") is None
    assert detect_format(json.dumps({"parameters": 1})) is None


@pytest.mark.parametrize("filler", [0xFF, 0xE4, 256])
def test_a_long_run_without_a_character_is_not_decoded_again_and_again(filler):
    tokenizer, lengths = byte_tokenizer(), []

    def decode(tokens):
        lengths.append(len(tokens))
        return tokenizer.decode(tokens)

    for count in (*range(28, 36), 500):
        tokens = [*[filler] * count, *"🦊 a".encode()]
        detokenizer = Detokenizer(decode, [ord("a")])
        text = "".join([*map(detokenizer.push, tokens), detokenizer.flush()])
        assert text == tokenizer.decode(tokens)
    assert max(lengths) < 50
