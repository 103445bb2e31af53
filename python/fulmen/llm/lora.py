"""LoRA adapters: how a request names one, and the ones that have been read."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fulmen import _core
from fulmen.llm.dispatch import Dispatcher, Prepared
from fulmen.llm.hub import ADAPTER_FILES, Source

_USUAL_CAPACITY = 16
# A file's times are rounded to the kernel's tick, or by some file systems to whole seconds. So one
# that has just changed may change again and keep them.
_SETTLING_NS = 10**8
_COARSE_SETTLING_NS = 3 * 10**9


@dataclass(frozen=True)
class LoRARequest:
    """Chooses an adapter for a request, in an `LLM` with `enable_lora`.

    Args:
        name: What errors call it. Adapters are told apart by their weights, never by their names.
        path: A folder or a hub name, with the files that PEFT saves. When they change, later
            requests get the new weights.
    """

    name: str
    path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f"path is {self.path!r}; expected a folder or a hub name")


class _Read(NamedTuple):
    adapter: _core.Adapter
    stamps: list[tuple[int, ...]] | None
    """Of its files, if a change to them would show."""


def _checked(request: object) -> LoRARequest | None:
    if not isinstance(request, LoRARequest | None):
        raise TypeError(f"lora_request is a {type(request).__name__}; expected a LoRARequest")
    return request


def _has_settled(changed_ns: int) -> bool:
    is_coarse = changed_ns % 10**9 == 0
    return time.time_ns() - changed_ns >= (_COARSE_SETTLING_NS if is_coarse else _SETTLING_NS)


def _stamps(folder: Path) -> list[tuple[int, ...]] | None:
    found = [path.stat() for name in ADAPTER_FILES if (path := folder / name).exists()]
    if not all(_has_settled(each.st_ctime_ns) for each in found):
        return None
    return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]


class Adapters:
    """Keeps the most recently used on the host. A request keeps its own for as long as it runs."""

    def __init__(
        self, capacity: int | None, slots: int, download_dir: str | os.PathLike[str] | None
    ) -> None:
        if capacity is not None and (type(capacity) is not int or capacity < 1):
            raise ValueError(f"max_cpu_loras is {capacity!r}; expected a positive integer")
        self._capacity, self._slots = capacity or _USUAL_CAPACITY, slots
        self._download_dir = download_dir
        self._downloads: dict[object, Path] = {}
        self._read: OrderedDict[Path, _Read] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, request: LoRARequest | None, dispatcher: Dispatcher) -> _core.Adapter | None:
        if (request := _checked(request)) is None:
            return None
        engine = dispatcher.engine
        folder = self._folder_of(request.path)
        with self._lock:
            known, stamps = self._read.get(folder), _stamps(folder)
            if known is None or stamps is None or stamps != known.stamps:
                try:
                    adapter = engine.load_lora(
                        os.fsencode(folder), known.adapter if known else None
                    )
                except ValueError as error:
                    raise ValueError(f"adapter {request.name!r}: {error}") from None
                known = self._read[folder] = _Read(adapter, stamps)
            self._read.move_to_end(folder)
            if len(self._read) > max(self._capacity, self._slots):
                self._read.popitem(last=False)
            return known.adapter

    def for_each(
        self,
        given: LoRARequest | Sequence[LoRARequest | None] | None,
        count: int,
        dispatcher: Dispatcher,
    ) -> list[_core.Adapter | None]:
        """For `count` prompts. Equal requests get the same weights."""
        each: Sequence[Any] = given if isinstance(given, list | tuple) else [given] * count
        if len(each) != count:
            raise ValueError(f"lora_request has {len(each)} entries; expected one for each prompt")
        found = {one: self.get(one, dispatcher) for one in dict.fromkeys(map(_checked, each))}
        return [found[one] for one in each]

    def clear(self) -> None:
        self._read = OrderedDict()

    def _folder_of(self, path: str | os.PathLike[str]) -> Path:
        """The hub is asked once for each name."""
        source = Source(path, None, self._download_dir)
        if source.is_local:
            return source.adapter().absolute()
        if path not in self._downloads:
            self._downloads[path] = source.adapter()
        return self._downloads[path]


def with_adapter(prepared: Prepared, adapter: _core.Adapter | None) -> Prepared:
    if adapter is None:
        return prepared
    return prepared._replace(options=prepared.options | {"lora": adapter})
