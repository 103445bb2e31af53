"""A child process to measure in, so that a kernel that faults or hangs doesn't end the run."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar, cast

T = TypeVar("T")


class WorkerLostError(ChildProcessError):
    """The process died, or gave no answer in time."""


class Worker:
    """Calls functions in a process that it starts on demand; in this one, unless `isolated`."""

    def __init__(self, *, isolated: bool) -> None:
        self._isolated = isolated
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[[], T], seconds: float | None = None) -> T:
        """Returns or raises what `function` does. All three must be fit to pickle."""
        if not self._isolated:
            return function()
        process, pipe = self._child = self._child or _start()
        try:
            pipe.send(function)
            if not pipe.poll(seconds):
                self.stop()
                raise WorkerLostError(f"no answer in {seconds:g} s")
            answer = pipe.recv()
        except (EOFError, ConnectionError) as error:
            process.join(1)
            self.stop()
            raise WorkerLostError(f"the process ended with status {process.exitcode}") from error
        if isinstance(answer, Exception):
            raise answer
        return cast(T, answer)

    def stop(self) -> None:
        """Ends the process. The next call gets a new one."""
        if self._child:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join()
            pipe.close()


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    try:
        while True:
            function = pipe.recv()
            try:
                answer = function()
            except Exception as error:
                answer = error
            pipe.send(answer)
    except (EOFError, ConnectionError):  # The parent has gone.
        return
