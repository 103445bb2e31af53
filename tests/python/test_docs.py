"""The manual's examples run, with tiny random models in the place of the hub's."""

import ast
import inspect
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from adapters import save_adapter
from checkpoints import random_model, save
from hf_models import build
from processes import run_python
from servers import MODEL, Server, save_chat_model

import fulmen
from fulmen import cli

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *(ROOT / "docs").rglob("*.md")])
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def is_signature(block):
    return block.partition("(")[0] in fulmen.__all__


def examples(page):
    return [block for block in blocks(page, "python") if not is_signature(block)]


def pages_with(find):
    pages = [page for page in PAGES if find(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    chat, qwen, codegen = (tmp_path_factory.mktemp("model") for _ in range(3))
    save(random_model("qwen3"), qwen)
    adapter = save_adapter(random_model("qwen3"), tmp_path_factory.mktemp("adapter"))
    build("codegen", "eager").save_pretrained(codegen)
    with Server(save_chat_model(chat)) as server:
        yield {
            "http://127.0.0.1:8000": server.url,
            f'model="{CHAT_MODEL}"': f'model="{MODEL}"',
            CHAT_MODEL: chat,
            "Qwen/Qwen3-0.6B": qwen,
            "./adapters/sql": adapter.path,
            "Salesforce/codegen-350M-mono": codegen,
        }


@pages_with(examples)
def test_python_examples_run(page, stand_ins, monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    source = "\n".join(examples(page))
    for name, stand_in in stand_ins.items():
        source = source.replace(name, str(stand_in))
    run_python(source)


@pages_with(lambda page: any(map(is_signature, blocks(page, "python"))))
def test_signatures_are_the_functions_own(page):
    for block in filter(is_signature, blocks(page, "python")):
        text = block.partition("  #")[0].strip()
        (shown,) = ast.parse(f"def {text.replace(', ...)', ')')}: pass").body
        namespace = {}
        exec(ast.unparse(shown), namespace)
        written, actual = (
            [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
            for function in (namespace[shown.name], getattr(fulmen, shown.name))
        )
        assert written == (actual[: len(written)] if "..." in text else actual)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    lines += re.findall(r"`(fulmen (?:bench|profile) \w+ [^`]+)`", page.read_text())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fulmen ")]


@pages_with(commands)
def test_commands_have_flags_that_exist(page):
    for argv in commands(page):
        assert callable(cli.parse(["1" if word == "N" else word for word in argv]).run)


@pages_with(lambda page: blocks(page, "cpp"))
def test_cpp_examples_compile(page):
    for block in blocks(page, "cpp"):
        command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}", "-xc++", "-"]
        result = subprocess.run(command, input=block, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
