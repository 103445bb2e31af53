"""Adapters that clients choose by `model`."""

import json
import shlex

import pytest
from adapters import save_adapter
from checkpoints import greedy, random_model
from servers import HELLO, MODEL, Server, save_chat_model

from fulmen import LLM
from fulmen.cli import main


def test_every_route_takes_the_adapter_that_model_names(tmp_path):
    folder = save_chat_model(tmp_path / "model")
    a, b = (save_adapter(random_model("llama"), tmp_path / x, i) for i, x in enumerate("ab"))
    with LLM(folder, enable_lora=True) as llm:
        prompt = llm.chat_prompt(HELLO)
        made = llm.generate([prompt] * 3, greedy(6, ignore_eos=False), lora_request=[None, a, b])
    texts = dict(zip((MODEL, "a", "org/b"), (each.text for each in made), strict=True))
    assert len(set(texts.values())) == 3

    modules = [f"a={a.path}", json.dumps({"name": "org/b", "path": str(b.path)})]
    with Server(folder, "--enable-lora", "--lora-modules", *modules) as server:
        client = server.client
        cards = {card.id: getattr(card, "parent", None) for card in client.models.list()}
        assert cards == {MODEL: None, "a": MODEL, "org/b": MODEL}
        assert client.models.retrieve("org/b").id == "org/b"
        for model, text in texts.items():
            options = {"model": model, "temperature": 0}
            completion = client.completions.create(prompt=prompt, max_tokens=6, **options)
            assert (completion.model, completion.choices[0].text) == (model, text)
            chat = client.chat.completions.create(messages=HELLO, max_tokens=6, **options)
            response = client.responses.create(input=HELLO, max_output_tokens=6, **options)
            _, message = server.post("/v1/messages", {"messages": HELLO, "max_tokens": 6} | options)
            replies = (chat.choices[0].message.content, response.output_text)
            assert {x.strip() for x in (*replies, message["content"][0]["text"])} == {text.strip()}
        assert server.post("/tokenize", {"model": "a", "prompt": "x"})[0] == 200
        assert server.post("/v1/completions", {"model": str(a.path), "prompt": "x"})[0] == 404


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-modules a=./a", "without --enable-lora"),
        ("--enable-lora --lora-modules a", "expected NAME=PATH"),
        ("--enable-lora --lora-modules a=./a a=./b", "reuses the name a"),
        ("--enable-lora --served-model-name a --lora-modules a=./a", "reuses the name a"),
    ],
)
def test_bad_flags_are_explained(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["serve", "./nowhere", "--port=0", *shlex.split(flags)]))
    assert message in capsys.readouterr().err
