"""A checkpoint's tokenizer.json."""

import functools
from collections.abc import Sequence
from pathlib import Path

from fulmen.llm.files import read_text

# Characters from which a text takes long enough that other threads should run meanwhile.
_LONG_TEXT = 4096


class Tokenizer:
    """Without a tokenizer.json, it encodes nothing and decodes every token to no text."""

    def __init__(self, folder: Path | None) -> None:
        self._backend = None
        if folder is None:
            self._problem = "skip_tokenizer_init is set"
            return
        path = folder / "tokenizer.json"
        self._problem = f"{path} doesn't exist"
        if not path.is_file():
            return
        import tokenizers

        text = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
        # Some files keep these from training.
        self._backend.no_truncation()
        self._backend.no_padding()

    @property
    def exists(self) -> bool:
        return self._backend is not None

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The tokens that `skip_special_tokens` hides."""
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        return {token.content: index for index, token in added.items() if token.special}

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
        assert self._backend is not None
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = (
                f"the text has a lone surrogate at index {error.start}; expected valid Unicode"
            )
            raise ValueError(message) from None
        if len(text) < _LONG_TEXT:
            return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)
        # Only the batch calls release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        if self._backend is None:
            return ""
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))
