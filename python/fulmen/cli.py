"""The `fulmen` command. Only the subcommands that need torch import it."""

import argparse
import os
import sys
from collections.abc import Sequence

import fulmen
from fulmen.bench import command as bench
from fulmen.check import command as check
from fulmen.llm import command as llm
from fulmen.profile import command as profile
from fulmen.server import command as server
from fulmen.server.command_line import expanded, with_dashes


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Exits on bad flags. The result's `run` is the subcommand."""
    parser = argparse.ArgumentParser(
        prog="fulmen", description="Exact attention and GEMM kernels, and an LLM engine."
    )
    parser.add_argument("--version", action="version", version=f"fulmen {fulmen.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    llm.add_generate(commands.add_parser("generate", help="continue a text with a language model"))
    llm.add_chat(commands.add_parser("chat", help="talk to a language model"))
    serve = commands.add_parser("serve", help="serve a model to OpenAI's and Anthropic's clients")
    server.add_serve(serve)
    info = commands.add_parser("info", help="show the backends built and the one each device uses")
    info.set_defaults(run=_info)
    check.add_check(commands.add_parser("check", help="test every kernel on this GPU, and time it"))
    bench.add_commands(commands.add_parser("bench", help="measure Fulmen beside its peers"))
    profile.add_commands(commands.add_parser("profile", help="show what limits a kernel or a step"))

    own, passed_on = with_dashes(argv), []
    if own[:1] == ["serve"]:
        own[1:] = expanded(own[1:], serve)
    if own[:1] == ["profile"] and "--" in own:
        own, passed_on = own[: own.index("--")], own[own.index("--") + 1 :]
    given = argparse.Namespace(argv=argv, own_arguments=own, passed_on=passed_on)
    return parser.parse_args(own, given)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status."""
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (bench.UsageError, OSError) as error:
        print(f"fulmen: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _info(_args: argparse.Namespace) -> int:
    print(f"fulmen {fulmen.__version__}")
    print(f"backends built: {', '.join(fulmen.built_backends())}")
    for device in fulmen.devices():
        use = f"backend {device.backend}" if device.backend else f"no backend: {device.problem}"
        print(f"{device.device}: {device.description}\n  {use}")
    return 0
