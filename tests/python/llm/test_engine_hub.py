"""Models by their names on the hub. The real ones are skipped if they can't be downloaded."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import pytest
import torch
from adapters import peft_logits, save_adapter
from checkpoints import GPT2, edit_json, folder_of, greedy, random_model, save
from transformers import AutoModelForCausalLM, AutoTokenizer

from fulmen import LLM, LoRARequest
from fulmen.llm.hub import Source

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 100


@torch.no_grad()
def check_greedy(folder, completion):
    """Each token is transformers' choice after those before it, so the whole run is too."""
    assert len(completion.token_ids) == STEPS
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])).logits
    assert logits[0, -STEPS:].argmax(-1).tolist() == completion.token_ids


@pytest.mark.heavy
def test_gpt2_gives_transformers_greedy_tokens():
    folder = folder_of(GPT2)
    prompt = "Once upon a time"
    with LLM(GPT2) as llm:
        (completion,) = llm.generate(prompt, greedy(STEPS))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert completion.prompt_token_ids == tokenizer.encode(prompt)
    assert completion.text == tokenizer.decode(completion.token_ids)
    check_greedy(folder, completion)


@pytest.mark.heavy
def test_smollm2_chats_with_transformers_greedy_tokens():
    folder = folder_of(SMOLLM2)
    messages = [{"role": "user", "content": "Tell me a long story about a café 🦊."}]
    with LLM(SMOLLM2, dtype="float32") as llm:
        (completion,) = llm.chat(messages, greedy(STEPS))
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert completion.prompt_token_ids == expected["input_ids"]
    check_greedy(folder, completion)


def test_offline_a_revision_comes_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, family in (("main", "a" * 40, "llama"), ("old", "b" * 40, "gpt2")):
        (repository / "refs" / branch).write_text(commit)
        save(random_model(family), repository / "snapshots" / commit)

    assert LLM("someone/tiny", download_dir=tmp_path).info.model_type == "llama"
    assert LLM("someone/tiny", download_dir=tmp_path, revision="old").info.model_type == "gpt2"
    for name in ("someone/else", "not a name"):
        with pytest.raises(OSError, match=f"'{name}' is not a folder, and the hub didn't give it"):
            LLM(name, download_dir=tmp_path)


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """A repository of shards and clutter, and the folder that downloads from it fill."""
    remote = save(random_model("llama"), tmp_path / "remote", max_shard_size="100KB")
    for clutter in ("pytorch_model.bin", "consolidated.safetensors"):
        (remote / clutter).touch()
    local = tmp_path / "local"
    local.mkdir()

    def download(_name, *, allow_patterns, **_options):
        for pattern in allow_patterns:
            for path in remote.glob(pattern):
                shutil.copy(path, local)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return remote, local


def test_only_the_files_that_are_needed_are_downloaded(mock_hub):
    remote, local = mock_hub
    LLM("someone/tiny", load_format="dummy")
    assert not list(local.glob("*.safetensors"))
    LLM("someone/tiny")
    left = {path.name for path in remote.iterdir()} - {path.name for path in local.iterdir()}
    assert left == {"pytorch_model.bin", "consolidated.safetensors"}


def test_one_file_of_weights_wins_over_an_index(mock_hub, tmp_path):
    remote, local = mock_hub
    shutil.copy(save(random_model("llama"), tmp_path / "single") / "model.safetensors", remote)
    Source("someone/tiny").folder(with_weights=True)
    assert [path.name for path in local.glob("*.safetensors")] == ["model.safetensors"]


def test_an_index_that_lists_the_single_file_adds_to_it(mock_hub):
    remote, local = mock_hub
    places = {"a": "model.safetensors", "b": "model_mtp.safetensors"}
    edit_json(remote / "model.safetensors.index.json", weight_map=places)
    for name in places.values():
        (remote / name).touch()
    Source("someone/tiny").folder(with_weights=True)
    assert {path.name for path in local.glob("*.safetensors")} == set(places.values())


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_a_dangling_link_is_not_taken_for_an_absent_file(tmp_path, name):
    (tmp_path / name).symlink_to("../blobs/gone")
    with pytest.raises(FileNotFoundError, match=f"{name} is a link to ../blobs/gone"):
        LLM(tmp_path)


class DroppingHub(http.server.BaseHTTPRequestHandler):
    """It lists one file, and hangs up before sending any of it."""

    def do_GET(self):
        listing = [{"type": "file", "path": "config.json", "size": 99, "oid": "b" * 40}]
        about = {"id": "someone/tiny", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        is_file = "/resolve/" in self.path
        body = b"" if is_file else json.dumps(listing if "/tree/" in self.path else about).encode()
        self.send_response(200)
        headers = {"Content-Length": len(body) or 99, "ETag": "b" * 40, "X-Repo-Commit": "a" * 40}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET


def test_a_download_that_keeps_dropping_is_one_line(tmp_path):
    script = "import time; time.sleep = lambda _: None; from fulmen.cli import main; exit(main())"
    with http.server.HTTPServer(("127.0.0.1", 0), DroppingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        variables |= {"no_proxy": "127.0.0.1", "PYTHONPATH": os.pathsep.join(sys.path)}
        argv = [sys.executable, "-c", script, "generate", "someone/tiny", "Hi"]
        result = subprocess.run(argv, env=variables, capture_output=True, text=True, check=False)
        hub.shutdown()
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    last = result.stderr.splitlines()[-1]
    assert last.startswith("fulmen: error: 'someone/tiny' is not a folder")
    assert "expected 99" in last or "99 more expected" in last


def test_an_unknown_family_is_refused_before_its_weights_are_downloaded(mock_hub):
    remote, local = mock_hub
    edit_json(remote / "config.json", model_type="mamba")
    with pytest.raises(ValueError, match='model_type is "mamba"'):
        LLM("someone/tiny")
    assert not list(local.glob("*.safetensors"))


def test_a_repository_of_pickles_is_refused_with_the_way_to_convert_it(mock_hub):
    for path in mock_hub[0].glob("model*"):
        path.unlink()
    with pytest.raises(ValueError, match=r"no safetensors weights.*save_pretrained"):
        LLM("someone/tiny")


@pytest.mark.heavy
def test_smollm2_with_an_adapter_gives_peft_s_log_probabilities(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder_of(SMOLLM2), dtype=torch.float32)
    adapter = save_adapter(model, tmp_path, size=0.5, r=16)
    with LLM(SMOLLM2, dtype="float32", enable_lora=True) as llm:
        prompts, params = ["The capital of France is"] * 2, greedy(8, logprobs=0)
        adapted, base = llm.generate(prompts, params, lora_request=[adapter, None])
    tokens = adapted.prompt_token_ids + adapted.token_ids
    logits = peft_logits(folder_of(SMOLLM2), adapter, torch.float32, tokens)[-8:]
    expected = logits.log_softmax(-1)[range(8), adapted.token_ids].tolist()
    assert [entry.logprob for entry in adapted.logprobs] == pytest.approx(expected, abs=2e-4)
    assert [entry.logprob for entry in base.logprobs] != pytest.approx(expected, abs=0.05)


def test_an_adapter_may_have_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model, repository = random_model("llama"), tmp_path / "models--someone--adapter"
    local = save_adapter(model, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    with LLM(save(model, tmp_path / "model"), enable_lora=True, download_dir=tmp_path) as llm:
        each = [LoRARequest("a", "someone/adapter"), local, None]
        named, stored, base = llm.generate([[1, 2]] * 3, greedy(8), lora_request=each)
    assert named.token_ids == stored.token_ids != base.token_ids
