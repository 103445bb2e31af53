"""The routes of a trainer in another process."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from checkpoints import random_model, save
from servers import SLOW_STEPS, Server, eventually, save_chat_model
from updates import trained

from fulmen.cli import main

ROUTES = ("pause", "resume", "sleep", "wake_up", "update_weights", "reset_prefix_cache")
AWAKE = {"is_paused": False, "is_sleeping": False}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return save_chat_model(root / "old"), save(trained(random_model("llama")), root / "new")


@pytest.fixture(scope="module")
def running(folders):
    flags = ["--enable-trainer-routes", "--enable-sleep-mode", "--max-num-queued-reqs=2"]
    with Server(folders[0], *flags, "--reproducible", key="secret", prelude=SLOW_STEPS) as server:
        yield server


@pytest.fixture
def server(running, folders):
    assert update(running, folders[0]) == (200, AWAKE)
    return running


def update(server, folder):
    return server.post("/update_weights", {"model_path": str(folder)})


def scores(server, count=3):
    options = {"temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    return server.complete("Hello " * 5, max_tokens=count, **options).choices[0].logprobs


def test_the_routes_need_the_flag_and_the_key(server, folders, capsys, monkeypatch):
    calls = [*(("POST", f"/{route}") for route in ROUTES), ("GET", "/is_sleeping")]
    assert {server.send(*call, headers={})[0] for call in calls} == {401}
    with Server(folders[0], "--enable-sleep-mode", key="secret") as plain:
        assert {plain.send(*call)[0] for call in calls} == {404}
    for name in ("FULMEN_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for flags, message in ([], "no key"), (["--api-key=a", "-dp=2"], "replicas"):
        assert main(["serve", str(folders[0]), "--enable-trainer-routes", *flags]) != 0
        assert f"--enable-trainer-routes came with {message}" in capsys.readouterr().err


def test_an_update_waits_for_the_running_requests(server, folders):
    old = scores(server, 100)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(scores, server, 100)
        eventually(lambda: server.metric("num_requests_running") or running.done())
        assert update(server, folders[1]) == (200, AWAKE)
        assert running.result() == old
    assert scores(server).token_logprobs != old.token_logprobs[:3]


def test_a_pause_holds_requests_through_a_sleep_though_they_fill_the_queue(server, folders):
    update(server, folders[1])
    expected = scores(server)
    update(server, folders[0])
    assert server.post("/pause", None) == (200, AWAKE | {"is_paused": True})
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(scores, server) for _ in range(2)]
        eventually(lambda: server.metric("http_requests_open") == 2)
        assert server.post("/sleep?level=2", None)[1]["is_sleeping"]
        assert server.post("/wake_up?tags=weights", None)[1]["is_sleeping"]
        assert update(server, folders[1])[0] == 200
        assert not server.post("/wake_up?tags=kv_cache", None)[1]["is_sleeping"]
        assert not any(each.done() for each in held)
        assert server.post("/resume", None) == (200, AWAKE)
        assert [each.result() for each in held] == [expected] * 2


def test_an_abort_ends_the_running_requests(server):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(scores, server, 480)
        eventually(lambda: server.metric("num_requests_running"))
        assert server.post("/pause?mode=abort", None)[0] == 200
        with pytest.raises(openai.InternalServerError, match="aborted by a trainer"):
            running.result()
    server.post("/resume", None)
    eventually(server.is_idle)


def test_an_engine_that_sleeps_or_lacks_weights_says_so(server):
    server.post("/sleep?level=2", None)
    assert server.send("GET", "/health")[0] == 200
    for message in ("asleep; call wake_up", "lacks 21 weights"):
        status, body = server.post("/v1/completions", {"prompt": "Hi"})
        assert (status, message in body["error"]["message"]) == (503, True)
        server.post("/wake_up", None)


def test_the_prefix_cache_is_reset(server):
    def cached():
        return server.complete("Hello " * 9, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    assert cached() == 0 < cached()
    assert server.post("/reset_prefix_cache", None) == (200, AWAKE)
    assert cached() == 0


def test_bad_calls_change_nothing(server, tmp_path):
    before = scores(server)
    narrow = save(random_model("llama", intermediate_size=64), tmp_path)
    for path, body, message in [
        ("/sleep?level=3", None, 'level is "3"; expected "1" or "2"'),
        ("/sleep?levle=2", None, "did you mean level?"),
        ("/sleep", {"level": 2}, "in the URL's query"),
        ("/pause?mode=keep", None, 'expected "wait" or "abort"'),
        ("/wake_up?tags=all", None, 'expected a list of "weights"'),
        ("/update_weights", {}, "model_path is missing"),
        ("/update_weights", {"model_path": str(tmp_path / "none")}, "has neither"),
        ("/update_weights", {"model_path": str(narrow)}, "has shape [48, 64]; expected [48, 72]"),
    ]:
        status, answer = server.post(path, body)
        assert (status, message in answer["error"]["message"]) == (400, True), answer
    assert scores(server) == before
