"""vLLM's flags for one model on several machines, which come to a torchrun command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

from fulmen.llm.flags import Flags

NODE_FLAGS: Flags = {
    "nnodes": {"type": int, "help": "machines that share the model; run the command on each"},
    "node_rank": {"type": int, "default": 0, "help": "this machine's number; 0 takes the requests"},
    "master_addr": {"default": "127.0.0.1", "metavar": "HOST", "help": "machine 0"},
    "master_port": {"type": int, "default": 29501, "help": "where the machines meet"},
    "headless": {"action": "store_true", "help": argparse.SUPPRESS},
}


def torchrun_command(args: argparse.Namespace, ranks: int, argv: Sequence[str]) -> list[str]:
    """Starts this machine's share of the `ranks`, each as `fulmen` with `argv`."""
    if args.nnodes < 1 or ranks % args.nnodes:
        expected = f"expected a divisor of --tensor-parallel-size, {ranks}"
        raise ValueError(f"--nnodes is {args.nnodes}; {expected}")
    if not 0 <= args.node_rank < args.nnodes:
        raise ValueError(f"--node-rank is {args.node_rank}; expected 0 to {args.nnodes - 1}")
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError("--nnodes needs torchrun: pip install torch", name="torch")
    return [
        *(sys.executable, "-m", "torch.distributed.run"),
        *(f"--nnodes={args.nnodes}", f"--node-rank={args.node_rank}"),
        *(f"--master-addr={args.master_addr}", f"--master-port={args.master_port}"),
        *(f"--nproc-per-node={ranks // args.nnodes}", "-m", "--", "fulmen", *argv),
    ]
