"""Runs `fulmen serve` on loopback, in a process with neither torch nor transformers."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import torch
from checkpoints import EOS, byte_tokenizer, edit_json, random_model, save
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

MODEL = "tiny"
HELLO = [{"role": "user", "content": "Hello"}]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = """{{ bos_token }}{% if tools %}{{ (tools[0] if brief else tools) | tojson }}{% endif %}
{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}
{%- if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}
{{- eos_token }}{% endfor %}
{% if add_generation_prompt %}[assistant{{ mood }}]{% endif %}"""
# For a scripted model. It pads the prompt to the length that picks a reply: `length`, or else
# FIRST, or AFTER_RESULT after a tool's result. The server goes by COMMENT. A prompt that has the
# text `show` comes back in an error.
PADDED = """{# COMMENT #}{% set text %}
{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}
{% for m in messages %}[{{ m.role }}]{{ m.reasoning }}{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}{% endset %}
{% if show and show in text %}{{ raise_exception(text) }}{% endif %}
{% set length = length or (AFTER_RESULT if messages[-1].role == 'tool' else FIRST) %}
{{ text }}{{ 'x' * (length - text.encode() | length - (1 if ending else 0)) }}
{{- '<%s>' % ending if ending }}"""

# For `Server(prelude=...)`: a step then takes as long as a real model's.
SLOW_STEPS = """
import time
from fulmen.llm.dispatch import Dispatcher
quick_step = Dispatcher.step
Dispatcher.step = lambda self: time.sleep(0.004) or quick_step(self)
"""


def save_chat_model(folder, context=512):
    save(random_model("llama", max_position_embeddings=context), folder)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def save_scripted(folder, replies, tags=TAGS, start=64):
    """A model whose next token depends on the position alone. Returns, for each reply, the length
    of a prompt that gets it, which is over `start`. As in Qwen's tokenizer, tags are tokens that
    decoding shows."""
    tokenizer = Tokenizer.from_str(byte_tokenizer().to_str())
    tokenizer.add_tokens(tags)
    script, lengths = [], {}
    for name, text in replies.items():
        lengths[name] = start + len(script) + 1
        script += [*tokenizer.encode(text, add_special_tokens=False).ids, EOS]
    width = (len(script) + 64) // 64 * 64
    size = {"n_embd": width, "n_positions": start + width, "n_head": width // 64, "n_inner": 16}
    model = random_model("gpt2", n_layer=1, tie_word_embeddings=False, **size)
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.zero_()
        model.transformer.wpe.weight[start:].copy_(torch.eye(width))
        model.transformer.ln_f.weight.fill_(1)
        model.lm_head.weight[script, range(len(script))] = 10
    save(model, folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return lengths


def pad_prompts(folder, comment, first=0, after_result=0):
    source = PADDED.replace("FIRST", str(first)).replace("AFTER_RESULT", str(after_result))
    (folder / "chat_template.jinja").write_text(source.replace("COMMENT", comment))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return result


def command(*argv, prelude=""):
    script = (
        f"import runpy, sys; sys.path[:] = {sys.path!r}\n"
        "sys.modules.update(torch=None, transformers=None, numpy=None)\n"
        f"{prelude}\nrunpy.run_module('fulmen', run_name='__main__')"
    )
    return [sys.executable, "-c", script, *map(str, argv)]


class Server(contextlib.AbstractContextManager):
    """`prelude` is Python that its process runs first."""

    def __init__(self, folder, *flags, prelude="", key=None, wait=True):
        self._scratch = tempfile.TemporaryDirectory()
        self._log_file = Path(self._scratch.name) / "log"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        usual = ["--port=0", "--device=cpu", "--threads=1", f"--served-model-name={MODEL}"]
        environment = {k: v for k, v in os.environ.items() if k != "FULMEN_API_KEY"}
        with self._log_file.open("w") as log:
            self.process = subprocess.Popen(
                command("serve", folder, *usual, *flags, prelude=prelude),
                stderr=log,
                env=environment | ({"FULMEN_API_KEY": key} if key else {}),
            )
        try:
            self.port = int(self.wait_for(r"Listening on http://127\.0\.0\.1:(\d+)")[1])
            if wait:
                self.wait_for("Serving ")
        except BaseException:
            self.process.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def __exit__(self, *_exception):
        self.client.close()
        self.process.kill()
        self.process.wait()
        log = self.log
        self._scratch.cleanup()
        assert "Traceback" not in log, log

    @property
    def log(self):
        return self._log_file.read_text()

    def wait_for(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, self.log
            return match

        return eventually(found, 120)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model=MODEL, prompt=prompt, **options)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model=MODEL, messages=messages, **options)

    def send(self, method, path, body=None, headers=None):
        """The status and the text. A body that isn't a dict goes as it is."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as link:
            link.request(method, path, body, self.headers if headers is None else headers)
            response = link.getresponse()
            return response.status, response.read().decode()

    def post(self, path, body):
        status, text = self.send("POST", path, body)
        return status, json.loads(text, parse_constant=_refuse_constant)

    def open_socket(self, path, body, *, missing_bytes=0):
        """A client that has sent its request, has little room for the answer, and reads nothing."""
        data = json.dumps(body).encode()
        headers = self.headers | {"Host": "test", "Content-Length": len(data) + missing_bytes}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.settimeout(60)
        link.connect(("127.0.0.1", self.port))
        link.sendall(f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + data)
        return link

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("GET", "/metrics")[1])
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name in (name, f"fulmen_{name}") and labels.items() <= sample.labels.items()
        )

    def is_idle(self):
        held = ("num_requests_running", "num_requests_waiting", "kv_cache_pages_in_use")
        return not any(self.metric(name) for name in (*held, "http_requests_open"))


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def events_of(text):
    *events, rest = text.split("\n\n")
    assert (events[-1], rest) == ("data: [DONE]", "")
    payloads = [event.removeprefix("data: ") for event in events[:-1]]
    return [json.loads(payload, parse_constant=_refuse_constant) for payload in payloads]
