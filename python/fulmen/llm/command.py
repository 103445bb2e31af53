"""`fulmen generate` and `fulmen chat`. Answers go to stdout, and all else to stderr."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fulmen.llm import LLM, Completion, SamplingParams, Stream
from fulmen.llm.files import read_text
from fulmen.llm.flags import ENGINE_FLAGS, SAMPLING_FLAGS, add_flags, given
from fulmen.llm.launchers import launched_place


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    add_flags(parser, "engine", ENGINE_FLAGS)


def follows_another_rank(args: argparse.Namespace) -> bool:
    """Whether a launcher started this process only to hold a share of the model."""
    place = launched_place(args.tensor_parallel_size or 1)
    return place is not None and place.rank > 0


def load(model: str, options: dict[str, Any]) -> LLM:
    """Also says where it runs."""
    llm = LLM(model, **options)
    info = llm.info
    weights = "random weights" if options.get("load_format") == "dummy" else "weights"
    _note(
        f"{model} on {info.device}: {info.weight_bytes / 1e6:,.0f} MB of "
        f"{info.quantization or info.dtype} {weights}, a context of {info.max_model_len:,} tokens"
    )
    return llm


def open_llm(args: argparse.Namespace, **options: Any) -> LLM:
    """Loads the model that add_engine_flags' flags describe."""
    return load(args.model, options | given(args, ENGINE_FLAGS))


def reporting_errors(
    run: Callable[[argparse.Namespace], int],
) -> Callable[[argparse.Namespace], int]:
    """Makes a command print the engine's refusals, with no traceback."""

    def run_and_report(args: argparse.Namespace) -> int:
        try:
            return run(args)
        except (ValueError, RuntimeError, ModuleNotFoundError) as error:
            _note(f"fulmen: error: {error}")
            return 2

    return run_and_report


def add_generate(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_generate))
    add_engine_flags(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text to continue; - reads stdin")
    add_flags(parser, "sampling", SAMPLING_FLAGS)


def add_chat(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_chat))
    parser.description = "Each line is a message. /clear starts afresh, and /exit or Ctrl-D ends."
    add_engine_flags(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="the first message")
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja template")
    add_flags(parser, "sampling", SAMPLING_FLAGS)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _write(text: str, end: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end=end, flush=True)


def _print_stream(stream: Stream) -> Completion:
    with stream:
        is_reasoning = False
        for delta in stream:
            if thought := "".join(text for part, text in delta.pieces if part.kind == "reasoning"):
                print(thought, end="", file=sys.stderr, flush=True)
                is_reasoning = True
            if is_reasoning and (delta or delta.finish_reason):
                _note("\n")
                is_reasoning = False
            _write(delta)
    _write("", end="\n")
    return delta.completion


def _generate(args: argparse.Namespace) -> int:
    prompt = (
        sys.stdin.read() if args.prompt == "-" and not follows_another_rank(args) else args.prompt
    )
    with open_llm(args) as llm:
        stream = llm.stream(prompt, SamplingParams(**given(args, SAMPLING_FLAGS)))
        _write(prompt)
        start = time.perf_counter()
        completion = _print_stream(stream)
    count, seconds = len(completion.token_ids), time.perf_counter() - start
    _note(f"{count} tokens in {seconds:.1f} s, {count / seconds:.1f} tokens/s")
    return 1 if completion.finish_reason == "error" else 0


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() == "/exit":
            return
        if line.strip():
            yield line.strip()


def _chat(args: argparse.Namespace) -> int:
    params = SamplingParams(**given(args, SAMPLING_FLAGS))
    template = read_text(args.chat_template) if args.chat_template else None
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    history = opening
    status = 0
    with open_llm(args, chat_template=template) as llm:
        # A bad template or flag is reported before anyone has typed.
        llm.stream_chat([*opening, {"role": "user", "content": "Hi"}], params).close()
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            messages = [*history, {"role": "user", "content": line}]
            try:
                reply = _print_stream(llm.stream_chat(messages, params))
                history = [*messages, reply.message]
            except ValueError as error:
                _note(f"fulmen: error: {error}. /clear starts afresh.")
                status = 1
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                _note("\nInterrupted; that message is forgotten.")
    return status
