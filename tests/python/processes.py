"""Starts Python, and looks at processes, which may end at any time."""

import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

from fulmen.cli import main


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


def run_python(source):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr


def status_of(argv):
    try:
        return main([str(arg) for arg in argv])
    except SystemExit as stop:
        return stop.code
