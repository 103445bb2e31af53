"""Turns the engine's updates into a completion and its deltas."""

import functools

from fulmen.llm.params import SamplingParams
from fulmen.llm.results import Completion, Delta, TokenLogprobs
from fulmen.llm.text import Detokenizer, StopScanner
from fulmen.llm.tokenizer import Tokenizer

RawLogprobs = tuple[int, float, list[tuple[int, float]]]


def _logprobs_of(raw: RawLogprobs) -> TokenLogprobs:
    token, logprob, top = raw
    return TokenLogprobs(token, logprob, dict(top))


class OutputProcessor:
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

    def process(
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
