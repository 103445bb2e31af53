"""Steps the engine on behalf of whoever waits, and routes its updates to their requests."""

import functools
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Sequence

from fulmen import _core
from fulmen.llm.params import SamplingParams
from fulmen.llm.results import Completion, Delta, TokenLogprobs
from fulmen.llm.text import Detokenizer, StopScanner
from fulmen.llm.tokenizer import Tokenizer

RawLogprobs = tuple[int, float, list[tuple[int, float]]]


def _logprobs_of(raw: RawLogprobs) -> TokenLogprobs:
    token, logprob, top = raw
    return TokenLogprobs(token, logprob, dict(top))


class _Writer:
    """Builds one completion from the engine's updates."""

    def __init__(
        self, index: int, prompt: list[int], params: SamplingParams, tokenizer: Tokenizer
    ) -> None:
        self.completion = Completion(
            index=index,
            prompt_token_ids=prompt,
            logprobs=None if params.logprobs is None else [],
            prompt_logprobs=None if params.prompt_logprobs is None else [None],
        )
        self._params = params
        decode = functools.partial(tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        self._detokenizer = Detokenizer(decode, prompt)
        self._scanner = StopScanner(params.stop_strings(), params.include_stop_str_in_output)

    def write(
        self,
        token: int | None,
        logprobs: RawLogprobs | None,
        prompt_logprobs: list[RawLogprobs],
        cached_tokens: int,
        finish_reason: str | None,
    ) -> Delta:
        completion = self.completion
        token_ids = [] if token is None else [token]
        new_logprobs = [] if logprobs is None else [_logprobs_of(logprobs)]
        completion.token_ids += token_ids
        completion.cached_tokens = cached_tokens
        completion.finish_reason = finish_reason
        if completion.logprobs is not None:
            completion.logprobs += new_logprobs
        if completion.prompt_logprobs is not None:
            completion.prompt_logprobs += map(_logprobs_of, prompt_logprobs)

        delta = Delta(self._text_of(token))
        completion.text += delta
        delta.token_ids = token_ids
        delta.logprobs = None if completion.logprobs is None else new_logprobs
        delta.finish_reason = completion.finish_reason
        delta.completion = completion
        return delta

    def _text_of(self, token: int | None) -> str:
        """Ends the completion if a stop string appears."""
        completion = self.completion
        if completion.finish_reason == "stop":
            completion.stop_reason = token
            token = token if self._params.include_stop_str_in_output else None
        new = "" if token is None else self._detokenizer.push(token)
        if completion.finish_reason:
            new += self._detokenizer.flush()
        text, stop = self._scanner.push(new, len(completion.token_ids) > self._params.min_tokens)
        if stop is not None:
            completion.finish_reason, completion.stop_reason = "stop", stop
        return text + self._scanner.flush() if completion.finish_reason else text


class Request:
    """A prompt's completions, and the deltas that its stream has not yet taken."""

    def __init__(self, request_id: int, writers: list[_Writer], streamed: bool) -> None:
        self.id = request_id
        self.writers = writers
        self.unfinished = len(writers)
        self.deltas: deque[Delta] = deque(maxlen=None if streamed else 0)
        self.failure: str | None = None


class Dispatcher:
    """Lets streams and threads share one engine. It has no thread of its own."""

    def __init__(self, engine: _core.Engine, tokenizer: Tokenizer) -> None:
        self._engine: _core.Engine | None = engine
        self._tokenizer = tokenizer
        self._open: dict[int, Request] = {}
        # Its lock is reentrant, as the garbage collector may close a stream at any point.
        self._changed = threading.Condition(threading.RLock())
        self._stepper: int | None = None  # The thread that is running a step.

    @property
    def engine(self) -> _core.Engine:
        if (engine := self._engine) is None:
            raise RuntimeError("this LLM is closed")
        return engine

    def submit(self, prompt: Sequence[int], params: SamplingParams, *, streamed: bool) -> Request:
        if params.stop_strings():
            self._tokenizer.require("stop strings")
        with self._changed:
            request_id = self.engine.add(prompt, params.for_engine())
            try:
                ids = list(map(int, prompt))
                writers = [_Writer(i, ids, params, self._tokenizer) for i in range(params.n)]
                request = self._open[request_id] = Request(request_id, writers, streamed)
            except BaseException:
                self.engine.cancel(request_id)
                raise
            return request

    def wait(self, request: Request) -> None:
        """Returns when the request has a delta or has ended."""
        while not self._is_ready(request):
            self._step_for(request)
        if request.failure and not request.deltas:
            raise RuntimeError(request.failure)

    def cancel(self, request: Request) -> None:
        with self._changed:
            if self._open.pop(request.id, None):
                self.engine.cancel(request.id)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._fail_all("this LLM is closed")
            self._engine = None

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
            updates = self.engine.step()
            self._route(updates)
        except BaseException as error:
            if self._stepper == thread:  # Its tokens may be lost, and none may go on with a gap.
                self._fail_all(f"a step of the engine ended with {error!r}")
            raise
        finally:
            with self._changed:
                if self._stepper == thread:
                    self._stepper = None
                    self._changed.notify_all()
        if any(update[-1] == "error" for update in updates):
            message = "a completion ended early: its logits were not finite, or all were banned"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _route(self, updates: "list[_core.Update]") -> None:
        with self._changed:
            for update in updates:
                request_id, index = update[:2]
                if (request := self._open.get(request_id)) is None:
                    continue
                delta = request.writers[index].write(*update[2:])
                request.deltas.append(delta)
                if delta.finish_reason is None:
                    continue
                self.engine.cancel(request_id, index)  # It doesn't know of stop strings.
                request.unfinished -= 1
                if request.unfinished == 0:
                    self._open.pop(request_id, None)

    def _fail_all(self, reason: str) -> None:
        with self._changed:
            for request in list(self._open.values()):
                request.failure = reason
                self.cancel(request)


class Stream(Iterator[Delta]):
    """The deltas of one request. Closing it, or dropping it, cancels the request."""

    def __init__(self, dispatcher: Dispatcher, request: Request) -> None:
        self._dispatcher = dispatcher
        self._request = request

    def __next__(self) -> Delta:
        self._dispatcher.wait(self._request)
        if not self._request.deltas:
            raise StopIteration
        return self._request.deltas.popleft()

    def close(self) -> None:
        self._dispatcher.cancel(self._request)
        self._request.deltas.clear()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
