"""Checks those of `LLM`'s options that the engine takes in another form."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from fulmen.llm.files import read_settings
from fulmen.llm.vllm_options import STORED_QUANTIZATIONS

DTYPES = {
    "auto": None,
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}
CACHE_DTYPES = DTYPES | dict.fromkeys(("fp8", "fp8_e4m3", "float8_e4m3fn"), "float8_e4m3fn")
LOAD_FORMATS = {"auto": "safetensors", "safetensors": "safetensors", "dummy": "dummy"}
FORMATS = ("fp8", "int8", "int4", "mxfp4", "nvfp4")
QUANTIZATIONS = {name: name for name in FORMATS} | dict.fromkeys(("None", *STORED_QUANTIZATIONS))
_MOST_RANKS = 1024


def choice(option: str, value: object, choices: Mapping[str, str | None]) -> str | None:
    name = str(value).removeprefix("torch.")
    if name not in choices:
        raise ValueError(f"{option} is {value!r}; expected one of {', '.join(choices)}")
    return choices[name]


def device_options(device: object) -> dict[str, object]:
    match = re.fullmatch(r"auto|cpu|(cuda)(?::(\d{1,4}))?", str(device))
    if not match:
        raise ValueError(f'device is {device!r}; expected "auto", "cpu", "cuda" or "cuda:N"')
    return {"on_cpu": match[0] == "cpu", "gpu": int(match[2] or 0) if match[1] else None}


def json_of(option: str, settings: object) -> str | None:
    if settings is not None and not isinstance(settings, Mapping):
        raise TypeError(f"{option} is a {type(settings).__name__}; expected a dict")
    try:
        return json.dumps(dict(settings)) if settings else None
    except TypeError as error:
        raise TypeError(f"{option} can't be written as JSON: {error}") from None


def generation_options(
    source: str | os.PathLike[str], overrides: Mapping[str, object] | None
) -> dict[str, object]:
    """`source` is "auto" for the checkpoint's file, "vllm" for none, or a folder with one."""
    text = json_of("override_generation_config", overrides)
    if source not in ("auto", "vllm"):
        if not (path := Path(source, "generation_config.json")).is_file():
            expected = 'expected "auto", "vllm" or a folder with a generation_config.json'
            raise ValueError(f"generation_config is {source!r}; {expected}")
        text = json.dumps(read_settings(path) | dict(overrides or {}))
    return {"generation_config": source == "auto", "override_generation_config": text}


def rank_count(size: object) -> int:
    if not isinstance(size, int) or isinstance(size, bool) or not 1 <= size <= _MOST_RANKS:
        raise ValueError(f"tensor_parallel_size is {size!r}; expected 1 to {_MOST_RANKS}")
    return size
