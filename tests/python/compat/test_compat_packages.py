"""Other projects' own code on the drop-ins, each in processes of its own."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAMS = Path(__file__).with_name("packages.py")


def needs(package):
    missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(missing, reason=f"{package} is not installed")


def run(*arguments):
    command = [sys.executable, PROGRAMS, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("passed\n")


@needs("diffusers")
def test_diffusers_flash_back_ends():
    run("diffusers")


@needs("ring_flash_attn")
def test_ring_flash_attn_over_two_ranks(tmp_path):
    run("ring_flash_attn", tmp_path / "store")


@pytest.mark.skipif(torch.__version__ < "2.11", reason="Gloo lacks collectives")
def test_torchs_context_parallel_over_two_ranks(tmp_path):
    run("context_parallel", tmp_path / "store")
