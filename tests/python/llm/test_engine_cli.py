"""`fulmen generate` and `fulmen chat`, in processes with neither torch nor transformers."""

import os
import subprocess
import sys

import pytest
from checkpoints import greedy, random_model, save, save_reciter
from transformers import AutoModelForCausalLM

from fulmen import LLM, demo
from fulmen.cli import main

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"


def fulmen(*argv, stdin="", encoding="utf-8"):
    script = (
        f"import runpy, sys; sys.path[:] = {sys.path!r}; "
        "sys.modules.update(torch=None, transformers=None, numpy=None); "
        "runpy.run_module('fulmen', run_name='__main__')"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, argv)],
        input=stdin.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": encoding},
        check=False,
    )


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return save_reciter(tmp_path_factory.mktemp("reciter"), "?, the café was shut.")


def test_generate_prints_the_prompt_and_its_completion(reciter):
    result = fulmen("generate", reciter, "I", "--temperature", "0")
    assert (result.returncode, result.stdout.decode()) == (0, "I, the café was shut.\n")
    assert b" on cpu: " in result.stderr or b" on cuda:0: " in result.stderr
    assert b"tokens/s" in result.stderr


def test_generate_reads_stdin_stops_and_survives_an_ascii_terminal(reciter):
    result = fulmen("generate", reciter, "-", "--stop", " was", stdin="I", encoding="ascii")
    assert (result.returncode, result.stdout) == (0, b"I, the caf?\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["generate", "I", "--device", "cuda:99"], b"can't run on cuda:99"),
        (["generate", "I", "--top-p", "2"], b"top_p is 2"),
        (["generate", "I", "--tokenizer", "./nowhere"], b"there is no folder"),
        (["chat"], b"has no chat template"),
    ],
)
def test_errors_come_without_a_traceback(reciter, flags, message):
    result = fulmen(flags[0], reciter, *flags[1:])
    assert (result.returncode, result.stdout) == (2, b"")
    assert result.stderr.splitlines()[-1].startswith(b"fulmen: error: ")
    assert message in result.stderr


def test_chat_remembers_clears_and_outlives_a_message_that_is_too_long(tmp_path):
    folder = save(random_model("llama"), tmp_path)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    llm = LLM(folder, reproducible=True)

    def reply(text):
        return llm.generate([list(text.encode())], greedy(6))[0].text

    first = reply("s:Hi;u:one;")
    expected = [first, reply(f"s:Hi;u:one;a:{first};u:two;"), reply("s:Hi;u:three;")]
    flags = [
        "--device=cpu",
        "--system-prompt=Hi",
        "--temperature=0",
        "--max-tokens=6",
        "--reproducible",
    ]
    lines = ["one", "", "x" * 200, "two", "/clear", "three", "/exit", "four"]
    result = fulmen("chat", folder, *flags, "--ignore-eos", stdin="\n".join(lines))
    assert result.stdout.decode() == "".join(f"{text}\n" for text in expected)
    assert b"the model's context is 128" in result.stderr
    assert result.returncode == 1


def test_the_demo_ends_with_a_story_if_it_can_get_the_model(tmp_path, monkeypatch, capsys):
    folder = save_reciter(tmp_path / "model", "Once upon a time, the end.")
    monkeypatch.setattr(demo, "MODEL", str(folder))
    assert demo.tell_a_story() == 0
    assert capsys.readouterr().out.endswith("\nOnce upon a time, the end.\n")
    monkeypatch.setattr(demo, "MODEL", str(tmp_path / "nowhere"))
    assert demo.tell_a_story() == 0
    assert "Skipped: there is no folder" in capsys.readouterr().out


SHORT_BENCH = ["--batch", "2", "--input-len", "5", "--output-len", "6", "--rounds", "2"]


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_benchmark_times_both_contenders(tmp_path, capsys, load_format):
    folder = save(random_model("llama"), tmp_path)
    assert main(["bench", "engine", str(folder), "--load-format", load_format, *SHORT_BENCH]) == 0
    printed = capsys.readouterr()
    rows = [line.split() for line in printed.out.splitlines()]
    assert [row[0] for row in rows if len(row) == 4 and float(row[1]) > 0] == [
        "fulmen",
        "transformers",
    ]
    assert ("Checked" in printed.out) == (load_format == "auto")
    assert ("random weights" in printed.err) == (load_format == "dummy")


def test_the_benchmark_does_not_time_a_model_that_disagrees(tmp_path, capsys, monkeypatch):
    folder = save(random_model("llama"), tmp_path)
    other = random_model("qwen2")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: other)
    assert main(["bench", "engine", str(folder), *SHORT_BENCH]) == 2
    assert "error: log-probabilities differ" in capsys.readouterr().err


def test_the_benchmark_runs_alone_without_transformers_and_keeps_to_the_context(reciter):
    result = fulmen("bench", "engine", reciter, *SHORT_BENCH)
    assert result.returncode == 0, result.stderr
    assert b"Timing Fulmen alone" in result.stdout
    assert b"exceed the context" in fulmen("bench", "engine", reciter, "--input-len", "99").stderr
