"""`fulmen generate` and `fulmen chat`. Answers go to stdout, and all else to stderr."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fulmen.llm import LLM, Completion, SamplingParams, Stream
from fulmen.llm.files import read_text
from fulmen.llm.launchers import launched_place

_SWITCH = {"action": argparse.BooleanOptionalAction}
_FROM_MODEL = "default: the model's"

# Each flag is the option of that name, with dashes.
_ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "device": {"help": "auto, cpu or cuda"},
    "dtype": {"help": "auto, float32, float16 or bfloat16"},
    "quantization": {"help": "round the weights at load: fp8, int8, mxfp4 or nvfp4"},
    "fp8_activations": {**_SWITCH, "help": "with FP8 weights; default: in large steps on Hopper"},
    "tensor_parallel_size": {"type": int, "help": "processes that share the model; default: 1"},
    "revision": {"help": "a branch, tag or commit on the hub"},
    "download_dir": {"help": "default: the hub's cache"},
    "load_format": {"help": "auto, or dummy for random weights"},
    "tokenizer": {"help": "a folder or hub name; default: the model's"},
    "max_model_len": {"type": int, "help": "the longest prompt and completion together"},
    "max_num_seqs": {"type": int, "help": "sequences in one step"},
    "max_num_batched_tokens": {"type": int, "help": "tokens in one step"},
    "block_size": {"type": int, "help": "tokens in a page of the cache"},
    "kv_cache_dtype": {"help": "auto or fp8"},
    "kv_cache_memory_bytes": {"type": int, "help": "default: from the free memory"},
    "num_gpu_blocks_override": {"type": int, "help": "the cache's size in pages"},
    "gpu_memory_utilization": {"type": float, "help": "the engine's share; default: 0.9"},
    "enable_prefix_caching": {**_SWITCH, "help": "default: on"},
    "async_scheduling": {**_SWITCH, "help": "queue a step while one runs; default: on a GPU"},
    "enforce_eager": {**_SWITCH, "help": "capture no CUDA graphs"},
    "reproducible": {**_SWITCH, "help": "the same tokens whatever the batch and the cache"},
    "threads": {"type": int, "help": "default: one for each core"},
}
_SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "default: the context that is left"},
    "min_tokens": {"type": int, "help": "don't stop before this many"},
    "temperature": {"type": float, "help": f"0 is greedy; {_FROM_MODEL}"},
    "top_k": {"type": int, "help": _FROM_MODEL},
    "top_p": {"type": float, "help": _FROM_MODEL},
    "min_p": {"type": float, "help": _FROM_MODEL},
    "repetition_penalty": {"type": float, "help": _FROM_MODEL},
    "frequency_penalty": {"type": float, "help": "-2 to 2"},
    "presence_penalty": {"type": float, "help": "-2 to 2"},
    "seed": {"type": int, "help": "default: random"},
    "stop": {"action": "append", "help": "end before this text; may be repeated"},
    "ignore_eos": {**_SWITCH, "help": "go on past the model's end tokens"},
}


def _add_flags(parser: argparse.ArgumentParser, title: str, flags: dict[str, Any]) -> None:
    group = parser.add_argument_group(title)
    for name, settings in flags.items():
        metavar = {int: "N", float: "X"}.get(settings.get("type"))
        extra: dict[str, Any] = {"metavar": metavar} if metavar else {}
        group.add_argument(f"--{name.replace('_', '-')}", **settings, **extra)


def _given(args: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name in flags if (value := getattr(args, name)) is not None}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    _add_flags(parser, "engine", _ENGINE_FLAGS)


def follows_another_rank(args: argparse.Namespace) -> bool:
    """Whether a launcher started this process only to hold a share of the model."""
    place = launched_place(args.tensor_parallel_size or 1)
    return place is not None and place.rank > 0


def open_llm(args: argparse.Namespace, **options: Any) -> LLM:
    """Loads the model that add_engine_flags' flags describe, and says where it runs."""
    llm = LLM(args.model, **options | _given(args, _ENGINE_FLAGS))
    info = llm.info
    weights = "random weights" if args.load_format == "dummy" else "weights"
    _note(
        f"{args.model} on {info.device}: {info.weight_bytes / 1e6:,.0f} MB of "
        f"{info.quantization or info.dtype} {weights}, a context of {info.max_model_len:,} tokens"
    )
    return llm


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
    _add_flags(parser, "sampling", _SAMPLING_FLAGS)


def add_chat(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_chat))
    parser.description = "Each line is a message. /clear starts afresh, and /exit or Ctrl-D ends."
    add_engine_flags(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="the first message")
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja template")
    _add_flags(parser, "sampling", _SAMPLING_FLAGS)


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
        stream = llm.stream(prompt, SamplingParams(**_given(args, _SAMPLING_FLAGS)))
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
    params = SamplingParams(**_given(args, _SAMPLING_FLAGS))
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
