"""gpt-oss's channels: read from a model that recites them, and forced on a random one."""

import itertools
import json

import jsonschema
import pytest
from checkpoints import EOS, byte_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from servers import HELLO, MODEL, Server, save_chat_model, save_scripted
from test_server_structured import SCHEMA, TOOLS
from tokenizers import Tokenizer

from fulmen.chat.formats.harmony import HarmonyReader
from fulmen.chat.reader import Reasoning
from fulmen.server.tools import HARMONY, Tool, ToolUse

TAGS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
THOUGHT = "<|channel|>analysis<|message|>Hm, 1 < 2.<|end|><|start|>assistant"
ARGUMENTS = '{"city": "}é"}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"
# Each reply, and its reasoning, content and calls.
REPLIES = {
    f"{THOUGHT}<|channel|>final<|message|>Yes.": ("Hm, 1 < 2.", "Yes.", []),
    THOUGHT + CALL: ("Hm, 1 < 2.", "", [("weather", ARGUMENTS)]),
    " to=functions.time<|channel|>commentary json<|message|>{}": ("", "", [("time", "{}")]),
    f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{CALL}": (
        "",
        "Wait.",
        [("weather", ARGUMENTS)],
    ),
    "<|channel|>analysis to=python<|message|>2 + 2": ("2 + 2", "", []),
    f"{THOUGHT}<|channel|>fin": ("Hm, 1 < 2.", "", []),
    "No header.": ("", "No header.", []),
}
TEMPLATE = "{# <|channel|>final #}{{ 'x' * length }}{{ messages[-1].thinking }}"


def make_tags_special(folder):
    tokenizer = Tokenizer.from_str(byte_tokenizer().to_str())
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


@given(st.sampled_from(list(REPLIES)), st.lists(st.integers(0, 200), max_size=12))
def test_a_reply_reads_the_same_however_it_is_cut(reply, cuts):
    use = ToolUse([Tool(name, {}, False) for name in ("weather", "time")], HARMONY, False, True)
    reader, cuts = HarmonyReader(Reasoning.NONE, use), [0, *sorted(cuts), 999]
    parts = [reader.push(reply[a:b], is_last=b == 999) for a, b in itertools.pairwise(cuts)]
    calls = [call for part in parts for call in part.calls]
    whole = [
        (c.name, "".join(x.arguments for x in calls if x.index == c.index)) for c in calls if c.name
    ]
    assert (
        "".join(x.reasoning for x in parts),
        "".join(x.content for x in parts),
        whole,
    ) == REPLIES[reply]


def test_the_server_sorts_the_channels(tmp_path):
    lengths = save_scripted(tmp_path, {reply: reply for reply in REPLIES}, TAGS)
    make_tags_special(tmp_path)
    with Server(tmp_path) as server:
        for reply, (reasoning, content, calls) in REPLIES.items():
            options = {
                "temperature": 0,
                "extra_body": {"chat_template_kwargs": {"length": lengths[reply]}},
            }
            (choice,) = server.chat(
                tools=[*TOOLS[1:], {"type": "function", "function": {"name": "weather"}}], **options
            ).choices
            message = choice.message
            assert (getattr(message, "reasoning", ""), message.content or "") == (
                reasoning,
                content,
            )
            assert [
                (c.function.name, c.function.arguments) for c in message.tool_calls or ()
            ] == calls
            assert choice.finish_reason == ("tool_calls" if calls else "stop")
        earlier = [*HELLO, {"role": "assistant", "content": "", "reasoning": "abc"}]
        body = {"model": MODEL, "messages": earlier, "chat_template_kwargs": {"length": 2}}
        assert server.post("/tokenize", body)[1]["count"] == 5


@pytest.mark.parametrize("thinks", [False, True])
def test_a_random_model_is_held_to_schemas_and_calls(thinks, tmp_path):
    make_tags_special(save_chat_model(tmp_path))
    bias = {EOS + 1 + TAGS.index("<|end|>"): 8, ord("a"): 9 if thinks else -9}
    options = {"seed": 1, "logit_bias": bias, "extra_body": {"chat_template_kwargs": {"length": 3}}}
    with Server(tmp_path) as server:
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
        answer = server.chat(response_format=wanted, **options).choices[0].message
        caller = server.chat(tools=TOOLS[:1], tool_choice="required", **options).choices[0].message
    jsonschema.validate(json.loads(answer.content), SCHEMA)
    jsonschema.validate(json.loads(caller.tool_calls[0].function.arguments), SCHEMA)
    assert hasattr(answer, "reasoning") == hasattr(caller, "reasoning") == thinks
