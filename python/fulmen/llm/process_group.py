"""The ranks of one model as their hosts see them: Gloo's collectives, and a pulse.

Gloo comes from torch, but no default process group is touched.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fulmen.llm.launchers import Place

# Errors pass through the engine as text, so a loss is known by these words.
RANK_LOST = "a rank was lost"
PULSE_SECONDS = 0.25
# A rank that dies closes its connections, and is missed at once. This is for a lost machine.
_SILENCE = timedelta(seconds=30)
_FOREVER = timedelta(days=3650)


def _group(store: dist.Store, name: str, place: Place, address: str | None) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    store = dist.PrefixStore(f"fulmen/{name}", store)
    if address is None:
        return gloo(store, place.rank, place.size, _SILENCE)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], _SILENCE
    return gloo(store, place.rank, place.size, options)


def _tensor(view: memoryview) -> torch.Tensor:
    return torch.frombuffer(view, dtype=torch.uint8)


class ProcessGroup:
    """A thread of its own calls `on_end`: with None once rank 0 has closed, or with a fault.
    It listens on `address`, or without one where GLOO_SOCKET_IFNAME says."""

    def __init__(
        self,
        store: dist.Store,
        place: Place,
        on_end: Callable[[str | None], None],
        address: str | None,
    ) -> None:
        self.rank, self.size = place.rank, place.size
        self.check: Callable[[], None] | None = None
        """The engine sets it. It raises if the network between the GPUs has failed."""
        self._on_end = on_end
        self._steps = _group(store, "steps", place, address)
        self._pulses = _group(store, "pulses", place, address)
        # An idle engine's ranks wait in a broadcast, and the pulse watches over that.
        self._broadcast: Any = dist.BroadcastOptions()
        self._gather: Any = dist.distributed_c10d.AllgatherOptions()
        self._broadcast.timeout = self._gather.timeout = _FOREVER
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="fulmen-pulse", daemon=True)
        self._thread.start()

    def broadcast(self, view: memoryview) -> None:
        """For the engine."""
        self._run(lambda steps: steps.broadcast([_tensor(view)], self._broadcast))

    def gather(self, own: memoryview, everyone: memoryview) -> None:
        """For the engine."""
        parts = list(_tensor(everyone).chunk(self.size))
        self._run(lambda steps: steps.allgather([parts], [_tensor(own)], self._gather))

    def close(self) -> None:
        """On rank 0, tells the others to end."""
        self._closing.set()
        self.wait()
        # This joins Gloo's threads. One that let go of a tensor while Python exits would abort.
        self._steps = self._pulses = None

    def wait(self) -> None:
        """Returns once `on_end` has."""
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, start: Callable[[Any], Any]) -> None:
        steps = self._steps  # Held, so that `close` never waits for this collective.
        if self._closing.is_set():
            raise RuntimeError("the ranks have ended")
        try:
            start(steps).wait()
        except RuntimeError as error:
            raise RuntimeError(f"{RANK_LOST}: {error}") from error

    def _beat(self) -> None:
        ends = torch.zeros(1, dtype=torch.int32, device="cpu")
        try:
            while not ends.item():
                ends.fill_(self._closing.wait(PULSE_SECONDS))
                self._pulses.allreduce([ends]).wait()
                if (check := self.check) is not None:
                    check()
        except RuntimeError as error:
            lost = None if self._closing.is_set() else f"{RANK_LOST}: {error}"
            self._closing.set()
            self._on_end(lost)
        else:
            self._on_end(None)
