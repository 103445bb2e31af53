"""Reads a checkpoint's text files, with errors that name them."""

import json
from pathlib import Path
from typing import Any


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not in UTF-8: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} holds a {type(settings).__name__}; expected an object")
    return settings
