"""vLLM's launch commands, config files and request fields."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from servers import HELLO, Server, eventually, save_chat_model

from fulmen.cli import main, parse
from fulmen.server.command import read_launch

TEXT = "/v1/completions"


def launch_of(command):
    return read_launch(parse(["serve", *shlex.split(command)]))


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("M -tp 8 --max-model-len 16k", {"tensor_parallel_size": 8, "max_model_len": 16000}),
        ("--model M --max_model_len=1.5K --trust_remote_code", {"max_model_len": 1536}),
        ("--max-model-len auto M -pp 1 --task generate", {"max_model_len": -1}),
        ("M --no-enable-prefix-caching --disable-log-request", {"enable_prefix_caching": False}),
        ("""M --compilation-config '{"cudagraph_mode": "FULL"}' -O3 --swap-space 16""", {}),
        ("M -cc.pass_config.fuse_allreduce_rms=true --enable-expert-parallel", {}),
        ("M --enable-eplb --all2all-backend x --attention-config.flash_attn_version 3", {}),
        ("M --tool-call-parser minimax_m2 --reasoning-parser minimax_m2_append_think", {}),
        ("M --limit-mm-per-prompt image=0 audio=0 --language-model-only", {}),
        ("M --limit-mm-per-prompt.video 0 --enable-reasoning --reasoning-parser deepseek_r1", {}),
        ("M --tokenizer_mode mistral --config_format mistral --load_format mistral", {}),
        ("M -dp 4 -tp 2 -ep --mamba-ssm-cache-dtype float32", {"tensor_parallel_size": 8}),
        ("M --tool-call-parser granite4 --reasoning-parser granite", {}),
        ("M --chat-template '{{ messages }}'", {"chat_template": "{{ messages }}"}),
        ("M -sc.method mtp", {"speculative_config": {"method": "mtp"}}),
        (
            "M --spec-method mtp --spec-tokens 2 -sc.adaptive False",
            {
                "speculative_config": {
                    "method": "mtp",
                    "num_speculative_tokens": 2,
                    "adaptive": False,
                }
            },
        ),
        ("M --compilation_config.custom_ops+=+quant_fp8,+rms_norm -asc 4", {}),
        ("M --hf-overrides.a+ x,y --hf-overrides.a+=z", {"hf_overrides": {"a": ["x", "y", "z"]}}),
        ("M -dp 2 -dpl 2 -ep", {"tensor_parallel_size": 2}),
        ("M -q modelopt --generation-config vllm", {"generation_config": "vllm"}),
        (
            """M --rope-scaling '{"factor": 4}' --hf-overrides.text_config.rope_theta 1e6""",
            {"hf_overrides": {"rope_scaling": {"factor": 4}, "text_config": {"rope_theta": 1e6}}},
        ),
    ],
)
def test_vllm_s_flags_come_to_the_engine_s_options(command, options):
    assert launch_of(command)[1:] == ("M", options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-pp 2", "--pipeline-parallel-size is not supported"),
        ("--lora-dtype float32", "--lora-dtype is not supported"),
        ("--kv-transfer-config '{}'", "--kv-transfer-config is not supported"),
        ("--hf-token x", "--hf-token is not supported"),
        ("--chat-template no.jinja", "no.jinja"),
        ("-tp 4 --nnodes 3", "--nnodes is 3; expected a divisor"),
        ("-dp 2 --nnodes 2", "--nnodes came with replicas"),
        ("-dp 4 -dpl 2", "--data-parallel-size-local differs"),
        ("--unheard-of 1", "unrecognized arguments: --unheard-of"),
        ("--hf-overrides '[1]'", "expected a JSON object"),
        ("--hf-overrides={} --hf-overrides.a 1", "both whole and by dotted keys"),
        ("--config /nowhere.yaml", "/nowhere.yaml"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_named(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["serve", "./nowhere", "--port=0", *shlex.split(flags)]))
    assert message in capsys.readouterr().err


CONFIG = """# A comment
model: M
api-key: [0123, "b"]
served_model_name: 1.10
port: 9
async-scheduling: true
no-enable-prefix-caching: true
enforce-eager: false
max-num-batched-tokens: 8K
stream-interval: 20
revision:
hf-overrides:
  rope_theta: 5
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline="\r\n")
    settings, model, options = launch_of(f"--config {path} --port 10")
    assert (model, settings.port, settings.served_model_name) == ("M", 10, ("1.10",))
    assert settings.api_key == ("0123", "b")
    assert options == {
        **dict.fromkeys(("enable_prefix_caching", "enforce_eager"), False),
        "async_scheduling": True,
        "max_num_batched_tokens": 8192,
        "hf_overrides": {"rope_theta": 5},
    }
    settings, model, _ = launch_of(f"N --api_key c --config={path}")
    assert (model, settings.api_key) == ("N", ("c",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nport: 2", "line 2: port comes twice"),
        ("api-key:", "argument --api-key: expected a value"),
        ("api-key: []", "argument --api-key: expected a value"),
        ("port: 1\napi-key: 'sesame", "line 2: found unexpected end"),
        ("--port 1", "has no keys"),
        ("config: other.yaml", "names another config"),
    ],
)
def test_a_bad_config_file_is_refused_without_showing_its_key(tmp_path, capsys, text, message):
    (path := tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(SystemExit):
        launch_of(f"M --config {path}")
    printed = capsys.readouterr().err
    assert (message in printed, "sesame" in printed) == (True, False)


def test_a_config_file_s_dotted_keys_keep_their_underscores(tmp_path):
    text = "hf_overrides.rope_theta: 1e6\ndefault-chat-template-kwargs.enable_thinking: no"
    (path := tmp_path / "serve.yaml").write_text(text)
    settings, _, options = launch_of(f"M --config {path}")
    assert options == {"hf_overrides": {"rope_theta": 1e6}}
    assert settings.default_chat_template_kwargs == {"enable_thinking": False}


def test_a_config_file_lists_adapters_as_objects(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("lora-modules:\n- {name: a, path: b}\n- c=d")
    modules = launch_of(f"M --enable-lora --config {path}").settings.lora_modules
    assert [(each.name, each.path) for each in modules] == [("a", "b"), ("c", "d")]


def test_several_machines_come_to_torchrun(monkeypatch):
    from torch.distributed.run import parse_args

    argv = shlex.split("serve M -tp 8 --nnodes 2 --node-rank 1 --master-addr head --headless")
    monkeypatch.setattr(os, "execv", lambda _program, command: sys.exit(command))
    with pytest.raises(SystemExit) as exited:
        main(argv)
    run = parse_args(exited.value.code[3:])
    assert (run.nnodes, run.node_rank, run.nproc_per_node, run.master_addr) == ("2", 1, "4", "head")
    assert (run.module, run.training_script, run.training_script_args) == (True, "fulmen", argv)


def test_vllm_s_key_guards_the_server(monkeypatch):
    monkeypatch.delenv("FULMEN_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert launch_of("M").settings.api_key == ("sesame",)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("model"), context=8192)
    flags = ["--max-num-seqs=1", "--override-generation-config.temperature=0"]
    with Server(folder, *flags, "--default-chat-template-kwargs.mood=!") as server:
        yield server


def choice_of(server, **fields):
    status, answer = server.post(TEXT, {"prompt": "Hello", "return_token_ids": True} | fields)
    assert status == 200, answer
    return answer["choices"][0]


def test_allowed_tokens_and_bad_words_hold(server):
    fields = {"allowed_token_ids": [97, 98], "max_tokens": 60, "temperature": 9, "seed": 1}
    assert "ab" in choice_of(server, **fields)["text"]
    assert re.fullmatch("b*a*", choice_of(server, bad_words=["ab"], **fields)["text"])


def test_a_prompt_is_truncated_to_its_last_tokens(server):
    choice = choice_of(server, prompt="a" * 9000 + "bc", truncate_prompt_tokens=3, echo=True)
    assert (bytes(choice["prompt_token_ids"]), choice["text"][:3]) == (b"abc", "abc")
    answer = server.chat(max_tokens=8180, stop="\ufffd", extra_body={"truncate_prompt_tokens": -1})
    assert answer.usage.prompt_tokens == 12


def test_detokenize_takes_as_many_tokens_as_tokenize_gives(server):
    status, answer = server.post("/detokenize", {"tokens": [1] * (2**20 + 1)})
    assert (status, answer["error"]["param"]) == (400, "tokens")


def test_the_flags_defaults_and_the_request_s_id_are_used(server):
    assert choice_of(server) == choice_of(server, temperature=0)
    tokens = server.post("/tokenize", {"messages": HELLO})[1]["tokens"]
    assert bytes(tokens[-2:]) == b"!]"
    assert server.complete(extra_body={"request_id": "mine"}).id == "cmpl-mine"
    assert server.chat(max_tokens=1, extra_headers={"X-Request-Id": "x"}).id == "chatcmpl-x"


def test_a_lower_priority_goes_first_and_the_wait_is_measured(server):
    long = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "n": 4}
    waits = server.metric("request_queue_time_seconds_count", model_name="tiny")
    with server.open_socket(TEXT, long):
        eventually(lambda: server.metric("num_requests_waiting") == 3)
        choice_of(server, priority=-1, max_tokens=1)
        assert server.metric("num_requests_waiting") > 0
    assert server.metric("request_queue_time_seconds_count", model_name="tiny") >= waits + 2


def test_llm_d_s_settings_name_gauges_that_exist(server):
    manual = (Path(__file__).parents[3] / "docs" / "replicas.md").read_text()
    names = re.findall(r"Spec: (fulmen_\w+)", manual)
    reported = server.send("GET", "/metrics")[1]
    assert len(names) == 5
    assert all(f'\n{name}{{model_name="tiny"}} ' in reported for name in names)
