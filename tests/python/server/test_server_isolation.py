"""One client can't read another's prompts, use up the server, or make others wait."""

import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import command_of, descendants
from servers import Server, eventually, save_chat_model

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS_SCHEMA = {"type": "integer", "multipleOf": 99999989}
# With a cap on memory, a request that takes too much fails instead of slowing the machine.
CAP = """
import resource, fulmen.server.settings
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
fulmen.server.settings.GRAMMAR_SECONDS = 0.3
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"), context=4096)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--api-key", "one", "two", "--client-timeout=2", "--num-gpu-blocks-override=512"]
    flags += ["--max-answer-logprobs=200000", "--max-num-queued-tokens=20000", "--max-num-seqs=40"]
    with Server(folder, *flags, prelude=CAP, key="one") as server:
        yield server


def peak_growth(server, work):
    """In megabytes."""
    folder = Path(f"/proc/{server.process.pid}")

    def resident(name):
        return int(re.search(rf"{name}:\s+(\d+)", (folder / "status").read_text())[1]) / 1e3

    (folder / "clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


@pytest.mark.parametrize("path", [TEXT, CHAT, "/v1/responses", "/v1/messages"])
def test_keys_and_salts_share_no_pages(server, path):
    text = f"{path[4:]}: my password is long enough to fill several pages of the cache."
    key = {TEXT: "prompt", "/v1/responses": "input"}.get(path)
    body = {key: text} if key else {"messages": [{"role": "user", "content": text}]}

    def is_cached(headers, **fields):
        answer = server.send("POST", path, body | fields | {"max_tokens": 1}, headers)[1]
        return re.search(r'"(?:cached|cache_read_input)_tokens":(\d+)', answer)[1] != "0"

    one, two = {"Authorization": "Bearer one"}, {"x-api-key": "two"}
    asked = [(one, {}), (two, {}), (one, {"cache_salt": "a"}), (two, {"cache_salt": "a"})]
    asked.append((one, {"cache_salt": "\ud800"}))
    assert [is_cached(headers, **salt) for headers, salt in asked] == [False] * 5
    assert [is_cached(headers, **salt) for headers, salt in asked] == [True] * 5
    assert is_cached({"x-api-key": "one"})


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (TEXT, {"prompt": "a " * 4_000_000}, "prompt has 8000000 characters"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 8_000_000}]}, "characters"),
        (TEXT, {"prompt": [1] * 4000, "n": 128, "prompt_logprobs": 20}, "10752000 log-prob"),
        (TEXT, {"prompt": "a", "metadata": [[]] * 1_000_000}, "opening brackets"),
        (TEXT, {"prompt": "a", "n": 32, "logprobs": 20, "max_tokens": 400}, "grew past"),
    ],
    ids=["text", "message", "prompt_logprobs", "lists", "logprobs"],
)
def test_a_request_past_a_budget_is_refused_in_little_memory(server, path, body, message):
    def refuse():
        status, answer = server.post(path, body | {"ignore_eos": True})
        assert (status, message in answer["error"]["message"]) == (400, True), answer

    assert peak_growth(server, refuse) < 100
    eventually(server.is_idle)


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_answer_is_never_held_whole(server, stream):
    body = {"prompt": list(range(300)), "max_tokens": 1, "prompt_logprobs": 20, "n": 30}
    texts = []

    def ask():
        texts.append(server.send("POST", TEXT, body | {"stream": stream})[1])

    assert peak_growth(server, ask) < len(texts[0]) / 1e6 * 0.9
    chunks = texts[0].replace("data: ", "").split("\n\n")[:-2] if stream else texts
    choices = [choice for chunk in chunks for choice in json.loads(chunk)["choices"]]
    assert len(choices) == 30
    assert all(choice["prompt_logprobs"] == choices[0]["prompt_logprobs"] for choice in choices)
    assert all(str(i) in entry for i, entry in enumerate(choices[0]["prompt_logprobs"]) if i)


def test_long_prompts_fill_their_budget_and_leave_room_for_short_ones(server):
    long = {"prompt": [[1] * 3000] * 6, "max_tokens": 1000, "ignore_eos": True, "priority": 1}
    with server.open_socket(TEXT, long):
        eventually(lambda: server.metric("num_requests_running"))
        status, answer = server.post(TEXT, long)
        assert (status, "18000 tokens open" in answer["error"]["message"]) == (429, True)
        assert server.complete(max_tokens=1).usage.completion_tokens == 1
    eventually(server.is_idle)


def test_many_queued_choices_come_and_go_in_little_time_and_memory(server):
    body = {"prompt": [1] * 60, "n": 128, "max_tokens": 3000, "ignore_eos": True}
    body |= {"frequency_penalty": 1, "stream": True}

    def come_and_go():
        links = [server.open_socket(TEXT, body) for _ in range(200)]
        eventually(lambda: server.metric("http_requests_open") == 200)
        before = server.metric("process_cpu_seconds_total")
        for link in links:
            link.close()
        eventually(server.is_idle)
        assert server.metric("process_cpu_seconds_total") - before < 1

    assert peak_growth(server, come_and_go) < 60


# Logs the most requests that a turn of the loop starts and cancels, and choices that it makes.
TURNS = """
import asyncio.base_events, collections, sys
from fulmen.llm.dispatch import Dispatcher, OutputProcessor
counts, most = collections.Counter(), collections.Counter()
def count(owner, name):
    usual = getattr(owner, name)
    setattr(owner, name, lambda *a, **k: counts.update([name]) or usual(*a, **k))
