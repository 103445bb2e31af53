"""Holds completions to grammars: between steps, llguidance says which tokens may come next."""

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fulmen import _core
from fulmen.llm.params import SamplingParams
from fulmen.llm.precheck import precheck
from fulmen.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_MOST_THREADS = 8
_LONGEST_ERROR = 400


class Grammar(NamedTuple):
    """A matcher at its start, which each completion copies, and the tokens that it allows there."""

    matcher: "LLMatcher"
    first_mask: bytes


def _mask_bytes(tokens: int) -> int:
    return (tokens + 31) // 32 * 4


class GrammarMatchers:
    """The matchers of one engine's requests. Until it gets a grammar, it imports nothing."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._matchers: dict[int, list[LLMatcher]] = {}
        # A step may report on a request before `add` has stored its matchers.
        self._adding = threading.Lock()

    @functools.cached_property
    def vocabulary(self) -> "LLTokenizer":
        """Every token's bytes. It takes about a second to build."""
        from llguidance import LLTokenizer

        self._tokenizer.require("structured outputs")
        description, size = self._tokenizer.describe()
        size = max(size, self._vocab_size)
        return LLTokenizer(description, n_vocab=size, eos_token=self._eos_token_ids or None)

    @functools.cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(os.cpu_count() or 1, _MOST_THREADS))

    def special_token(self, text: str) -> int | None:
        """The token of that spelling, if a grammar must name it by its id and not by its text."""
        token = self._tokenizer.token_id(text)
        return token if token is not None and self.vocabulary.is_special_token(token) else None

    def compile(self, source: str, name: str = "structured_outputs", seconds: int = 60) -> Grammar:
        """`source` is Lark, and `name` is what errors call it. Other threads run meanwhile."""
        from llguidance import LLMatcher, LLParserLimits

        if not self._eos_token_ids:
            raise ValueError(f"{name} needs a model with an end token")
        try:
            grammar = LLMatcher.grammar_from_lark(source)
        except UnicodeEncodeError:
            raise ValueError(f"{name} has a lone surrogate; expected valid Unicode") from None
        precheck(source, name, seconds)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=limits)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            problem = matcher.get_error().strip()[:_LONGEST_ERROR]
            raise ValueError(f"{name} can't be enforced: {problem}")
        return Grammar(matcher, mask[: _mask_bytes(self._vocab_size)])

    def add(
        self,
        engine: _core.Engine,
        prompt: Sequence[int],
        params: SamplingParams,
        grammar: Grammar | None,
    ) -> int:
        """Adds a request to the engine, and returns its id."""
        if grammar is None:
            return engine.add(prompt, params.for_engine())
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name):
                raise ValueError(f"{name} can't be used with a grammar, which decides the end")
        with self._adding:
            request = engine.add(
                prompt, params.for_engine() | {"allowed_tokens": grammar.first_mask}
            )
            self._matchers[request] = [grammar.matcher.deep_copy() for _ in range(params.n)]
        return request

    def forget(self, request: int) -> None:
        self._matchers.pop(request, None)

    def advance(self, engine: _core.Engine, updates: "list[_core.Update]") -> None:
        """Gives the engine the masks that follow a step's tokens."""
        with self._adding:
            if not self._matchers:
                return
        moved = []
        for request, index, token, *_, finish_reason, _ in updates:
            matchers = self._matchers.get(request)
            if matchers and token is not None and finish_reason is None:
                matchers[index].consume_token(token)
                moved.append((request, index, matchers[index]))
        if not moved:
            return

        stride, size = _mask_bytes(self.vocabulary.vocab_size), _mask_bytes(self._vocab_size)
        masks = ctypes.create_string_buffer(stride * len(moved))
        start = ctypes.addressof(masks)
        rows = [(matcher, row) for row, (_, _, matcher) in enumerate(moved)]
        self._executor.unsafe_compute_mask_ptr(rows, start, stride, len(rows))
        for row, (request, index, matcher) in enumerate(moved):
            # A matcher that ran past its limits allows nothing, which ends with an error.
            failed = matcher.is_error()
            mask = bytes(size) if failed else ctypes.string_at(start + row * stride, size)
            engine.allow(request, index, mask)
