"""gpt-oss's channels, from a model that recites them."""

import io

import pytest
from checkpoints import byte_tokenizer
from servers import HELLO, Server, pad_prompts, save_scripted
from tokenizers import Tokenizer

from fulmen import LLM, SamplingParams
from fulmen.cli import main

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
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("time", "weather")]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    lengths = save_scripted(folder, {reply: reply for reply in REPLIES}, TAGS)
    tokenizer = Tokenizer.from_str(byte_tokenizer().to_str())
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    pad_prompts(folder, "<|channel|>final", first=min(lengths.values()))
    return folder, lengths


def test_the_server_sorts_the_channels(scripted):
    folder, lengths = scripted
    with Server(folder) as server:
        for reply, expected in REPLIES.items():
            extra = {"chat_template_kwargs": {"length": lengths[reply]}}
            (choice,) = server.chat(HELLO, tools=TOOLS, temperature=0, extra_body=extra).choices
            message = choice.message
            calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
            assert (getattr(message, "reasoning", ""), message.content or "", calls) == expected
            assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_the_command_line_prints_the_answer_alone(scripted, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    assert main(["chat", str(scripted[0]), "--device=cpu", "--threads=1"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "Yes.\n"
    assert "Hm, 1 < 2.\n" in printed.err


def test_offline_grammars_follow_the_channels(scripted):
    with LLM(scripted[0], device="cpu", threads=1) as llm:
        params = SamplingParams(structured_outputs={"choice": ["No."]})
        (answer,) = llm.chat(HELLO, params)
        (caller,) = llm.chat(HELLO, tools=TOOLS[:1], tool_choice="required")
    assert answer.message == {"role": "assistant", "content": "No.", "reasoning": "Hm, 1 < 2."}
    assert caller.tool_calls[0]["function"] == {"name": "time", "arguments": "{}"}
