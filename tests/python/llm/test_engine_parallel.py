"""Tensor parallelism: several ranks give what one gives, and they end together."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from checkpoints import greedy, random_model, random_prompt, save
from logits import all_logprobs
from quantized_checkpoints import BLOCK_FP8, WIDE, in_blocks, save_gpt_oss_in_mxfp4, save_twice

from fulmen import LLM, SamplingParams
from fulmen.llm.launchers import Place, launched_place
from fulmen.llm.process_group import ProcessGroup
from fulmen.llm.rendezvous import route_target, store_address

HEADS = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
MOE = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "mlp_only_layers": [0],
}
MODELS = {
    "fewer kv heads than ranks": (
        4,
        lambda root: save(random_model("llama", attention_bias=True, mlp_bias=True), root),
        {},
    ),
    "gpt2": (2, lambda root: save(random_model("gpt2"), root), {}),
    "codegen": (2, lambda root: save(random_model("codegen", rotary_dim=8), root), {}),
    "three ranks": (3, lambda root: save(random_model("qwen3_moe", **HEADS, **MOE), root), {}),
    "gpt-oss in mxfp4": (2, lambda root: save_gpt_oss_in_mxfp4(root)[0], {}),
    "rounded at load": (
        2,
        lambda root: save(random_model("llama", **WIDE), root),
        {"quantization": "nvfp4"},
    ),
    "block fp8": (
        2,
        lambda root: save_twice(
            random_model("llama", **WIDE), root, in_blocks, quantization_config=BLOCK_FP8
        )[0],
        {},
    ),
}
GENERATE = """
import json, sys
from fulmen import LLM, SamplingParams
options = dict(device=sys.argv[2], dtype="float32", num_gpu_blocks_override=32)
with LLM(sys.argv[1], tensor_parallel_size=2, **options) as llm:
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    print(json.dumps([each.token_ids for each in llm.generate(["Hello", "there"], params)]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("model"))


def children(parent=None):
    """The ranks that a process has started, and that still run."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            owner = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if (
                owner == (parent or os.getpid())
                and b"llm.parallel" in (process / "cmdline").read_bytes()
            ):
                found.append(int(process.name))
    return found


def one_rank_s_tokens(folder):
    with LLM(folder) as llm:
        return [each.token_ids for each in llm.generate(["Hello", "there"], greedy(20))]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_as_launched(folder, device, variables, prelude=""):
    """Starts two ranks with the variables that a launcher would give each."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    command = [sys.executable, "-c", prelude + GENERATE, folder, device]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | variables(rank), stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        printed = [rank.communicate(timeout=100)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert b"[[" not in printed[1]
    return json.loads(printed[0].splitlines()[-1])


@pytest.mark.parametrize("name", MODELS)
def test_the_ranks_give_one_rank_s_tokens(name, tmp_path):
    size, write, options = MODELS[name]
    folder = write(tmp_path)
    tokens, expected = all_logprobs(folder, **options)
    shared_tokens, logprobs = all_logprobs(folder, tensor_parallel_size=size, **options)
    assert shared_tokens == tokens
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)
    assert not children()


def test_each_rank_holds_its_share_and_batches_are_reproducible(folder):
    options = {
        "reproducible": True,
        "async_scheduling": True,
        "num_gpu_blocks_override": 9,
        "block_size": 8,
    }
    prompts = [random_prompt(5 + 9 * i, i) for i in range(5)]
    params = SamplingParams(seed=3, max_tokens=15, ignore_eos=True, logprobs=2, logit_bias={7: 2})
    with LLM(folder, **options) as one, LLM(folder, tensor_parallel_size=2, **options) as two:
        assert two.info.page_bytes * 2 == one.info.page_bytes
        assert two.info.weight_bytes < 0.55 * one.info.weight_bytes
        together = two.generate(prompts, params)
        assert two.stats().preemptions > 0
        assert [x.token_ids for x in together] == [
            x.token_ids for x in one.generate(prompts, params)
        ]
        assert [x.logprobs for x in together] == [
            two.generate([p], params)[0].logprobs for p in prompts
        ]


def test_a_size_that_cannot_divide_the_model_is_refused(tmp_path):
    folder = save(random_model("llama", **HEADS), tmp_path)
    with pytest.raises(
        ValueError, match="is 2; expected a divisor or a multiple of the 3 key/value"
    ):
        LLM(folder, tensor_parallel_size=2)
    assert not children()
    for size in (0, True, "2"):
        with pytest.raises(ValueError, match=r"tensor_parallel_size is .*; expected 1 to"):
            LLM(folder, tensor_parallel_size=size)


def test_a_rank_that_dies_fails_the_requests_within_seconds(folder):
    with LLM(folder, tensor_parallel_size=2) as llm:
        stream = llm.stream("Hello", greedy(100))
        next(stream)
        start = time.monotonic()
        os.kill(*children(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="a rank was lost"):
            list(stream)
        assert time.monotonic() - start < 10


@pytest.mark.parametrize("victim", ["rank 0", "rank 1"])
def test_an_idle_server_ends_with_either_rank(folder, victim):
    from servers import Server, eventually

    with Server(
        folder, "--tensor-parallel-size=2", prelude="del sys.modules['torch'], sys.modules['numpy']"
    ) as server:
        assert server.complete(max_tokens=3).usage.prompt_tokens == 6
        (worker,) = children(server.process.pid)
        os.kill(worker if victim == "rank 1" else server.process.pid, signal.SIGKILL)
        assert server.process.wait(10) != 0
        assert victim == "rank 0" or "a rank was lost" in server.log
        command = Path(f"/proc/{worker}/cmdline")
        eventually(lambda: not command.exists() or not command.read_bytes(), 10)


def test_gloo_s_threads_end_with_the_engine(folder):
    """One that outlived it could abort the process as Python exits."""

    def gloo_threads():
        names = Path("/proc/self/task").glob("*/comm")
        return {path.parent.name for path in names if "gloo_runloop" in path.read_text()}

    before = gloo_threads()
    with LLM(folder, tensor_parallel_size=2) as llm:
        llm.generate(["Hello"], greedy(2))
        own = gloo_threads() - before
    assert own
    assert not own & gloo_threads()


def test_torchrun_starts_the_ranks(folder, tmp_path):
    (script := tmp_path / "generate.py").write_text(GENERATE)
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, script, folder, "cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(command, env=environment, timeout=100)
    assert json.loads(printed.splitlines()[-1]) == one_rank_s_tokens(folder)


# Rank 1 gets its files only once rank 0 is past the meeting, and all must listen on loopback.
SLOW_DOWNLOAD = """
import os, pathlib, time
from fulmen.llm.hub import Source
find, met = Source.folder, pathlib.Path({met!r})
def slow_find(source, **options):
    own = {{os.path.realpath(fd) for fd in pathlib.Path("/proc/self/fd").iterdir()}}
    tables = "".join(path.read_text() for path in pathlib.Path("/proc/net").glob("tcp*"))
    rows = [row for row in map(str.split, tables.splitlines()) if row[3] == "0A"]
    rows = [row for row in rows if any(link.endswith(f"[{{row[9]}}]") for link in own)]
    assert {{row[1].partition(":")[0] for row in rows}} == {{"0100007F"}}, rows
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
        met.touch()
    while not met.exists():
        time.sleep(0.01)
    return find(source, **options)
Source.folder = slow_find
"""


def test_mpirun_s_ranks_meet_on_the_master_s_address_before_they_download(folder, tmp_path):
    def variables(rank):
        return {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "2"}

    prelude = SLOW_DOWNLOAD.format(met=str(tmp_path / "met"))
    assert run_as_launched(folder, "cpu", variables, prelude) == one_rank_s_tokens(folder)


@pytest.mark.parametrize(
    ("host", "address", "on_one_machine", "expected"),
    [
        ("127.0.0.1", "127.0.0.1", False, "127.0.0.1"),
        ("localhost", "::1", False, "::1"),
        ("node0", "192.0.2.1", False, "192.0.2.1"),
        ("node0", "127.0.1.1", True, "127.0.1.1"),
        ("node0", "127.0.1.1", False, None),
    ],
)
def test_the_store_listens_on_the_master_s_address(host, address, on_one_machine, expected):
    assert store_address(host, address, on_one_machine=on_one_machine) == expected


def test_gloo_leaves_loopback_if_any_rank_is_elsewhere():
    assert route_target("127.0.1.1", ["127.0.1.1", "192.0.2.1"]) == "192.0.2.1"
    assert route_target("192.0.2.2", ["192.0.2.1", "192.0.2.2"]) == "192.0.2.2"
    assert route_target("127.0.0.1", ["127.0.0.1", "127.0.0.1"]) == "127.0.0.1"


def test_a_fault_between_the_gpus_ends_the_group_with_its_message():
    def check():
        raise RuntimeError("NCCL failed in the background: remote process exited")

    endings = []
    group = ProcessGroup(
        torch.distributed.HashStore(), Place(0, 1, 0, 1), endings.append, "127.0.0.1"
    )
    group.check = check
    group.wait()
    assert endings == ["a rank was lost: NCCL failed in the background: remote process exited"]


def test_a_launcher_counts_only_if_it_started_several_ranks(monkeypatch):
    for name, value in {"SLURM_PROCID": 0, "SLURM_LOCALID": 1, "SLURM_NTASKS": 8}.items():
        monkeypatch.setenv(name, str(value))
    assert launched_place(8) is None  # A batch script, which srun didn't start.
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "5")
    assert (launched_place(8), launched_place(1)) == (Place(5, 8, 1, 1), None)
    with pytest.raises(ValueError, match="is 4; expected 8, which SLURM_STEP_NUM_TASKS is"):
        launched_place(4)


@pytest.mark.gpu
@pytest.mark.heavy
def test_two_nccl_ranks_give_one_rank_s_tokens(llms_on_target, tmp_path):
    """NCCL lets them share a GPU if it takes them for two machines."""

    def variables(rank):
        nccl = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return nccl | {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}

    folder = save(random_model("qwen3_moe", **MOE), tmp_path)
    with LLM(folder, dtype="float32", num_gpu_blocks_override=32) as llm:
        expected = [each.token_ids for each in llm.generate(["Hello", "there"], greedy(20))]
    assert run_as_launched(folder, "cuda", variables) == expected
