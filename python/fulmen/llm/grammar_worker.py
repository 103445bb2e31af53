"""The processes in which llguidance runs. This file is their whole program.

llguidance has no limit on some of its work, and can't be interrupted: a large `multipleOf` takes
minutes and gigabytes, and thousands of chained `$ref`s overflow its stack. So each grammar gets a
process of its own, which the kernel ends when it passes its limits. These are forked from a server
that has built the vocabulary.
"""

import contextlib
import ctypes
import itertools
import json
import mmap
import os
import re
import resource
import signal
import socket
import sys
import time
from collections.abc import Hashable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

# What a mask may take on average.
_SECONDS_PER_MASK = 2e-3
_SECONDS_PER_MASK_BIT = 1.5e-7
_GRAMMAR_BYTES = 2**29
_MATCHER_BYTES = 2**22
_MOST_THREADS = 8
_ROWS_FOR_THREADS = 8
_LONGEST_ERROR = 400
_LENIENT_SCHEMA = re.compile(r'(?<=: %json )\{.*"lenient": true\}\}$', re.MULTILINE)


def _problem_of(matcher: LLMatcher) -> str | None:
    return matcher.get_error().strip()[:_LONGEST_ERROR] if matcher.is_error() else None


def _usable_part(text: str) -> str:
    """A JSON schema without the keywords that llguidance refuses, such as a pattern with a
    lookahead or a `$ref` to nowhere. Its own lenient mode only skips those that it doesn't know."""
    given = json.loads(text)
    schema = {"x-guidance": given.pop("x-guidance")}
    has_links = '"#/properties/' in text

    def compiles(text: str) -> bool:
        return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: %json {text}"))

    def add(key: str, value: object, kept: dict[str, Any]) -> bool:
        kept[key] = value
        if not (is_usable := compiles(json.dumps(schema))):
            del kept[key]
        return is_usable

    def fill(kept: dict[str, Any], whole: dict[str, Any], *, are_independent: bool) -> None:
        checked = {}
        for key in sorted(whole, key=lambda key: key not in ("$defs", "definitions")):
            if not add(key, whole[key], kept) and type(whole[key]) is dict and add(key, {}, kept):
                fill(kept[key], whole[key], are_independent=key == "properties" and not has_links)
            if are_independent and key in kept:  # Compiling it again would take quadratic time.
                checked[key] = kept.pop(key)
        kept |= checked
        if kept.get("patternProperties") != whole.get("patternProperties"):
            kept.pop("additionalProperties", None)  # Else it would forbid what the patterns allow.

    if compiles(text):
        return text
    fill(schema, given, are_independent=False)
    return json.dumps(schema)


def first_matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    """The matcher before any token, which has an error if the grammar is not valid."""

    def compiled(source: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(
            vocabulary, LLMatcher.grammar_from_lark(source), log_level=0, limits=limits
        )

    if (matcher := compiled(source)).is_error():
        with contextlib.suppress(ValueError, KeyError):  # A client's own Lark may look like one.
            return compiled(_LENIENT_SCHEMA.sub(lambda found: _usable_part(found[0]), source))
    return matcher


def _limit(seconds: float, data_bytes: int) -> None:
    """SIGPROF, or a failed allocation, ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    most = resource.getrlimit(resource.RLIMIT_DATA)[1]
    allowed = data_bytes if most == resource.RLIM_INFINITY else min(data_bytes, most)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, most))


class _Masks:
    """Fills rows of the shared memory, from the first on."""

    def __init__(self, memory: mmap.mmap, tokens: int, cores: int) -> None:
        self._memory = memory
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._stride = (tokens + 31) // 32 * 4
        self._threads = min(cores, _MOST_THREADS)
        self._executor: LLExecutor | None = None
        self.used = 0

    def compute(self, matchers: list[LLMatcher]) -> range:
        """Returns their rows."""
        first = self._address + self.used * self._stride
        if len(matchers) < _ROWS_FOR_THREADS:
            for i, matcher in enumerate(matchers):
                matcher.unsafe_compute_mask_ptr(first + i * self._stride, self._stride)
        else:
            self._executor = self._executor or LLExecutor(self._threads)
            pairs = [(matcher, i) for i, matcher in enumerate(matchers)]
            self._executor.unsafe_compute_mask_ptr(pairs, first, self._stride, len(pairs))
        self.used += len(matchers)
        return range(self.used - len(matchers), self.used)

    def allows(self, row: int, token: int) -> bool:
        return bool(self._memory[row * self._stride + token // 8] >> token % 8 & 1)


def _answer(
    masks: _Masks, matchers: list[LLMatcher], drafts: list[list[int]]
) -> list[list[int] | str]:
    """Each matcher's problem, or the rows of its next mask and of those after its drafts."""
    masks.used = 0
    rows = [[row] for row in masks.compute(matchers)]
    # Drafts go to copies: some grammars can't roll back, and an error would stay.
    copies: dict[int, LLMatcher] = {}
    alive = [i for i, matcher in enumerate(matchers) if not matcher.is_error()]
    for depth in itertools.count():
        alive = [
            i
            for i in alive
            if depth < len(drafts[i]) and masks.allows(rows[i][-1], drafts[i][depth])
        ]
        if not alive:
            break
        copies = {i: copies[i] if depth else matchers[i].deep_copy() for i in alive}
        for i, copy in copies.items():
            copy.consume_token(drafts[i][depth])
        new = dict(zip(alive, masks.compute([*copies.values()]), strict=True))
        alive = [i for i in alive if not copies[i].is_error()]
        for i in alive:
            rows[i].append(new[i])
    return [_problem_of(matcher) or own for matcher, own in zip(matchers, rows, strict=True)]


def _serve_grammar(vocabulary: LLTokenizer, link: Connection, memory: mmap.mmap) -> None:
    """Each job gives completions their new tokens and their drafts, and asks for their masks."""
    with contextlib.suppress(OSError):  # If the machine runs out of memory, these go first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.nice(5)
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    data_bytes = data_pages * mmap.PAGESIZE + _GRAMMAR_BYTES
    source, seconds_to_compile, spare_seconds, cores = link.recv()
    _limit(seconds_to_compile, data_bytes)
    start = first_matcher(vocabulary, source)
    start.compute_bitmask()
    masks = _Masks(memory, vocabulary.vocab_size, cores)
    matchers: dict[Hashable, LLMatcher] = {}
    allowance = _SECONDS_PER_MASK + _SECONDS_PER_MASK_BIT * vocabulary.vocab_size
    credit = spare_seconds

    while True:
        job, ended = link.recv()
        began, cpu_began = time.perf_counter(), time.process_time()
        for key in ended:
            matchers.pop(key, None)
        drafts = [each for _, _, each in job]
        credit = min(credit, spare_seconds) + allowance * (len(job) + sum(map(len, drafts)))
        if credit <= 0:
            signal.raise_signal(signal.SIGPROF)
        copies = sum(map(bool, drafts))
        _limit(credit, data_bytes + _MATCHER_BYTES * (len(matchers) + len(job) + copies))
        for key, tokens, _ in job:
            if key not in matchers:
                matchers[key] = start.deep_copy()
            matchers[key].consume_tokens(tokens)
        answers = _answer(masks, [matchers[key] for key, _, _ in job], drafts)
        credit -= time.process_time() - cpu_began
        link.send((answers, time.perf_counter() - began))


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
