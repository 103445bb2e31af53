"""Holds completions to grammars: between steps, llguidance says which tokens may come next.

Each grammar runs in a process of its own. A completion whose mask is late sits out steps, so that
a slow grammar delays only those who use it.
"""

import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait

from fulmen import _core
from fulmen.llm.grammar import Grammar
from fulmen.llm.grammar_process import MOST_ROWS, ForkServer, GrammarProcess, Vocabulary, mask_bytes
from fulmen.llm.tokenizer import Tokenizer

Key = tuple[int, int]
"""A request, and one of its completions."""

_MOST_IDLE_PROCESSES = 16
_IDLE_WAIT_SECONDS = 0.002
_TOO_COMPLEX = "is too complex: it takes too much time or memory"


class TooComplexError(ValueError):
    """A grammar's process ran past its limits."""


class CompiledGrammar:
    """The requests that have the same grammar and salt share one."""

    def __init__(self, source: str, first_mask: bytes, process: GrammarProcess) -> None:
        self.source = source
        self.first_mask = first_mask
        self.process: GrammarProcess | None = process
        """An idle grammar may lose it, and is compiled again when it is next needed."""
        self.started: set[Key] = set()
        self.unsent: dict[Key, list[int]] = {}
        self.drafts: dict[Key, list[int]] = {}
        """Those that follow the unsent tokens."""
        self.asked: list[Key] = []
        self.ended: list[Key] = []
        self.is_slow = False

    def end(self, key: Key) -> None:
        if key in self.started:
            self.started.remove(key)
            self.unsent.pop(key, None)
            self.drafts.pop(key, None)
            self.ended.append(key)

    def close(self) -> None:
        if self.process is not None:
            self.process.close()
        self.process, self.started, self.unsent, self.asked, self.ended = None, set(), {}, [], []
        self.drafts = {}


