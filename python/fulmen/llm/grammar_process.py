"""Starts the processes of `grammar_worker`, and talks to them."""

import contextlib
import ctypes
import mmap
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Hashable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from fulmen import _core

MOST_ROWS = 256
"""Masks in one job."""

Task = tuple[Hashable, list[int], list[int]]
"""A completion, its new tokens, and drafts. It wants the mask after the tokens, and one more after
each draft as far as the grammar allows them."""

# Run by its path, so that it loads none of the package.
_WORKER = "import runpy, sys; file, *sys.path[:] = sys.argv[1:]; runpy.run_path(file, {}, __name__)"

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


class Vocabulary(NamedTuple):
    pieces: list[bytes]
    """Each token's bytes."""
    special: set[int]
    """The tokens that a grammar must name by their ids, as text never matches them."""


def mask_bytes(tokens: int) -> int:
    return (tokens + 31) // 32 * 4


def _memory_file() -> int:
    # Python builds for old systems, such as conda's, lack os.memfd_create.
    descriptor: int = _LIBC.memfd_create(b"fulmen-masks", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _end(server: "subprocess.Popen[bytes]", control: socket.socket, owner: int) -> None:
    control.close()
    if os.getpid() == owner and server.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class ForkServer:
    """It ends, and all its grammars with it, when it is closed or this process ends."""

    def __init__(self, tokenizer_json: str, size: int, eos_token_ids: list[int]) -> None:
        self.control, theirs = socket.socketpair()
        file = Path(__file__).with_name("grammar_worker.py")
        with theirs:
            command = [sys.executable, "-I", "-c", _WORKER, str(file), *map(str, sys.path)]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self.close = weakref.finalize(self, _end, self._process, self.control, os.getpid())
        try:
            with Connection(os.dup(self.control.fileno())) as link:
                link.send((tokenizer_json, size, eos_token_ids))
                answer = link.recv()
        except (EOFError, OSError):
            raise RuntimeError("the process for grammars ended as it started") from None
        if isinstance(answer, str):
            raise ValueError(f"llguidance can't read the tokenizer: {answer}")
        self.vocabulary = Vocabulary(*answer)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None


class GrammarProcess:
    """Takes one job at a time. Its methods raise OSError or EOFError once it has ended."""

    def __init__(
        self, server: ForkServer, source: str, seconds_to_compile: float, spare_seconds: float
    ) -> None:
        self._stride = mask_bytes(len(server.vocabulary.pieces))
        ours, theirs = socket.socketpair()
        self.link = Connection(ours.detach())
        with theirs, open(_memory_file(), "r+b", buffering=0) as shared:
            shared.truncate(MOST_ROWS * self._stride)
            self._masks = mmap.mmap(shared.fileno(), 0)
            socket.send_fds(server.control, [b"+"], [theirs.fileno(), shared.fileno()])
        self.link.send((source, seconds_to_compile, spare_seconds, _core.usable_cores()))

    def ask(self, job: Sequence[Task], ended: Sequence[Hashable]) -> None:
        """The completions that have `ended` are forgotten."""
        self.link.send((job, ended))

    def answer(self, size: int) -> tuple[list[bytes | str], float]:
        """Each task's masks, of `size` bytes each, or its problem; and the seconds they took."""
        answers, seconds = self.link.recv()

        def masks(rows: list[int]) -> bytes:
            starts = (row * self._stride for row in rows)
            return b"".join(self._masks[at : at + size] for at in starts)

        return [each if isinstance(each, str) else masks(each) for each in answers], seconds

    def close(self) -> None:
        self.link.close()
        self._masks.close()
