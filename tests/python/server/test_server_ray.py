"""Replicas on a Ray cluster of two nodes, both on this machine's loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import openai
import pytest
from checkpoints import BOS
from processes import command_of, descendants
from prometheus_client.parser import text_string_to_metric_families
from servers import eventually, save_chat_model

from fulmen.ray.affinity import session_of
from fulmen.ray.cluster import place
from fulmen.server.settings import Launch

CLUSTER = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
lean = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
for _ in range(2):
    cluster.add_node(num_cpus=0, object_store_memory=80 * 2**20, **lean)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def user(text):
    return {"role": "user", "content": text}


def test_a_conversation_keeps_its_name_from_turn_to_turn():
    first = {"system": "billing 1", "messages": [user([{"text": "Hi", "cache_control": {}}])]}
    later = {"messages": [{"role": "system", "content": "2"}, user("Hi"), user("More")]}
    assert session_of(first) == session_of(later) == session_of({"input": "Hi"})
    assert session_of({"messages": [user("Ho")]}) != session_of(later)
    assert session_of({"prompt": "a" * 2000}) == session_of({"prompt": ["a" * 3000]})
    assert session_of({"messages": [5], "prompt": 5}) is None


def test_each_gpu_or_group_of_ranks_gets_a_replica():
    def placed(gpus, count=None, **options):
        return place([{"GPU": each} for each in gpus], Launch(None, "", options), count)

    assert placed([8, 3, 0]) == (11, 1)
    assert placed([8, 3, 0], tensor_parallel_size=2) == (5, 2)
    assert placed([8, 3], 4) == (4, 1)
    assert placed([8, 3], device="cpu") == placed([0, 0]) == (2, 0)
    with pytest.raises(ValueError, match="needs 4 GPUs on one node, and the most is 3"):
        placed([3, 3], tensor_parallel_size=4)


@pytest.fixture
def environment(tmp_path):
    """Keeps Ray from reaching out: it would find its own address by an outside one, ask for a
    cloud's metadata if it had no config, and report even that its reports are off."""
    pytest.importorskip("ray.serve")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(tmp_path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_worker_niceness": "0",  # At its usual 15, a busy machine starves them.
        "RAY_raylet_start_wait_time_s": "300",
        "RAY_agent_register_timeout_ms": "300000",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_health_check_timeout_ms": "300000",
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "100",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "100",
        "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "100",
        "RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "100",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


@contextlib.contextmanager
def running(*argv, **options):
    with subprocess.Popen([sys.executable, *map(str, argv)], text=True, **options) as process:
        try:
            yield process
        finally:
            if process.stdin is None:
                process.terminate()


def servers_below(pid):
    return [child for child in descendants(pid) if b"server.lifecycle" in command_of(child)]


@contextlib.contextmanager
def replicas(environment, scratch, *flags):
    """The command, which leads a process group, and a client for it."""
    folder, log = save_chat_model(scratch / "model", context=2**17), scratch / "log"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="sesame",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    argv = ["-m", "fulmen", "serve", folder, f"--port={port}", "--served-model-name=tiny", *flags]
    argv += ["--device=cpu", "--api-key=sesame", "--num-gpu-blocks-override=8192"]
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        with running(*argv, env=environment, **options) as command:
            eventually(lambda: "on port" in log.read_text() or command.poll() is not None, 400)
            assert command.poll() is None, log.read_text()
            yield command, client


@pytest.mark.heavy
def test_a_local_ray_drains_when_all_of_its_processes_get_sigterm(environment, tmp_path):
    with replicas(environment, tmp_path, "--ray=local", "--shutdown-timeout=300") as started:
        command, client = started
        processes, (server,) = descendants(command.pid), servers_below(command.pid)
        options = {"max_tokens": 500, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.completions.create(model="tiny", prompt="Hi", **options) as stream:
            next(stream)
            os.kill(server, signal.SIGSTOP)  # The request is still open when the signal comes.
            os.killpg(command.pid, signal.SIGTERM)
            for pid in processes:  # As systemd does.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
            time.sleep(2)
            os.kill(server, signal.SIGCONT)
            assert [*stream][-1].choices[0].finish_reason == "length"
        assert command.wait(200) == 0
        eventually(lambda: not any(map(command_of, processes)), 100)


@pytest.mark.heavy
def test_conversations_stay_on_their_replicas_and_a_killed_one_comes_back(environment, tmp_path):
    def chat(messages, **options):
        return client.chat.completions.create(model="tiny", messages=messages, **options)

    def open_by_replica():
        """Unlike the engine's gauges, it counts a request from before its first byte comes back."""
        time.sleep(0.2)  # Asking without a pause takes the cores that a new replica needs.
        text = client.get(str(client.base_url.join("/metrics")), cast_to=str)
        samples = (x for family in text_string_to_metric_families(text) for x in family.samples)
        gauges = (x for x in samples if x.name == "fulmen_http_requests_open")
        return {sample.labels["replica"]: sample.value for sample in gauges}

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(running("-c", CLUSTER, env=environment, **pipes))
        address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]
        assert address.startswith("127.0.0.1:")
        flags = [f"--ray={address}", "--shutdown-timeout=1"]
        command, client = stack.enter_context(replicas(environment, tmp_path, *flags))

        eventually(lambda: len(open_by_replica()) == 2, 200)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="open").models.list()
        for i in range(6):
            messages = [user(f"{i}: a first message that fills some pages of the cache")]
            chat(messages, max_tokens=1)
            messages += [{"role": "assistant", "content": "Yes"}, user("And then?")]
            assert chat(messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens >= 48

        response = client.responses.create(model="tiny", input="Hi", max_output_tokens=1)
        for i in range(4):
            more = {"input": str(i), "max_output_tokens": 1, "previous_response_id": response.id}
            response = client.responses.create(model="tiny", **more)

        endless = {"max_tokens": 100_000, "stream": True, "extra_body": {"ignore_eos": True}}
        endless["logit_bias"] = {BOS: 100}  # It has no text, so nothing piles up unread.
        eventually(lambda: list(open_by_replica().values()) == [0, 0], 200)
        streams = []
        while not all((counts := open_by_replica()).values()):
            streams.append(stack.enter_context(chat([user(str(len(streams)))], **endless)))
        assert (len(counts), sum(counts.values())) == (2, len(streams))
        victim = min(servers_below(cluster.pid))
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: not command_of(victim))
        for i in range(6):  # Some go to the dead replica first, until Ray has noticed.
            assert chat([user(f"Anyone {i}?")], max_tokens=1).usage.completion_tokens == 1

        def survivors():  # By name, since the replacement may be there already.
            return [each for each in open_by_replica().items() if each[0] in counts]

        eventually(lambda: survivors() in ([each] for each in counts.items()), 200)
        for stream in streams:
            stream.close()
        eventually(lambda: list(open_by_replica().values()) == [0, 0], 400)
        orphan, _ = servers_below(cluster.pid)
        (actor,) = (pid for pid in descendants(cluster.pid) if descendants(pid)[:1] == [orphan])
        os.kill(actor, signal.SIGKILL)
        eventually(lambda: not command_of(orphan), 100)
        command.terminate()
        assert command.wait(100) == 0
        eventually(lambda: not servers_below(cluster.pid), 100)