class GrammarMatchers:
    """The grammars of one engine's requests. Any thread may call it, but for `advance`."""

    seconds: float = 60
    """The CPU time in which a grammar must compile, and the most that its masks may overrun."""
    patience: float = 0.1
    """How long the engine waits for masks, before it steps without their completions."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._server: ForkServer | None = None
        self._starting = threading.Lock()
        self._lock = threading.RLock()
        self._compiled = weakref.WeakValueDictionary[tuple[str, str | None], CompiledGrammar]()
        self._with_process: dict[CompiledGrammar, None] = {}  # The least recently used first.
        self._requests: dict[int, tuple[CompiledGrammar, int]] = {}
        self._problems: dict[int, str] = {}
        self._forgotten: deque[tuple[int, int | None]] = deque()

    @property
    def vocabulary(self) -> Vocabulary:
        """It takes about a second to build."""
        return (self._server or self._running_server()).vocabulary

    def special_token(self, text: str) -> int | None:
        """The token of that spelling, if a grammar must name it by its id and not by its text."""
        token = self._tokenizer.token_id(text)
        return token if token in self.vocabulary.special else None

    def cached(self, grammar: Grammar, salt: str | None) -> CompiledGrammar | None:
        """The salt keeps one client from learning, by the time it takes, another's schemas."""
        with self._lock:
            return self._compiled.get((grammar.source, salt))

    def compile(
        self, grammar: Grammar, salt: str | None = None, seconds: float | None = None
    ) -> CompiledGrammar:
        """Other threads run meanwhile."""
        if compiled := self.cached(grammar, salt):
            return compiled
        source, name = grammar
        if not self._eos_token_ids:
            raise ValueError(f"{name} needs a model with an end token")
        try:
            source.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{name} has a lone surrogate; expected valid Unicode") from None
        seconds = seconds or self.seconds
        process = GrammarProcess(self._running_server(), source, seconds, self.seconds)
        try:
            process.ask([(None, [], [])], [])
            (mask,), _ = process.answer(mask_bytes(self._vocab_size))
        except (EOFError, OSError):
            raise TooComplexError(f"{name} {_TOO_COMPLEX} to compile") from None
        if isinstance(mask, str):
            raise ValueError(f"{name} can't be enforced: {mask}")
        with self._lock:
            new = CompiledGrammar(source, mask, process)
            compiled = self._compiled.setdefault((source, salt), new)
            self._with_process[compiled] = None
            self._close_idle()
        return compiled

    def add(
        self,
        engine: _core.Engine,
        prompt: Sequence[int],
        options: dict[str, object],
        n: int,
        grammar: CompiledGrammar,
    ) -> int:
        """Adds a request of n completions to the engine, and returns its id."""
        with self._lock:  # A step may report on it before it is stored.
            masked = {"allowed_tokens": grammar.first_mask, "follows_grammar": True}
            request = engine.add(prompt, options | masked)
            self._requests[request] = grammar, n
        return request

    def forget(self, request: int, index: int | None = None) -> None:
        """It takes no lock, as the garbage collector may close a stream at any point."""
        if request in self._requests:
            self._forgotten.append((request, index))

    def problem_of(self, request: int) -> str | None:
        """Why its grammar left a completion no token."""
        return self._problems.get(request)

    def advance(self, engine: _core.Engine, updates: "list[_core.Update]") -> None:
        """Gives the engine the masks that follow a step's tokens, and those that were late."""
        with self._lock:
            if not self._requests:
                return
            self._take(updates)
            busy = [each for each in self._with_process if each.unsent or each.asked]
        try:
            self._exchange(engine, busy, 0 if updates else _IDLE_WAIT_SECONDS)
        except BaseException:  # Ctrl-C may have cut a message in two.
            for grammar in busy:
                self._fail(engine, grammar, "was interrupted")
            raise

    def close(self) -> None:
        if self._server is not None:
            self._server.close()

    def _running_server(self) -> ForkServer:
        with self._starting:
            if self._server is None or (self._server.close.alive and self._server.has_ended):
                self._tokenizer.require("structured outputs")
                description, size = self._tokenizer.describe()
                size = max(size, self._vocab_size)
                self._server = ForkServer(description, size, self._eos_token_ids)
            return self._server

    def _take(self, updates: "list[_core.Update]") -> None:
        for request, index, token, _, _, _, finish_reason, *_, drafts in updates:
            if request not in self._requests:
                continue
            grammar, key = self._requests[request][0], (request, index)
            if token is None or finish_reason is not None:
                grammar.end(key)
            else:
                grammar.started.add(key)
                grammar.unsent.setdefault(key, []).append(token)
                grammar.drafts[key] = drafts or []
                self._with_process[grammar] = self._with_process.pop(grammar, None)
        while self._forgotten:
            request, only = self._forgotten.popleft()
            if request not in self._requests:
                continue
            grammar, n = self._requests[request]
            for index in range(n) if only is None else [only]:
                grammar.end((request, index))
            if only is None:
                del self._requests[request]
                self._problems.pop(request, None)
        self._close_idle()

    def _close_idle(self) -> None:
        idle = [each for each in self._with_process if not each.started and not each.asked]
        for grammar in idle[:-_MOST_IDLE_PROCESSES]:
            del self._with_process[grammar]
            grammar.close()

    def _exchange(
        self, engine: _core.Engine, busy: list[CompiledGrammar], least_wait: float
    ) -> None:
        deadline = time.monotonic() + self.patience
        while busy := [grammar for grammar in busy if self._ask(engine, grammar)]:
            left = 0 if all(grammar.is_slow for grammar in busy) else deadline - time.monotonic()
            links = {each.process.link: each for each in busy if each.process}
            if not (ready := wait(links, max(left, least_wait))):
                break
            for link in links.keys() & ready:
                self._receive(engine, links[link])
            least_wait = 0
        for grammar in busy:
            for key in (*grammar.asked, *grammar.unsent):
                engine.pause(*key)

    def _ask(self, engine: _core.Engine, grammar: CompiledGrammar) -> bool:
        """Sends it a job if it is free. Returns whether an answer is to come."""
        if grammar.unsent and not grammar.asked:
            grammar.asked = list(itertools.islice(grammar.unsent, MOST_ROWS))
            most = MOST_ROWS // len(grammar.asked) - 1
            job = [
                (key, grammar.unsent.pop(key), grammar.drafts.pop(key)[:most])
                for key in grammar.asked
            ]
            try:
                if grammar.process is None:
                    server, seconds = self._running_server(), self.seconds
                    grammar.process = GrammarProcess(server, grammar.source, seconds, seconds)
                grammar.process.ask(job, grammar.ended)
                grammar.ended = []
            except OSError as error:
                self._fail(engine, grammar, f"lost its process: {error}")
        return bool(grammar.asked)

    def _receive(self, engine: _core.Engine, grammar: CompiledGrammar) -> None:
        assert grammar.process is not None
        try:
            masks, seconds = grammar.process.answer(len(grammar.first_mask))
        except (EOFError, OSError):
            self._fail(engine, grammar, f"{_TOO_COMPLEX} to follow")
            return
        grammar.is_slow = seconds > self.patience
        for key, mask in zip(grammar.asked, masks, strict=True):
            if isinstance(mask, bytes):
                engine.allow(*key, mask)
            else:
                self._rule_out_all(engine, key, f"can't be enforced: {mask}")
        grammar.asked = []

    def _fail(self, engine: _core.Engine, grammar: CompiledGrammar, problem: str) -> None:
        with self._lock:
            for key in grammar.started:
                self._rule_out_all(engine, key, problem)
            grammar.close()

    def _rule_out_all(self, engine: _core.Engine, key: Key, problem: str) -> None:
        """The completion's next step ends it with an error."""
        if key[0] in self._requests:
            self._problems[key[0]] = f"the grammar {problem}"
        engine.allow(*key, bytes(mask_bytes(self._vocab_size)))
