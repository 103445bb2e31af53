"""Writes one entry of a response's `choices`: for each delta, or for a whole completion."""

from fulmen.llm import Completion, Delta, SamplingParams, TokenLogprobs
from fulmen.server import logprobs
from fulmen.server.json_text import Json
from fulmen.server.order import Delivery


def as_one_delta(completion: Completion) -> Delta:
    """An answer that isn't streamed goes through the same code as one that is."""
    delta = Delta(completion.text)
    delta.token_ids, delta.logprobs = completion.token_ids, completion.logprobs
    delta.finish_reason, delta.completion = completion.finish_reason, completion
    return delta


class Choice:
    def __init__(
        self, index: int, spelling: logprobs.Spelling, params: SamplingParams, delivery: Delivery
    ) -> None:
        self._index = index
        self._spelling = spelling
        self._params = params
        self._delivery = delivery
        self._name = logprobs.name_by_id if delivery.tokens_as_ids else spelling.text_of
        self._is_first = True

    def chunk(self, delta: Delta) -> Json | None:
        """None if there is nothing to say yet."""
        raise NotImplementedError

    def whole(self, completion: Completion) -> Json:
        raise NotImplementedError

    def _entry(self, delta: Delta, key: str, value: object, scores: object) -> Json:
        reason = delta.finish_reason
        entry = {"index": self._index, key: value, "logprobs": scores, "finish_reason": reason}
        if reason:
            entry["stop_reason"] = delta.completion.stop_reason
        if self._delivery.token_ids:
            entry["token_ids"] = delta.token_ids
        if self._is_first:
            self._is_first = False
            completion = delta.completion
            if self._delivery.token_ids:
                entry["prompt_token_ids"] = completion.prompt_token_ids
            if self._delivery.prompt_logprobs:
                entries = completion.prompt_logprobs or ()
                entry["prompt_logprobs"] = logprobs.prompt_logprobs(entries, self._name)
        return entry


class TextChoice(Choice):
    """With `echo` the answer begins with the prompt: its `text`, or else its tokens decoded."""

    def __init__(
        self,
        index: int,
        spelling: logprobs.Spelling,
        params: SamplingParams,
        delivery: Delivery,
        echo: bool,
        text: str | None,
    ) -> None:
        super().__init__(index, spelling, params, delivery)
        self._echo = echo
        self._text = text
        self._scores: logprobs.TextLogprobs | None = None

    def chunk(self, delta: Delta) -> Json:
        text: str = delta
        if self._echo and self._is_first:
            prompt, skip = delta.completion.prompt_token_ids, self._params.skip_special_tokens
            decode = self._spelling.tokenizer.decode
            text = (self._text or decode(prompt, skip_special_tokens=skip)) + text
        scores = None if delta.logprobs is None else self._logprobs(delta, delta.logprobs)
        return self._entry(delta, "text", text, scores)

    def whole(self, completion: Completion) -> Json:
        return self.chunk(as_one_delta(completion))

    def _logprobs(self, delta: Delta, new: list[TokenLogprobs]) -> Json:
        tokens = delta.token_ids
        entries: list[TokenLogprobs | None] = [*new]
        if self._scores is None:
            before = delta.completion.prompt_token_ids
            if self._echo:
                tokens, before = before + tokens, []
                entries[:0] = delta.completion.prompt_logprobs or ()
            tokenizer, skip = self._spelling.tokenizer, self._params.skip_special_tokens
            self._scores = logprobs.TextLogprobs(tokenizer, self._name, before, skip)
        return self._scores.lists(tokens, entries)
