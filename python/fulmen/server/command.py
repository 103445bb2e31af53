"""`fulmen serve`: its flags. The HTTP libraries are imported only once it runs."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fulmen.chat.formats import CALL_PARSERS, REASONING_PARSERS
from fulmen.llm.command import add_engine_flags, follows_another_rank, open_llm, reporting_errors
from fulmen.llm.files import read_text
from fulmen.server.settings import Settings

API_KEY_VARIABLE = "FULMEN_API_KEY"


def _between(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            limits = f"at least {least}" if most == math.inf else f"{least} to {most}"
            raise argparse.ArgumentTypeError(f"expected {limits}, got {text}")
        return value

    return number


def _word(text: str) -> str:
    """An unset shell variable must not open the server to everyone."""
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a value, got an empty string")
    return text.strip()


_COUNT = {"type": _between(int, 1, math.inf), "metavar": "N"}
_SECONDS = {"type": _between(float, 0.1, math.inf), "metavar": "SECONDS"}
_WORDS = {"type": _word, "action": "extend", "nargs": "+"}
_FLAGS: dict[str, tuple[dict[str, Any], str]] = {
    "host": ({"type": _word}, "0.0.0.0 lets other machines in"),
    "port": ({"type": _between(int, 0, 65535)}, "0 takes a free one"),
    "api_key": ({**_WORDS, "metavar": "KEY"}, f"guards all but /health; or set {API_KEY_VARIABLE}"),
    "served_model_name": ({**_WORDS, "metavar": "NAME"}, "what clients call it, if not MODEL"),
    "enable_log_requests": ({"action": "store_true"}, "log a line for each request"),
    "tool_call_parser": (
        {"choices": CALL_PARSERS},
        "how the model writes calls; auto goes by its template",
    ),
    "reasoning_parser": (
        {"choices": REASONING_PARSERS},
        "how the model marks its reasoning; auto goes by the template",
    ),
    "max_body_bytes": (_COUNT, "a larger request gets a 413"),
    "max_n": (_COUNT, "completions in one request"),
    "max_answer_logprobs": (_COUNT, "log-probabilities in one answer"),
    "max_num_queued_reqs": (_COUNT, "open requests, past which the next gets a 429"),
    "max_num_queued_tokens": (_COUNT, "the same for the tokens of their prompts"),
    "max_num_queued_bytes": (_COUNT, "the same for their bodies"),
    "client_timeout": (_SECONDS, "for a client to send its headers or its body, or to read on"),
    "step_timeout": (_SECONDS, "a step that takes longer counts as a fault"),
    "shutdown_timeout": (
        {**_SECONDS, "type": _between(float, 0, math.inf)},
        "for open requests to finish after SIGTERM",
    ),
}


def add_serve(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_serve))
    parser.description = "Serves a model over HTTP, to OpenAI's clients."
    add = parser.add_argument_group("server").add_argument
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    for name, (options, about) in _FLAGS.items():
        if type(defaults[name]) in (int, float, str):
            about += f" (default: {defaults[name]})"
        add(f"--{name.replace('_', '-')}", **options, help=about)
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template")
    add("--max-logprobs", type=int, default=20, metavar="N", help="-1 allows all (default: 20)")
    add("--seed", type=int, metavar="N", help="gives seeds to the requests that have none")
    add("--skip-tokenizer-init", action="store_true", help="serve token ids alone")
    add("--enable-auto-tool-choice", action="store_true", help="as in vLLM; it is always on")
    add_engine_flags(parser)


def _serve(args: argparse.Namespace) -> int:
    from fulmen.server.lifecycle import serve

    given = {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
    keys = args.api_key or []
    if not keys and API_KEY_VARIABLE in os.environ:
        keys = [os.environ[API_KEY_VARIABLE].strip()]
        if not keys[0]:
            raise ValueError(f"{API_KEY_VARIABLE} is empty; expected a key, or no such variable")
    given["api_key"] = tuple(keys)
    given["served_model_name"] = tuple(args.served_model_name or [args.model])
    options = {
        "chat_template": read_text(args.chat_template) if args.chat_template else None,
        "max_logprobs": args.max_logprobs,
        "seed": args.seed,
        "skip_tokenizer_init": args.skip_tokenizer_init,
    }
    if follows_another_rank(args):
        open_llm(args, **options)  # It ends the process, and needs no port.
    return serve(Settings(**given), lambda: open_llm(args, **options))
