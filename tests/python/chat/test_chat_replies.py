"""Reasoning, tool calls and split text, from a model that recites known replies."""

import pytest
from servers import HELLO, MODEL, Server, pad_prompts, save_scripted
from tokenizers import Tokenizer

from fulmen import LLM, SamplingParams

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "}é\\""}}\n</tool_call>'
OTHER_CALL = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
ARGUMENTS = '{"a": "}é\\""}'
REPLIES = {
    "split": "naïve 🦊 你好, END more",
    "thought": "<think>\nHm, 1 < 2.\n</think>\n\nYes.",
    "begun": "So.\n</think>\n\nNo.",
    "calls": f"<think>\nAsk.\n</think>\n\nWait.\n{CALL}\n{OTHER_CALL}",
    "unclosed": f"<think>\nAsk.\n{OTHER_CALL}",
    "bare": '{"name": "f", "parameters": {"a": "b"}}',
}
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
    pad_prompts(folder, comment)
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
    assert ask(qwen, "begun", ending="think") == ("So.", "No.", [], "stop")
    assert ask(qwen, "thought", ending="/think")[:2] == (None, REPLIES["thought"])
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
    pieces = [part.function.arguments for part in parts if part.index == 0]
    assert ("".join(pieces), max(map(len, pieces))) == (ARGUMENTS, 3)
    assert [part.function.name for part in parts if part.id] == ["f", "g"]


def test_a_call_inside_reasoning_that_never_closes_is_a_call(qwen):
    assert ask(qwen, "unclosed", tools=TOOLS) == ("Ask.", None, [("g", "{}")], "tool_calls")


def test_a_reply_that_was_cut_anywhere_can_be_sent_back(qwen):
    extra = {"chat_template_kwargs": {"length": qwen.lengths["calls"]}}
    for count in (1, 4, 20, 46, 48, 52, 60):
        reply = qwen.chat(tools=TOOLS, max_tokens=count, extra_body=extra).choices[0].message
        results = [
            {"role": "tool", "content": "no", "tool_call_id": call.id}
            for call in reply.tool_calls or ()
        ]
        qwen.chat([*HELLO, reply, *results], tools=TOOLS, max_tokens=1)


def test_earlier_calls_are_limited(qwen):
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 128}
    status, answer = qwen.post("/tokenize", {"messages": [reply] * 17})
    assert status == 400
    assert "2176 tool calls; expected at most 2048" in answer["error"]["message"]


def test_a_final_message_is_continued(qwen):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    body = {"messages": messages, "continue_final_message": True}
    assert bytes(qwen.post("/tokenize", body)[1]["tokens"]) == b"[user]Hello[assistant]Well,"
    assert qwen.post("/v1/chat/completions", body | {"max_tokens": 1})[0] == 200
    assert qwen.post("/v1/chat/completions", body | {"add_generation_prompt": True})[0] == 400


def test_the_offline_front_reads_the_same_reply(scripted):
    folder, lengths = scripted
    pad_prompts(folder, "</think> <tool_call>", lengths["calls"], lengths["thought"])
    with LLM(folder, device="cpu", threads=1) as llm:
        (reply,) = llm.chat(HELLO, tools=TOOLS)
        assert (reply.reasoning, reply.text, reply.reasoning_tokens) == ("Ask.", "Wait.", 6)
        functions = [{"name": "f", "arguments": ARGUMENTS}, {"name": "g", "arguments": "{}"}]
        assert [call["function"] for call in reply.tool_calls] == functions
        assert "".join(llm.stream_chat(HELLO, tools=TOOLS)) == "Wait."
        results = [{"role": "tool", "content": text} for text in "12"]
        history = [*HELLO, reply.message, *results]
        variables = {"length": lengths["bare"]}
        # It could otherwise choose to reason, in braces, to the end.
        think = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<think>")
        (forced,) = llm.chat(
            HELLO,
            SamplingParams(max_tokens=50, logit_bias={ord("}"): 500, think: -500}),
            tools=TOOLS[1:],
            tool_choice="required",
            chat_template_kwargs=variables,
        )
        assert forced.tool_calls[0]["function"] == functions[1]
        params = SamplingParams(structured_outputs={"choice": ["Yes.", "No."]})
        (answer,) = llm.chat([*HELLO, results[0]], params)
        assert (answer.reasoning, answer.text) == ("Hm, 1 < 2.", "Yes.")
        assert b'Wait.{"name": "f"' in bytes(llm.chat_prompt(history))
