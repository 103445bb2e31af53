"""Tensor parallelism with a thread for each rank, which starts far sooner than a process."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from fulmen import _core


class ThreadRank:
    """One of two ranks in this process, which start far sooner than processes."""

    size = 2

    def __init__(self, rank, barrier, board):
        self.rank, self._barrier, self._board = rank, barrier, board

    def _exchange(self, own):
        self._board[self.rank] = bytes(own)
        self._barrier.wait()
        both = list(self._board)
        self._barrier.wait()
        return both

    def broadcast(self, view):
        view[:] = self._exchange(view)[0]

    def gather(self, own, everyone):
        everyone[:] = b"".join(self._exchange(own))


@contextlib.contextmanager
def two_ranks():
    """The one LLM that is opened and closed inside shares its model with a thread."""
    shared, open_engine = (threading.Barrier(2, timeout=20), [None, None]), _core.open_engine
    followed = []

    def open_both(path, options, progress, _):
        def open_rank(rank):
            return open_engine(path, options, progress, ThreadRank(rank, *shared))

        followed.append(pool.submit(lambda: open_rank(1).follow()))
        return open_rank(0)

    with ThreadPoolExecutor(1) as pool, mock.patch.object(_core, "open_engine", open_both):
        yield
    followed[0].result()
