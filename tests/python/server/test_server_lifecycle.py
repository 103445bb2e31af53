"""Starting, draining and failing."""

import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import SLOW_STEPS, Server, command, eventually, save_chat_model

from fulmen.cli import main

ON_AND_ON = {"extra_body": {"ignore_eos": True}}

GATED_LOAD = """
import os, time, fulmen
load = fulmen.LLM.__init__
def gated_load(*arguments, **options):
    while not os.path.exists({gate!r}):
        time.sleep(0.01)
    load(*arguments, **options)
fulmen.LLM.__init__ = gated_load
"""
FAULTY_STEPS = f"""{SLOW_STEPS}
slow_step = Dispatcher.step
def faulty_step(self):
    if self.engine.stats()[0] == 2:
        {{fault}}
    return slow_step(self)
Dispatcher.step = faulty_step
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"), context=8192)


def test_health_succeeds_only_once_the_model_is_ready(folder, tmp_path):
    gate = tmp_path / "gate"
    with Server(folder, prelude=GATED_LOAD.format(gate=str(gate)), wait=False) as server:
        assert server.send("GET", "/health")[0] == 503
        with pytest.raises(openai.InternalServerError, match="still loading"):
            server.complete()
        gate.touch()
        eventually(lambda: server.send("GET", "/health")[0] == 200)
        assert server.complete().usage.completion_tokens
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert server.log.endswith("Serving tiny\nShutting down; open requests: 0\n")


def test_sigterm_ends_a_load(folder, tmp_path):
    prelude = GATED_LOAD.format(gate=str(tmp_path / "never"))
    with Server(folder, prelude=prelude, wait=False) as server:
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(folder):
    with Server(folder, prelude=SLOW_STEPS) as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.complete, max_tokens=250, **ON_AND_ON)
        stream = server.complete(max_tokens=250, stream=True, **ON_AND_ON)
        eventually(lambda: server.metric("num_requests_running") == 2)
        server.process.terminate()
        server.wait_for("Shutting down; open requests: 2")
        assert server.send("GET", "/health")[0] == 503
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.complete()
        assert len(list(stream)) == whole.result().usage.completion_tokens == 250
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("hurry", ["timeout", "second signal"])
def test_a_drain_does_not_wait_for_ever(folder, hurry):
    timeout = 0.2 if hurry == "timeout" else 600
    with Server(folder, f"--shutdown-timeout={timeout}", prelude=SLOW_STEPS) as server:
        stream = server.chat(stream=True, **ON_AND_ON)
        server.process.terminate()
        server.wait_for("Shutting down")
        if hurry == "second signal":
            server.process.terminate()
        with pytest.raises(openai.APIError, match="the server shut down"):
            list(stream)
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise RuntimeError('an illegal memory access')", "an illegal memory access"),
        ("time.sleep(600)", "past --step-timeout"),
    ],
)
def test_a_fault_fails_the_open_requests_and_the_process(folder, fault, message):
    with Server(folder, "--step-timeout=1", prelude=FAULTY_STEPS.format(fault=fault)) as server:
        stream = server.chat(stream=True, **ON_AND_ON)
        with pytest.raises(openai.InternalServerError, match="the engine has failed"):
            server.chat(**ON_AND_ON)
        with pytest.raises(openai.APIError, match="the engine has failed"):
            list(stream)
        assert server.process.wait(30) == 1
        assert message in server.log


def test_without_a_tokenizer_it_serves_token_ids(folder):
    with Server(folder, "--skip-tokenizer-init", "--load-format=dummy") as server:
        extra = {"ignore_eos": True, "return_token_ids": True}
        (choice,) = server.complete([1, 2], max_tokens=3, logprobs=0, extra_body=extra).choices
        assert choice.text == ""
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
        for fields, param in (
            ({"prompt": "a"}, "prompt"),
            ({"stop": "a"}, "stop"),
            ({"response_format": {"type": "json_object"}}, "response_format"),
        ):
            status, answer = server.post("/v1/completions", {"prompt": [1]} | fields)
            assert (status, answer["error"]["param"]) == (400, param)
            assert "tokenizer" in answer["error"]["message"]


def test_what_stops_it_from_starting_is_one_clear_line(folder, tmp_path):
    (tmp_path / "bad.jinja").write_text("{% for %}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            ([tmp_path / "nowhere"], "there is no folder"),
            ([folder, "--chat-template", tmp_path / "bad.jinja"], "the chat template is not valid"),
            ([folder, "--port", taken.getsockname()[1]], "address already in use"),
        ):
            argv = command("serve", "--port=0", "--device=cpu", *arguments)
            result = subprocess.run(argv, capture_output=True, text=True, timeout=120, check=False)
            last = result.stderr.splitlines()[-1]
            assert (result.returncode, last[:15]) == (2, "fulmen: error: "), result.stderr
            assert message in last


@pytest.mark.parametrize("flag", ["--api-key=", "--host=", "--port=70000", "--client-timeout=nan"])
def test_bad_flags_are_refused(flag, capsys):
    with pytest.raises(SystemExit):
        main(["serve", "./nowhere", flag])
    assert f"argument {flag.split('=')[0]}: expected" in capsys.readouterr().err


def test_an_empty_key_in_the_environment_does_not_open_the_server(monkeypatch, capsys):
    monkeypatch.setenv("FULMEN_API_KEY", "")
    assert main(["serve", "./nowhere", "--port=0"]) == 2
    assert "FULMEN_API_KEY is empty" in capsys.readouterr().err
