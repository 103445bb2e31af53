"""Steps the engine on behalf of whoever waits, and routes its updates to their requests."""

import ctypes
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fulmen import _core
from fulmen.llm.engine_options import for_prompt
from fulmen.llm.grammar_matchers import CompiledGrammar, GrammarMatchers
from fulmen.llm.output_processor import OutputProcessor
from fulmen.llm.params import SamplingParams
from fulmen.llm.results import Delta
from fulmen.llm.tokenizer import Tokenizer

Listener = Callable[[Delta], None]

_FORKED = (
    "this LLM belongs to the process that opened it, and a fork has none of its threads; open one "
    'after the fork, or start processes with "spawn"'
)


class Prepared(NamedTuple):
    """Options with their slow work done, for any number of prompts."""

    params: SamplingParams
    options: dict[str, object]
    grammar: CompiledGrammar | None


class Request:
    """A prompt's completions, and the deltas that its stream has not yet taken."""

    def __init__(
        self,
        request_id: int,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer,
        listener: Listener | None,
    ) -> None:
        self.id = request_id
        self.n = self.unfinished = params.n
        self._given = prompt, params, tokenizer
        self._outputs = {0: OutputProcessor(0, *self._given)}
        self.deltas: deque[Delta] = deque()
        self.deliver = listener or self.deltas.append
        self.failure: str | None = None

    def output(self, index: int) -> OutputProcessor:
        """Made at its first use. A long queue would otherwise hold so many objects that making,
        collecting and freeing them stalls a server."""
        if (output := self._outputs.get(index)) is None:
            output = self._outputs[index] = OutputProcessor(index, *self._given)
            # Only the request's first update has them.
            output.completion.prompt_logprobs = self._outputs[0].completion.prompt_logprobs
        return output


class Dispatcher:
    """Lets streams and threads share one engine. It has no thread of its own: either callers
    `wait`, or one of them calls `step` and sees that its updates reach `route` in order."""

    def __init__(
        self, engine: _core.Engine, tokenizer: Tokenizer, matchers: GrammarMatchers
    ) -> None:
        self._engine: _core.Engine | None = engine
        self._why_closed = "this LLM is closed"
        self._tokenizer = tokenizer
        self.matchers = matchers
        self._open: dict[int, Request] = {}
        # Its lock is reentrant, as the garbage collector may close a stream at any point.
        self._changed = threading.Condition(threading.RLock())
        self._stepper: int | None = None  # The thread that is running a step.
        _dispatchers.add(self)

    @property
    def engine(self) -> _core.Engine:
        if (engine := self._engine) is None:
            raise RuntimeError(self._why_closed)
        return engine

    def require_open(self) -> None:
        if self._engine is None:
            raise RuntimeError(self._why_closed)

    def submit(
        self, prompt: Sequence[int], prepared: Prepared, *, listener: Listener | None = None
    ) -> Request:
        """`listener` gets the deltas, which otherwise wait for a Stream."""
        params, options, grammar = prepared
        options = for_prompt(options, prompt)
        with self._changed:
            if grammar is None:
                request_id = self.engine.add(prompt, options)
            else:
                request_id = self.matchers.add(self.engine, prompt, options, params.n, grammar)
            try:
                request = Request(
                    request_id, [*map(int, prompt)], params, self._tokenizer, listener
                )
                self._open[request_id] = request
            except BaseException:
                self._drop(request_id)
                raise
            return request

    def step(self) -> "list[_core.Update]":
        engine = self.engine
        updates = engine.step()
        self.matchers.advance(engine, updates)
        return updates

    def route(self, updates: "list[_core.Update]") -> None:
        with self._changed:
            for update in updates:
                request_id, index, token, logprobs, prompt_logprobs = update[:5]
                cached_tokens, finish_reason, queue_seconds, drafts = update[5:9]
                if (request := self._open.get(request_id)) is None:
                    continue
                output = request.output(index)
                if output.completion.finish_reason:  # A later step ran before its stop was seen.
                    continue
                if drafts is not None:
                    output.note_drafts(drafts)
                delta = output.process(
                    token, logprobs, prompt_logprobs, cached_tokens, finish_reason
                )
                if queue_seconds is not None:
                    output.completion.queue_seconds = queue_seconds
                if delta.finish_reason == "error":
                    output.completion.stop_reason = self.matchers.problem_of(request_id)
                request.deliver(delta)
                if delta.finish_reason is None:
                    continue
                self.engine.cancel(request_id, index)  # It doesn't know of stop strings.
                self.matchers.forget(request_id, index)
                request.unfinished -= 1
                if request.unfinished == 0:
                    self._drop(request_id)

    def wait(self, request: Request) -> None:
        """Returns when the request has a delta or has ended."""
        while not self._is_ready(request):
            self._step_for(request)
        if request.failure and not request.deltas:
            raise RuntimeError(request.failure)

    def cancel(self, request: Request) -> None:
        with self._changed:
            if request.id in self._open:
                self._drop(request.id)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._fail_all(self._why_closed)
            if self._engine is not None:
                self._engine = None
                self.matchers.close()

    def disown(self) -> None:
        """In a fork, where locks may be held by threads that are gone. Destroying the engine would
        wait for them too, so it is leaked."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))
        self._engine, self._why_closed = None, _FORKED
        self._changed = threading.Condition(threading.RLock())
        for request in self._open.values():
            request.failure = _FORKED
        self._open = {}

    def _is_ready(self, request: Request) -> bool:
        with self._changed:
            return bool(request.deltas) or request.id not in self._open

    def _step_for(self, request: Request) -> None:
        """Runs one step, unless another thread's steps serve the request first."""
        thread = threading.get_ident()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._stepper is None or self._is_ready(request))
                if self._is_ready(request):
                    return
                self._stepper = thread
            updates = self.step()
            self.route(updates)
        except BaseException as error:
            if self._stepper == thread:  # Its tokens may be lost, and none may go on with a gap.
                self._fail_all(f"a step of the engine ended with {error!r}")
            raise
        finally:
            with self._changed:
                if self._stepper == thread:
                    self._stepper = None
                    self._changed.notify_all()
        if any(update[6] == "error" for update in updates):
            message = "a completion ended early: its logits were not finite, or all were banned"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _drop(self, request_id: int) -> None:
        self._open.pop(request_id, None)
        self.matchers.forget(request_id)
        self.engine.cancel(request_id)

    def _fail_all(self, reason: str) -> None:
        with self._changed:
            for request in list(self._open.values()):
                request.failure = reason
                self.cancel(request)


def _disown_all() -> None:
    for dispatcher in _dispatchers:
        dispatcher.disown()


_dispatchers = weakref.WeakSet[Dispatcher]()
os.register_at_fork(after_in_child=_disown_all)


class Stream(Iterator[Delta]):
    """The deltas of one request. Closing it, or dropping it, cancels the request."""

    def __init__(self, dispatcher: Dispatcher, request: Request) -> None:
        """Internal: `LLM.stream` and `LLM.stream_chat` make one."""
        self._dispatcher = dispatcher
        self._request = request

    def __next__(self) -> Delta:
        self._dispatcher.wait(self._request)
        if not self._request.deltas:
            raise StopIteration
        return self._request.deltas.popleft()

    def close(self) -> None:
        """Cancels the request, and drops the deltas that were not taken."""
        self._dispatcher.cancel(self._request)
        self._request.deltas.clear()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