count(Dispatcher, "submit"), count(Dispatcher, "cancel"), count(OutputProcessor, "__init__")
def turn(loop, usual=asyncio.base_events.BaseEventLoop._run_once):
    usual(loop)
    if counts - most:
        most.update(counts - most)
        print("turns", most["submit"], most["cancel"], most["__init__"], file=sys.stderr)
    counts.clear()
asyncio.base_events.BaseEventLoop._run_once = turn
"""


def test_a_burst_of_requests_comes_and_goes_in_short_turns_of_the_event_loop(folder):
    body = {"prompt": [1] * 60, "n": 128, "max_tokens": 3000, "ignore_eos": True, "stream": True}
    with Server(folder, "--max-num-seqs=4", prelude=TURNS) as server:
        server.process.send_signal(signal.SIGSTOP)  # So that it meets all of them at once.
        links = [server.open_socket(TEXT, body) for _ in range(300)]
        server.process.send_signal(signal.SIGCONT)
        eventually(lambda: server.metric("num_requests_waiting") == 300 * 128 - 4)
        server.process.send_signal(signal.SIGSTOP)
        for link in links:
            link.close()
        server.process.send_signal(signal.SIGCONT)
        eventually(server.is_idle)
        counts = re.findall(r"turns (\d+) (\d+) (\d+)", server.log)[-1]
        assert all(0 < int(count) <= 64 for count in counts), counts


def test_connections_that_say_nothing_or_half_a_header_are_closed(server):
    links = [socket.create_connection(("127.0.0.1", server.port), 30) for _ in range(2)]
    links[1].sendall(b"GET /health HTTP/1.1\r\nHost: te")
    for link in links:
        with link:
            assert link.recv(1) == b""


def structured(server, wanted, **fields):
    return server.post(TEXT, {"prompt": "a", "structured_outputs": wanted} | fields)


def test_slow_grammars_hold_up_no_others_and_end_with_the_server(folder):
    with Server(folder, "--shutdown-timeout=0") as server:
        bodies = [
            {"prompt": "a", "structured_outputs": {"json": ENDLESS_SCHEMA | {"title": str(i)}}}
            for i in range(5)
        ]
        links = [server.open_socket(TEXT, body) for body in bodies]
        eventually(lambda: server.metric("http_requests_open") == 5)
        assert structured(server, {"choice": ["yes"]})[1]["choices"][0]["text"] == "yes"
        assert server.metric("http_requests_open") == 5
        processes = descendants(server.process.pid)
        assert len(processes) > 1
        server.process.terminate()
        assert server.process.wait(30) == 0
        for link in links:
            link.close()
    eventually(lambda: not any(map(command_of, processes)), 2)


def test_a_grammar_that_turns_slow_fails_alone_while_others_go_on(server):
    wanted = {"grammar": 'start: s\ns: s s | "c"'}
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(structured, server, wanted, n=8, max_tokens=3000, logit_bias={99: 100})
        eventually(lambda: server.metric("num_requests_running") == 8)
        served = 0
        while not slow.done():
            assert structured(server, {"regex": "a{9}"})[1]["choices"][0]["text"] == "a" * 9
            served += 1
            time.sleep(0.1)
        status, answer = slow.result()
    assert served > 1
    assert "is too complex" in answer["error"]["message"]
    assert (status, answer["error"]["param"]) == (400, "structured_outputs")
