"""Starts Python, and looks at processes, which may end at any time."""

import contextlib
from pathlib import Path


def _read(path):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return path.read_bytes()
    return b""


def command_of(pid):
    """Empty once it has ended."""
    return _read(Path(f"/proc/{pid}/cmdline"))


def descendants(pid):
    found = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for task in list(Path(f"/proc/{pid}/task").iterdir()):
            for child in map(int, _read(task / "children").split()):
                found += [child, *descendants(child)]
    return found
