"""Opens an engine whose model is shared among processes, and sees that they end together.

Rank 0 takes the requests. The others only follow its steps, and exit when it closes or is lost.
"""

import atexit
import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, cast

import torch.distributed as dist

import fulmen
from fulmen import _core
from fulmen.llm import rendezvous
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
        own["threads"] = max(_core.usable_cores() // place.local_size, 1)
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
    host, port = rendezvous.master()
    has_store = dist.is_initialized() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if place.rank > 0 or has_store:
        found = dist.rendezvous("env://", place.rank, place.size, timeout=_START)
        return cast(dist.Store, next(found)[0])
    address = rendezvous.store_address(
        host, rendezvous.address_of(host), on_one_machine=place.local_size == place.size
    )
    listener = rendezvous.listen(address, port)
    return dist.TCPStore(host, port, place.size, True, _START, master_listen_fd=listener)


def _meet(
    store: dist.Store,
    place: Place,
    on_end: Callable[[str | None], None],
    check: Callable[[], None] = lambda: None,
    *,
    is_launched: bool,
) -> ProcessGroup:
    """Waits for all the ranks to have started, which may take longer than Gloo allows."""
    master = rendezvous.address_of(rendezvous.master()[0]) if is_launched else "127.0.0.1"
    keys = [f"fulmen/started/{rank}" for rank in range(place.size)]
    store.set(keys[place.rank], master)
    deadline = time.monotonic() + _START.total_seconds()
    while not store.check(keys):
        check()
        if time.monotonic() > deadline:
            raise RuntimeError(f"not all of the {place.size} ranks started within {_START}")
        time.sleep(0.02)
    if is_launched and "GLOO_SOCKET_IFNAME" in os.environ:
        return ProcessGroup(store, place, on_end, None)
    target = rendezvous.route_target(master, [store.get(key).decode() for key in keys])
    return ProcessGroup(store, place, on_end, rendezvous.own_address_toward(target))


def _follow(
    store: dist.Store,
    place: Place,
    find: Callable[[], Path],
    options: Options,
    *,
    is_launched: bool,
) -> NoReturn:
    def end(problem: str | None) -> NoReturn:
        _exit(
            int(problem is not None),
            f"rank {place.rank}: {problem}" if problem and is_launched else None,
        )

    group = _meet(store, place, end, is_launched=is_launched)
    if threading.current_thread() is threading.main_thread():  # Rank 0 may need this one to drain.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    try:
        own = _options_at(place, options, is_launched=is_launched)
        _core.open_engine(os.fsencode(find()), own, lambda _done, _total: None, group).follow()
    except Exception as error:
        if RANK_LOST not in str(error):
            with contextlib.suppress(RuntimeError):
                store.set("fulmen/problem", f"rank {place.rank}: {error}")
        end(str(error))
    group.wait()
    end(None)


def follow(place: Place, find: Callable[[], Path], options: Options) -> NoReturn:
    """What a launcher's ranks other than the first do. It ends the process. They meet before they
    `find` the model, since a download may take any time."""
    _follow(_launched_store(place), place, find, options, is_launched=True)


def work() -> NoReturn:
    """The whole life of a rank that a Leader started."""

    def outlive_no_leader() -> None:
        os.read(sys.stdin.fileno(), 1)
        _exit(1)

    place, path, folder, options = pickle.load(sys.stdin.buffer)
    threading.Thread(target=outlive_no_leader, daemon=True).start()
    _follow(dist.FileStore(path, place.size), place, lambda: folder, options, is_launched=False)


class Leader:
    """Rank 0. Without a `place` from a launcher, it starts the other ranks on this machine."""

    def __init__(self, size: int, place: Place | None) -> None:
        self.failure: str | None = None
        self._is_launched = place is not None
        self._place = place or Place(0, size, 0, size)
        self._cleanup = contextlib.ExitStack()
        self._workers: list[subprocess.Popen[bytes]] = []
        self._on_gpu = False
        self._pid = os.getpid()
        self._group: ProcessGroup | None = None
        atexit.register(self.close)
        if place is not None:
            self._store = _launched_store(place)
            self._join()

    def open_engine(
        self, folder: Path, options: Options, progress: Callable[[int, int], None]
    ) -> _core.Engine:
        """Returns once every rank has loaded its share."""
        if not self._is_launched:
            self._store = self._start(folder, options)
            self._join()
        own = _options_at(self._place, options, is_launched=self._is_launched)
        try:
            engine = _core.open_engine(os.fsencode(folder), own, progress, self._group)
        except RuntimeError as error:
            raise RuntimeError(self.failure or self._explained(str(error))) from None
        self._on_gpu = own["gpu"] is not None
        return engine

    def close(self) -> None:
        """Ends the other ranks, unless this process is only a fork of their leader."""
        atexit.unregister(self.close)
        if os.getpid() == self._pid:
            self._cleanup.close()

    def _join(self) -> None:
        check, is_launched = self._check_workers, self._is_launched
        self._group = _meet(self._store, self._place, self._on_end, check, is_launched=is_launched)
        self._cleanup.callback(self._group.close)

    def _start(self, folder: Path, options: Options) -> dist.Store:
        size = self._place.size
        scratch = tempfile.mkdtemp()
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        path = os.path.join(scratch, "ranks")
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
        with contextlib.suppress(RuntimeError):
            if RANK_LOST in problem and self._store.check(["fulmen/problem"]):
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
