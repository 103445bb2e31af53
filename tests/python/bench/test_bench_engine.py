"""`fulmen bench engine` on a shape by name, and `fulmen bench serve` on each route beside it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from bench_runs import TINY
from checkpoints import random_model, save
from servers import Server, eventually, save_chat_model

from fulmen.bench.engine import model_shapes, workloads
from fulmen.bench.engine.routes import ROUTES
from fulmen.bench.engine.workloads import Workload
from fulmen.cli import main

SMALL_LOADS = {
    "b200": Workload(3, 40, 8),
    "prefix": Workload(4, 20, 2, 16),
    "prefill": Workload(1, 90, 1),
}


@pytest.fixture(scope="module", autouse=True)
def _miniature():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(model_shapes.MODEL_SHAPES, "tiny", TINY)
        for name, workload in SMALL_LOADS.items():
            patch.setitem(workloads.WORKLOADS, name, workload)
        yield


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    path = tmp_path_factory.mktemp("offline") / "run.json"
    flags = ["--workload", ",".join(SMALL_LOADS), "--json", str(path)]
    assert main(["bench", "engine", "tiny", *flags]) == 0
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    assert main(["bench", "model", "tiny", str(folder)]) == 0
    with Server(folder, "--load-format", "dummy") as started:
        yield started


def test_only_the_shared_tokens_are_shared_and_only_within_a_round():
    rng = Random(0)
    first, second = (SMALL_LOADS["prefix"].prompts(rng, 10**6) for _ in range(2))
    assert {len(prompt) for prompt in first} == {20}
    assert [len({prompt[i] for prompt in first + second}) for i in (0, 15, 16)] == [2, 2, 8]


def test_one_command_gives_a_row(offline):
    saved = json.loads(offline.read_text())
    assert (saved["model"], saved["weights"]) == ("tiny", "bfloat16")
    assert list(saved["workloads"]) == list(SMALL_LOADS)
    assert all(run["tokens_per_s"]["fulmen"] > 0 for run in saved["workloads"].values())


@pytest.mark.parametrize("drafter", ["mtp", *model_shapes.DRAFTER_SHAPES])
def test_a_drafter_of_a_shape_gets_random_weights(drafter, monkeypatch, capsys):
    """The 27B and its drafters keep their layers and their vocabulary, and are made narrow."""
    narrow = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    recurrent = {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    shapes, drafters = model_shapes.MODEL_SHAPES, model_shapes.DRAFTER_SHAPES
    monkeypatch.setitem(shapes, "narrow", shapes["qwen3.5-27b"] | narrow | recurrent)
    config = {"method": "mtp"}
    if drafter in drafters:
        monkeypatch.setitem(drafters, drafter, drafters[drafter] | narrow)
        config = {"model": drafter}
    flags = ["--speculative-config", json.dumps(config | {"adaptive": False})]
    flags += ["--input-len", "2", "--output-len", "3", "--rounds", "1", "--max-model-len", "32"]
    assert main(["bench", "engine", "narrow", *flags]) == 0
    assert "output tokens/s" in capsys.readouterr().out


def test_adapters_are_timed_beside_the_base_model(tmp_path, capsys):
    flags = ["--workload", "b200", "--loras", "2", "--lora-rank", "20"]
    assert main(["bench", "engine", "tiny", *flags, "--json", str(tmp_path / "run.json")]) == 0
    rates = json.loads((tmp_path / "run.json").read_text())["workloads"]["b200"]["tokens_per_s"]
    assert f"keeps {rates['with adapters'] / rates['fulmen']:.0%} of" in capsys.readouterr().out


def test_transformers_gets_the_same_overrides(tmp_path, capsys):
    folder = save(random_model("llama"), tmp_path)
    flags = ['--hf-overrides={"rms_norm_eps": 10.0}', "--output-len=2", "--rounds=1"]
    assert main(["bench", "engine", str(folder), "--dtype=float32", *flags]) == 0
    assert float(re.search(r"by (\S+) on average", capsys.readouterr().out)[1]) < 1e-4


@pytest.mark.parametrize(("window", "pages"), [(None, 7), (20, 2)])
def test_a_request_s_cache_leaves_out_what_is_behind_a_window(window, pages, tmp_path):
    overrides = json.dumps({"model_type": "mistral", "sliding_window": window})
    flags = ["--input-len=100", "--output-len=1", "--rounds=1"]
    flags += ["--cache-per-request", f"--hf-overrides={overrides}", f"--json={tmp_path / 'run'}"]
    assert main(["bench", "engine", "tiny", *flags]) == 0
    saved = json.loads((tmp_path / "run").read_text())["workloads"]["custom"]
    assert saved["cache_bytes"] == pages * 16 * 2 * TINY["head_dim"] * 2


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_gets_the_offline_load_and_is_compared_with_it(route, server, offline, tmp_path):
    flags = ["--route", route, "--offline", str(offline), "--json", str(tmp_path / "run.json")]
    assert main(["bench", "serve", "--base-url", server.url, *flags]) == 0
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["output_tokens_per_s"] * saved["seconds"] == pytest.approx(3 * 8)
    assert saved["total_tokens_per_s"] * saved["seconds"] == pytest.approx(3 * 48)
    rate = json.loads(offline.read_text())["workloads"]["b200"]["tokens_per_s"]["fulmen"]
    assert saved["share_of_offline"] == pytest.approx(saved["output_tokens_per_s"] / rate)


SLOW_LOAD = """
import os, time, fulmen.server.lifecycle as lifecycle
def load(*given, usual=lifecycle.load):
    while not os.path.exists({!r}):
        time.sleep(0.01)
    return usual(*given)
lifecycle.load = load
"""


def test_it_waits_for_a_server_that_is_still_loading(tmp_path, capsys):
    folder, go = save_chat_model(tmp_path / "model"), tmp_path / "go"
    with Server(folder, prelude=SLOW_LOAD.format(str(go)), wait=False) as server:
        bench = ["bench", "serve", "--base-url", server.url, "--num-prompts=1", "--output-len=2"]
        assert main([*bench, "--ready-check-timeout-sec=0"]) == 2
        assert "still loading" in capsys.readouterr().err
        with ThreadPoolExecutor() as pool:
            status = pool.submit(main, [*bench, "--ready-check-timeout-sec=60"])
            eventually(lambda: server.metric("http_responses_total", status="503") > 2)
            go.touch()
            assert status.result() == 0


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["engine", "tiny", "--workload", "b1", "--batch", "2"], "give one or the other"),
        (["engine", "tiny", "--workload", "b32"], "exceed the context, 128 tokens"),
        (["drafts", "tiny", '--speculative-config={"method": "ngram"}'], "exceed the context"),
        (["serve", "--offline", __file__], "has no run of `fulmen bench engine`"),
        (["serve", "--offline", __file__, "--num-prompts", "3"], "sets the whole load"),
    ],
)
def test_bad_flags_are_explained(argv, message, capsys):
    assert main(["bench", *argv]) == 2
    assert message in capsys.readouterr().err


def test_a_shape_is_not_written_over_a_model(tmp_path, capsys):
    (tmp_path / "config.json").write_text("mine")
    assert main(["bench", "model", "tiny", str(tmp_path)]) == 2
    assert "new or empty folder" in capsys.readouterr().err
    assert (tmp_path / "config.json").read_text() == "mine"
