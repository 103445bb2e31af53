"""Opens an engine whose model is shared among processes, and sees that they end together.

Rank 0 takes the requests. The others only follow its steps, and exit when it closes or is lost.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

import fulmen
from fulmen import _core
from fulmen.llm.launchers import Place
from fulmen.llm.process_group import RANK_LOST, ProcessGroup

Options = dict[str, Any]

_START = timedelta(minutes=10)
_EXIT_SECONDS = 5
_WORKER = "import sys; sys.path[:] = sys.argv[1:]; from fulmen.llm.parallel import work; work()"


def _options_at(place: Place, options: Options, *, is_launched: bool) -> Options:
    """Each rank of a machine gets a GPU of its own, or a share of the cores."""
    own = dict(options)
    if options["threads"] == 0:
        own["threads"] = max(len(os.sched_getaffinity(0)) // place.local_size, 1)
    if not options["on_cpu"]:
        gpus = [each for each in fulmen.devices() if each.device != "cpu" and each.backend]
        if gpus or options["gpu"] is not None:
            # A launcher may show each rank only its own GPU.
            own["gpu"] = (options["gpu"] or 0) + (
                0 if is_launched and len(gpus) == 1 else place.local_rank
            )
    return own


def _exit(status: int, message: str | None = None) -> NoReturn:
    """At once, as another thread may be waiting for a rank that is gone."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        if message:
            print(f"fulmen: error: {message}", file=sys.stderr)
        sys.stderr.flush()
    os._exit(status)


def _launched_store(place: Place) -> dist.Store:
    if "MASTER_ADDR" not in os.environ:
        raise ValueError("MASTER_ADDR is not set; expected the name of rank 0's machine")
    os.environ.setdefault("MASTER_PORT", "29500")
    store: dist.Store = next(dist.rendezvous("env://", place.rank, place.size, timeout=_START))[0]
    return store


def _meet(store: dist.Store, place: Place, check: Callable[[], None] = lambda: None) -> None:
    """Waits for all the ranks to have started, which may take longer than Gloo allows."""
    store.set(f"fulmen/started/{place.rank}", "")
    deadline = time.monotonic() + _START.total_seconds()
    while not store.check([f"fulmen/started/{rank}" for rank in range(place.size)]):
        check()
        if time.monotonic() > deadline:
            raise RuntimeError(f"not all of the {place.size} ranks started within {_START}")
        time.sleep(0.02)


def _follow(
    store: dist.Store, place: Place, folder: Path, options: Options, *, is_launched: bool
) -> NoReturn:
    def end(problem: str | None) -> NoReturn:
        _exit(
            int(problem is not None),
            f"rank {place.rank}: {problem}" if problem and is_launched else None,
        )

    if threading.current_thread() is threading.main_thread():  # Rank 0 may need this one to drain.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    _meet(store, place)
    group = ProcessGroup(store, place, end, on_loopback=not is_launched)
    try:
        own = _options_at(place, options, is_launched=is_launched)
        _core.open_engine(os.fsencode(folder), own, lambda _done, _total: None, group).follow()
    except Exception as error:
        if not is_launched and RANK_LOST not in str(error):
            store.set("fulmen/problem", f"rank {place.rank}: {error}")
        end(str(error))
    group.wait()
    end(None)


def follow(place: Place, folder: Path, options: Options) -> NoReturn:
    """What a launcher's ranks other than the first do. It ends the process."""
    _follow(_launched_store(place), place, folder, options, is_launched=True)


def work() -> NoReturn:
    """The whole life of a rank that a Leader started."""

    def outlive_no_leader() -> None:
        os.read(sys.stdin.fileno(), 1)
        _exit(1)

    place, path, folder, options = pickle.load(sys.stdin.buffer)
    threading.Thread(target=outlive_no_leader, daemon=True).start()
    _follow(dist.FileStore(path, place.size), place, folder, options, is_launched=False)


class Leader:
    """Rank 0. Without a `place` from a launcher, it starts the other ranks on this machine."""

    def __init__(self, size: int, place: Place | None) -> None:
        self.failure: str | None = None
        self._is_launched = place is not None
        self._place = place or Place(0, size, 0, size)
        self._cleanup = contextlib.ExitStack()
        self._workers: list[subprocess.Popen[bytes]] = []
        self._on_gpu = False
        atexit.register(self.close)

    def open_engine(
        self, folder: Path, options: Options, progress: Callable[[int, int], None]
    ) -> _core.Engine:
        """Returns once every rank has loaded its share."""
        place, is_launched = self._place, self._is_launched
        try:
            self._store = _launched_store(place) if is_launched else self._start(folder, options)
            _meet(self._store, place, self._check_workers)
            group = ProcessGroup(self._store, place, self._on_end, on_loopback=not is_launched)
            self._cleanup.callback(group.close)
            own = _options_at(place, options, is_launched=is_launched)
            try:
                engine = _core.open_engine(os.fsencode(folder), own, progress, group)
            except RuntimeError as error:
                raise RuntimeError(self._explained(str(error))) from None
        except BaseException:
            self.close()
            raise
        self._on_gpu = own["gpu"] is not None
        return engine

    def close(self) -> None:
        """Ends the other ranks."""
        atexit.unregister(self.close)
        self._cleanup.close()

    def _start(self, folder: Path, options: Options) -> dist.Store:
        size = self._place.size
        path = os.path.join(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "ranks")
        self._cleanup.callback(self._end_workers)
        for rank in range(1, size):
            command = [sys.executable, "-c", _WORKER, *sys.path]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            self._workers.append(worker)
            assert worker.stdin is not None
            pickle.dump((Place(rank, size, rank, size), path, folder, options), worker.stdin)
            worker.stdin.flush()
        return dist.FileStore(path, size)

    def _end_workers(self) -> None:
        for worker in self._workers:
            with worker:
                worker.kill()

    def _check_workers(self) -> None:
        for rank, worker in enumerate(self._workers, 1):
            if worker.poll() is not None:
                raise RuntimeError(
                    f"rank {rank} ended with status {worker.returncode} as it started"
                )

    def _explained(self, problem: str) -> str:
        """A rank that was lost may have said why."""
        if RANK_LOST in problem and self._workers and self._store.check(["fulmen/problem"]):
            return self._store.get("fulmen/problem").decode()
        return problem

    def _on_end(self, problem: str | None) -> None:
        if problem is None:
            return
        self.failure = self._explained(problem)
        if self._on_gpu:  # Its kernels may wait for the lost rank for ever.
            timer = threading.Timer(_EXIT_SECONDS, _exit, (1, self.failure))
            timer.daemon = True
            timer.start()
