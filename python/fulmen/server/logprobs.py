"""Log-probabilities, in the shapes that completions and chats give them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fulmen.llm import TokenLogprobs
from fulmen.llm.grammar_process import Vocabulary
from fulmen.llm.text import Detokenizer
from fulmen.llm.tokenizer import Tokenizer
from fulmen.server.json_text import mapped

_LOWEST = -9999.0  # OpenAI's value for a probability of 0. JSON has no -inf.

Namer = Callable[[int], str]


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST


def name_by_id(token: int) -> str:
    return f"token_id:{token}"


class Spelling:
    """The bytes and the text of single tokens."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary | None) -> None:
        self.tokenizer = tokenizer
        self._vocabulary = vocabulary

    def bytes_of(self, token: int) -> bytes:
        if self._vocabulary is not None:
            return self._vocabulary.pieces[token]
        # Alone, a token may decode to a replacement character or lose its leading space.
        return self.tokenizer.decode([token], skip_special_tokens=False).encode()

    def text_of(self, token: int) -> str:
        """Texts are the keys of top_logprobs, so tokens that have none must still differ."""
        data = self.bytes_of(token)
        try:
            return data.decode() or name_by_id(token)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class TextLogprobs:
    """The four lists of /v1/completions, for one choice's tokens in their order."""

    def __init__(
        self, tokenizer: Tokenizer, name: Namer, before: Sequence[int], skip_special_tokens: bool
    ) -> None:
        decode = functools.partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._detokenizer = Detokenizer(decode, before)
        self._name = name
        self._offset = 0

    def lists(
        self, tokens: Sequence[int], entries: Sequence[TokenLogprobs | None]
    ) -> dict[str, Iterable[Any]]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push(token))
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
            "top_logprobs": mapped(lambda entry: entry and self._top(entry), entries),
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """Always has the chosen token. Of two with one text, the likelier counts."""
        top: dict[str, float] = {}
        for token, logprob in (*entry.top.items(), (entry.token_id, entry.logprob)):
            top.setdefault(self._name(token), _finite(logprob))
        return top


def chat_logprobs(
    entries: Sequence[TokenLogprobs], spelling: Spelling, name: Namer
) -> dict[str, object]:
    def described(token: int, logprob: float) -> dict[str, object]:
        data = list(spelling.bytes_of(token))
        return {"token": name(token), "logprob": _finite(logprob), "bytes": data}

    def with_top(entry: TokenLogprobs) -> dict[str, object]:
        top = [described(*pair) for pair in entry.top.items()]
        return described(entry.token_id, entry.logprob) | {"top_logprobs": top}

    return {"content": mapped(with_top, entries), "refusal": None}


def prompt_logprobs(entries: Sequence[TokenLogprobs | None], name: Namer) -> Iterable[object]:
    """vLLM's shape. The rank of a token that is not among the likeliest is unknown."""

    def by_token(entry: TokenLogprobs) -> dict[int, object]:
        ranks = {token: rank for rank, token in enumerate(entry.top, 1)}
        return {
            token: {"logprob": _finite(p), "rank": ranks.get(token), "decoded_token": name(token)}
            for token, p in ({entry.token_id: entry.logprob} | entry.top).items()
        }

    return mapped(lambda entry: entry and by_token(entry), entries)
