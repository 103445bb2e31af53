"""Tries a large grammar in a process of its own, before this one compiles it.

llguidance recurses along chains of rules, and has no limit on some of its work. A schema with
thousands of chained `$ref`s overflows the stack, and one with thousands of optional properties
takes minutes. Neither can be interrupted in a thread.
"""

import functools
import os
import subprocess
import sys

_HARMLESS_LENGTH = 4096
# Its tokens are single bytes, with one more for all special ones. Its stack is smaller than a
# thread's, so whatever passes has room to spare.
_TRIAL = r"""
import sys
seconds, *sys.path[:] = sys.argv[1:]
import re, resource, threading
from llguidance import LLMatcher, LLTokenizer

resource.setrlimit(resource.RLIMIT_CPU, (int(seconds), int(seconds)))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
source = re.sub(r"<\[\d+\]>", "<[256]>", sys.stdin.buffer.read().decode())
grammar = LLMatcher.grammar_from_lark(source)
threading.stack_size(2**21)
threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), grammar).compute_bitmask()).start()
"""


@functools.lru_cache(maxsize=64)
def _survives_trial(source: str, seconds: int) -> bool:
    """An invalid grammar survives. Compiling it then says what is wrong."""
    trial = subprocess.run(
        [sys.executable, "-I", "-c", _TRIAL, str(seconds), *sys.path],
        input=source.encode(errors="replace"),
        capture_output=True,
        check=False,
    )
    if trial.returncode > 0:
        raise RuntimeError(f"the trial of a grammar didn't run: {os.fsdecode(trial.stderr)}")
    return trial.returncode == 0


def precheck(source: str, name: str, seconds: int) -> None:
    """`name` is what the error calls the grammar."""
    if len(source) > _HARMLESS_LENGTH and not _survives_trial(source, seconds):
        message = f"{name} is too complex: its rules are chained too deeply, or take over"
        raise ValueError(f"{message} {seconds} s to compile")
