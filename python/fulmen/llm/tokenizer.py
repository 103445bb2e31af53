"""A checkpoint's tokenizer, which gives the ids that transformers gives."""

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from fulmen.llm.files import read_text

# Characters from which a text takes long enough that other threads should run meanwhile.
_LONG_TEXT = 4096


def _encode(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"the text has a lone surrogate at index {error.start}; expected valid Unicode"
        raise ValueError(message) from None
    if len(text) < _LONG_TEXT:
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
    # Only the batch calls release the GIL.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


class AliasEncoder:
    """Finds some added tokens under other spellings only, so that their own are ordinary text."""

    def __init__(self, backend: Any, aliases: Mapping[str, str]) -> None:
        import tokenizers

        self._backend = tokenizers.Tokenizer(backend.model)  # Shared, not copied.
        self._backend.normalizer = backend.normalizer
        self._backend.pre_tokenizer = backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        self._replacements: dict[int, list[int]] = {}
        for index, token in added.items():
            if token.content in aliases:
                # A vocabulary can also reach the token by merging its characters.
                if backend.model.token_to_id(token.content) is not None:
                    pieces = (backend.model.tokenize(character) for character in token.content)
                    self._replacements[index] = [piece.id for each in pieces for piece in each]
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
                added[index] = tokenizers.AddedToken(aliases[token.content], **strips)
        self._backend.add_tokens(list(added.values()))
        own_ids = {
            token.content: i for i, token in self._backend.get_added_tokens_decoder().items()
        }
        for index, token in added.items():
            self._replacements[own_ids[token.content]] = [index]

    def encode(self, text: str) -> list[int]:
        tokens = _encode(self._backend, text, add_special_tokens=False)
        return [new for token in tokens for new in self._replacements.get(token, (token,))]


class Tokenizer:
    """Without a tokenizer.json, it encodes nothing and decodes every token to no text."""

    def __init__(self, folder: Path | None) -> None:
        self._backend = None
        self.named_tokens: dict[str, str] = {}
        """The text of bos_token, eos_token and the like."""
        if folder is None:
            self._problem = "skip_tokenizer_init is set"
            return
        path = folder / "tokenizer.json"
        self._problem = f"{path} doesn't exist"
        if not path.is_file():
            return
        import tokenizers

        from fulmen.llm.tokenizer_config import configure

        text = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
        # Some files keep these from training.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.named_tokens = configure(self._backend, folder)

    @property
    def exists(self) -> bool:
        return self._backend is not None

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The tokens that `skip_special_tokens` hides."""
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        return {token.content: index for index, token in added.items() if token.special}

    @functools.cached_property
    def added_tokens(self) -> list[str]:
        """The tokens that are found in a text before it is split into words, special or not."""
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        return [token.content for token in added.values()]

    @property
    def eos_token_ids(self) -> list[int]:
        """Its own end token, if it has one. A model's config may name others."""
        token = self.token_id(self.named_tokens.get("eos_token", ""))
        return [] if token is None else [token]

    @property
    def splits_special_tokens(self) -> bool:
        return self._backend is not None and bool(self._backend.encode_special_tokens)

    def token_id(self, text: str) -> int | None:
        """The token that is spelled so, if there is one."""
        token: int | None = self._backend.token_to_id(text) if self._backend else None
        return token

    def describe(self) -> tuple[str, int]:
        """Its JSON, and how many tokens it has."""
        assert self._backend is not None
        return self._backend.to_str(), self._backend.get_vocab_size()

    def require(self, purpose: str) -> None:
        """Raises if there is no tokenizer.json."""
        if self._backend is None:
            raise ValueError(f"{purpose} need a tokenizer, but {self._problem}")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self.require("text prompts")
        return _encode(self._backend, text, add_special_tokens)

    def with_aliases(self, aliases: Mapping[str, str]) -> AliasEncoder:
        self.require("text prompts")
        return AliasEncoder(self._backend, aliases)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        if self._backend is None:
            return ""
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def decode_long(self, token_ids: list[int]) -> str:
        """With the special tokens. Other threads run meanwhile."""
        assert self._backend is not None
        return str(self._backend.decode_batch([token_ids], skip_special_tokens=False)[0])

    def decode_showing(self, shown: Collection[int], token_ids: Sequence[int]) -> str:
        """Hides all special tokens but those in `shown`."""
        hidden = self._special_ids
        kept = [token for token in token_ids if token not in hidden or token in shown]
        return self.decode(kept, skip_special_tokens=False)

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.special_tokens.values())
