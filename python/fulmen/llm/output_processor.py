"""Turns the engine's updates into a completion and its deltas."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fulmen.llm.params import SamplingParams
from fulmen.llm.results import Completion, Delta, TokenLogprobs
from fulmen.llm.text import Detokenizer, StopScanner
from fulmen.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fulmen.chat.reader import ReplyReader
    from fulmen.chat.reply import ReplyFormat

RawLogprobs = tuple[int, float, list[tuple[int, float]]]


@dataclass(frozen=True, kw_only=True)
class ChatParams(SamplingParams):
    """For a completion that is read as a chat's reply."""

    reply: "ReplyFormat"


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
        self._tokenizer = tokenizer
        self._has_started = False

    def _start(self) -> None:
        """At the first update, so that a completion in the queue costs little."""
        params, tokenizer, prompt = self._params, self._tokenizer, self.completion.prompt_token_ids
        self._has_started = True
        self._reader: ReplyReader | None = None
        hidden = tokenizer.special_tokens if params.skip_special_tokens else {}
        decode = functools.partial(tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        shown: set[int] = set()
        if isinstance(params, ChatParams):
            self._reader = params.reply.reader()
            self.completion.parts = self._reader.parts
            if shown := {hidden[tag] for tag in params.reply.tags if tag in hidden}:
                decode = functools.partial(tokenizer.decode_showing, shown)
        self._detokenizer = Detokenizer(decode, prompt)
        stops = params.stop_strings()
        spelled = {}
        if joined := "".join(stops):
            spelled = {i: text for text, i in hidden.items() if text in joined and i not in shown}
        self._scanner = StopScanner(stops, params.include_stop_str_in_output, spelled)

    def note_drafts(self, drafts: list[RawLogprobs]) -> None:
        self.completion.drafts[len(self.completion.token_ids)] = list(map(_logprobs_of, drafts))

    def process(
        self,
        token: int | None,
        logprobs: RawLogprobs | None,
        prompt_logprobs: list[RawLogprobs],
        cached_tokens: int,
        finish_reason: str | None,
    ) -> Delta:
        if not self._has_started:
            self._start()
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

        text = self._text_of(token)
        delta = Delta(text) if self._reader is None else self._read(self._reader, text)
        completion.text += delta
        delta.token_ids = token_ids
        delta.logprobs = None if completion.logprobs is None else new_logprobs
        delta.finish_reason = completion.finish_reason
        delta.completion = completion
        return delta

    def _read(self, reader: "ReplyReader", text: str) -> Delta:
        """The delta's own text is the reply's content."""
        completion = self.completion
        is_last = completion.finish_reason is not None
        is_cut = is_last and not isinstance(completion.stop_reason, int)
        pieces = reader.push(text, is_last=is_last, is_cut=is_cut)
        content = ""
        for part, piece in pieces:
            if part.kind == "content":
                content += piece
            elif part.kind == "reasoning":
                completion.reasoning_tokens = len(completion.token_ids)
        delta = Delta(content)
        delta.pieces = pieces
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
        may_stop = len(completion.token_ids) > self._params.min_tokens
        text, stop = self._scanner.push(new, token, may_stop)
        if stop is not None:
            completion.finish_reason, completion.stop_reason = "stop", stop
        return text + self._scanner.flush() if completion.finish_reason else text
