"""`fulmen serve`: its flags. The HTTP libraries are imported only once it runs."""

import argparse
import dataclasses
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from fulmen.chat.formats import CALL_PARSERS, REASONING_PARSERS
from fulmen.llm import LoRARequest, flags, vllm_options
from fulmen.llm.command import follows_another_rank, load, reporting_errors
from fulmen.llm.launchers import launched_place
from fulmen.server.nodes import NODE_FLAGS, torchrun_command
from fulmen.server.settings import Launch, Settings

API_KEY_VARIABLE = "FULMEN_API_KEY"
# A key that was set for vLLM must not leave this server open.
_KEY_VARIABLES = (API_KEY_VARIABLE, "VLLM_API_KEY")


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


def _lora_module(text: str) -> LoRARequest:
    """NAME=PATH, or vLLM's JSON object."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        given = flags.json_object(text)
        if given.keys() - {"name", "path", "base_model_name"}:
            raise argparse.ArgumentTypeError(f"expected only a name and a path, got {text}")
        name, path = given.get("name", ""), given.get("path", "")
    if not all(isinstance(part, str) and part for part in (name, path)):
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, got {text}")
    return LoRARequest(name, path)


_COUNT = {"type": _between(flags.size, 1, math.inf), "metavar": "N"}
_SECONDS = {"type": _between(float, 0.1, math.inf), "metavar": "SECONDS"}
_WORDS = {"type": _word, "action": "extend", "nargs": "+"}
_FLAGS: dict[str, tuple[dict[str, Any], str]] = {
    "host": ({"type": _word}, "0.0.0.0 lets other machines in"),
    "port": ({"type": _between(int, 0, 65535)}, "0 takes a free one"),
    "uds": ({"type": _word, "metavar": "PATH"}, "listen on this Unix socket instead"),
    "api_key": ({**_WORDS, "metavar": "KEY"}, "guards all but /health; or set FULMEN_API_KEY"),
    "served_model_name": ({**_WORDS, "metavar": "NAME"}, "what clients call it, if not MODEL"),
    "lora_modules": (
        {**_WORDS, "type": _lora_module, "metavar": "NAME=PATH"},
        "adapters, which clients choose as the model",
    ),
    "enable_log_requests": (flags.SWITCH, "log a line for each request"),
    "enable_trainer_routes": (flags.SWITCH, "add /pause, /sleep, /update_weights; needs a key"),
    "scheduling_policy": ({"choices": ("priority", "fcfs")}, "fcfs refuses a request's priority"),
    "default_chat_template_kwargs": (
        {"type": flags.json_object},
        "template variables for requests that don't set them",
    ),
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
    "max_num_queued_tokens": (_COUNT, "their prompts' tokens, past which a large one gets a 429"),
    "max_num_queued_bytes": (_COUNT, "their bodies' bytes, past which a large one gets a 429"),
    "client_timeout": (_SECONDS, "for a client to send its request, or to read more of the answer"),
    "step_timeout": (_SECONDS, "a longer step stops the server"),
    "shutdown_timeout": (
        {**_SECONDS, "type": _between(float, 0, math.inf)},
        "for open requests to finish after SIGTERM",
    ),
}
_ENGINE_FLAGS: flags.Flags = vllm_options.FLAGS | {
    "chat_template": {"metavar": "FILE", "help": "a Jinja template: its file, or its source"},
}
_RAY_FLAGS: flags.Flags = {
    "ray": {
        "metavar": "ADDRESS",
        "help": "local starts Ray here; auto or HOST:PORT joins a cluster",
    },
    "data_parallel_size": {**_COUNT, "help": "replicas; default with --ray: as many as fit"},
    "data_parallel_size_local": {**_COUNT, "help": argparse.SUPPRESS},
}


def add_serve(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_serve))
    parser.description = "Serves a model over HTTP. It takes vLLM's launch commands."
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a folder, or a hub name")
    parser.add_argument("--model", help="the same as MODEL")
    parser.add_argument("--config", metavar="FILE", help="flags in YAML; those given here win")
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    own = {}
    for name, (options, about) in _FLAGS.items():
        is_shown = type(defaults[name]) in (int, float, str)
        own[name] = options | {"help": about + is_shown * f" (default: {defaults[name]})"}
    flags.add_flags(parser, "server", own)
    flags.add_flags(parser, "engine", _ENGINE_FLAGS)
    flags.add_flags(parser, "replicas", _RAY_FLAGS)
    flags.add_flags(parser, "several machines", NODE_FLAGS)


def _keys_in_environment() -> list[str]:
    for name in _KEY_VARIABLES:
        if name in os.environ:
            if not (key := os.environ[name].strip()):
                raise ValueError(f"{name} is empty; expected a key, or no such variable")
            return [key]
    return []


def _has_replicas(args: argparse.Namespace) -> bool:
    return bool(args.ray) or (args.data_parallel_size or 1) > 1


def _share_experts(args: argparse.Namespace) -> None:
    """With expert parallelism, vLLM's data-parallel ranks hold one copy of the experts between
    them. Replicas would each need all, so the ranks become tensor-parallel ones."""
    if args.enable_expert_parallel and not args.ray and (args.data_parallel_size or 1) > 1:
        args.tensor_parallel_size = (args.tensor_parallel_size or 1) * args.data_parallel_size
        args.data_parallel_size = None
        ranks = f"--tensor-parallel-size {args.tensor_parallel_size}"
        print(f"Data and expert parallelism together run as {ranks}", file=sys.stderr)


def _lora_modules(args: argparse.Namespace, taken: tuple[str, ...]) -> tuple[LoRARequest, ...]:
    modules = tuple(args.lora_modules or ())
    if modules and not args.enable_lora:
        raise ValueError("--lora-modules came without --enable-lora; expected both")
    names = [*taken, *(each.name for each in modules)]
    for each in modules:
        if names.count(each.name) > 1:
            raise ValueError(f"--lora-modules reuses the name {each.name}; expected one for each")
    return modules


def read_launch(args: argparse.Namespace) -> Launch:
    if not (model := args.model_tag or args.model):
        raise ValueError("there is no MODEL; expected a folder, or a name on the hub")
    if args.data_parallel_size_local not in (None, args.data_parallel_size or 1):
        raise ValueError(
            "--data-parallel-size-local differs from -dp; expected --ray for a cluster"
        )
    _share_experts(args)
    if (args.nnodes or 1) > 1 and _has_replicas(args):
        raise ValueError("--nnodes came with replicas; expected --ray ADDRESS for a cluster")
    if args.headless and not args.node_rank:
        raise ValueError("--headless came without --node-rank; expected a rank above 0")
    given = flags.given(args, _FLAGS)
    given["api_key"] = tuple(args.api_key or _keys_in_environment())
    if args.enable_trainer_routes and not given["api_key"]:
        raise ValueError("--enable-trainer-routes came with no key; expected --api-key too")
    if args.enable_trainer_routes and _has_replicas(args):
        raise ValueError("--enable-trainer-routes came with replicas; expected a single engine")
    given["served_model_name"] = tuple(args.served_model_name or [model])
    given["lora_modules"] = _lora_modules(args, given["served_model_name"])
    options = flags.given(args, _ENGINE_FLAGS)
    options, unused = vllm_options.translate(options, flags.flag_of)
    if unused:
        print(f"Without effect in Fulmen: {', '.join(unused)}", file=sys.stderr)
    return Launch(Settings(**given), model, options)


def _serve(args: argparse.Namespace) -> int:
    launch = read_launch(args)
    if _has_replicas(args):
        if importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError("replicas run on Ray: pip install 'fulmen[ray]'", name="ray")
        from fulmen.ray.cluster import serve_replicas

        return serve_replicas(launch, args.ray or "local", args.data_parallel_size)
    ranks = args.tensor_parallel_size or 1
    if args.nnodes not in (None, 1) and launched_place(ranks) is None:
        os.execv(sys.executable, torchrun_command(args, ranks, args.argv))
    if follows_another_rank(args):
        load(launch.model, launch.options)  # It ends the process, and needs no port.
    from fulmen.server.lifecycle import serve

    return serve(launch)
