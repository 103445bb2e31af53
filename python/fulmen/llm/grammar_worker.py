"""The processes in which llguidance runs. This file is their whole program.

llguidance has no limit on some of its work, and can't be interrupted: a large `multipleOf` takes
minutes and gigabytes, and thousands of chained `$ref`s overflow its stack. So each grammar gets a
process of its own, which the kernel ends when it passes its limits. These are forked from a server
that has built the vocabulary.
"""

import contextlib
import ctypes
import mmap
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Hashable
from multiprocessing.connection import Connection
from pathlib import Path

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

# What a mask may take on average.
_SECONDS_PER_MASK = 2e-3
_SECONDS_PER_MASK_BIT = 1.5e-7
_GRAMMAR_BYTES = 2**29
_MATCHER_BYTES = 2**22
_MOST_THREADS = 8
_ROWS_FOR_THREADS = 8
_LONGEST_ERROR = 400


def _problem_of(matcher: LLMatcher) -> str | None:
    return matcher.get_error().strip()[:_LONGEST_ERROR] if matcher.is_error() else None


def _limit(seconds: float, data_bytes: int) -> None:
    """SIGPROF, or a failed allocation, ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    most = resource.getrlimit(resource.RLIMIT_DATA)[1]
    allowed = data_bytes if most == resource.RLIM_INFINITY else min(data_bytes, most)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, most))


def _serve_grammar(vocabulary: LLTokenizer, link: Connection, masks: mmap.mmap) -> None:
    """Each job gives completions their new tokens, and asks for a row of `masks` for each."""
    with contextlib.suppress(OSError):  # If the machine runs out of memory, these go first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.nice(5)
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    data_bytes = data_pages * mmap.PAGESIZE + _GRAMMAR_BYTES
    source, seconds_to_compile, spare_seconds, cores = link.recv()
    _limit(seconds_to_compile, data_bytes)
    limits = LLParserLimits(verbose_errors=False)
    start = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(source), log_level=0, limits=limits)
    start.compute_bitmask()
    stride = (vocabulary.vocab_size + 31) // 32 * 4
    address = ctypes.addressof(ctypes.c_char.from_buffer(masks))
    matchers: dict[Hashable, LLMatcher] = {}
    executor = None
    allowance = _SECONDS_PER_MASK + _SECONDS_PER_MASK_BIT * vocabulary.vocab_size
    credit = spare_seconds

    while True:
        job, ended = link.recv()
        began, cpu_began = time.perf_counter(), time.process_time()
        for key in ended:
            matchers.pop(key, None)
        credit = min(credit, spare_seconds) + allowance * len(job)
        if credit <= 0:
            signal.raise_signal(signal.SIGPROF)
        _limit(credit, data_bytes + _MATCHER_BYTES * (len(matchers) + len(job)))
        rows = []
        for row, (key, tokens) in enumerate(job):
            if key not in matchers:
                matchers[key] = start.deep_copy()
            matchers[key].consume_tokens(tokens)
            rows.append((matchers[key], row))
        if len(rows) < _ROWS_FOR_THREADS:
            for matcher, row in rows:
                matcher.unsafe_compute_mask_ptr(address + row * stride, stride)
        else:
            executor = executor or LLExecutor(min(cores, _MOST_THREADS))
            executor.unsafe_compute_mask_ptr(rows, address, stride, len(rows))
        credit -= time.process_time() - cpu_began
        link.send(([_problem_of(matcher) for matcher, _ in rows], time.perf_counter() - began))


def _serve_forks(control: socket.socket) -> None:
    """Forks for each pair of descriptors that comes: a grammar's connection, and its masks."""
    link = Connection(os.dup(control.fileno()))
    description, size, eos_token_ids = link.recv()
    try:
        vocabulary = LLTokenizer(description, n_vocab=size, eos_token=eos_token_ids or None)
    except ValueError as error:
        link.send(str(error))
        return
    tokens = range(vocabulary.vocab_size)
    special = set(filter(vocabulary.is_special_token, tokens))
    link.send(([vocabulary.decode_bytes([token]) for token in tokens], special))
    link.close()
    del description

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust says why it aborts.
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        with contextlib.suppress(OSError):  # Without a process, the grammar's connection closes.
            if os.fork() == 0:
                try:
                    control.close()
                    masks = mmap.mmap(descriptors[1], 0)
                    _serve_grammar(vocabulary, Connection(descriptors[0]), masks)
                finally:
                    os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve_forks(socket.socket(fileno=sys.stdin.fileno()))
