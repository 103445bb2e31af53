"""Calls recorded in a CUDA graph, so that the host has no part in their time."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from fulmen.bench import timing

# Long enough that the gap between two replays is lost in it.
GRAPH_SECONDS = 0.001
# Round figures for a Hopper GPU. They size a graph and enter no result.
_FLOPS_PER_SECOND = 1e15
_BYTES_PER_SECOND = 3e12

Compute = Callable[[], torch.Tensor]


class CaptureError(Exception):
    """Calls that work by themselves could not be recorded."""


def laps(copies: int, flops: float, bytes_read: int) -> int:
    """How often a graph goes through all the copies of a call's inputs."""
    seconds = max(flops / _FLOPS_PER_SECOND, bytes_read / _BYTES_PER_SECOND)
    return math.ceil(min(timing.MAX_CALLS, GRAPH_SECONDS / seconds) / copies)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


def capture(calls: Sequence[Compute]) -> tuple[timing.Call, torch.Tensor]:
    """Returns a call that replays all of these, and what the last of them gave in a replay."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        calls[-1]()  # Compiles, plans and makes handles, none of which can be recorded.
        torch.cuda.synchronize()
        try:
            out = _record(graph, calls)
        except Exception as error:
            raise CaptureError(error) from error
    # A kernel that escaped the graph, or left part of its output unwritten, now shows.
    torch.cuda.synchronize()
    out.fill_(math.nan if out.is_floating_point() else torch.iinfo(out.dtype).min)
    graph.replay()
    torch.cuda.synchronize()
    return graph.replay, out


def _record(graph: torch.cuda.CUDAGraph, calls: Sequence[Compute]) -> torch.Tensor:
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        for call in calls[:-1]:
            call()
        return calls[-1]()
    finally:
        graph.capture_end()
