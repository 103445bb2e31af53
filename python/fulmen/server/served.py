"""The loaded model, and what requests need to know about it."""

import logging
import time

from fulmen.chat.chat_format import ChatFormat
from fulmen.llm import LLM
from fulmen.llm.grammar import Grammar
from fulmen.llm.prompt_limits import has_more_tokens
from fulmen.server.errors import ApiError, overflow, shown
from fulmen.server.fields import Fields
from fulmen.server.logprobs import Spelling
from fulmen.server.responses.store import ResponseStore
from fulmen.server.settings import (
    GRAMMAR_PATIENCE,
    GRAMMAR_SECONDS,
    LONGEST_GRAMMAR,
    MOST_CHARACTERS_PER_TOKEN,
    MOST_TOKENIZED,
    Settings,
)

log = logging.getLogger("fulmen.server")


class Served:
    """Does the slow parts of setting up at once, so that no request waits for them."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm = llm
        self.settings = settings
        self.tokenizer = llm.tokenizer
        self.dispatcher = llm.dispatcher
        self.adapters = {
            each.name: llm.adapters.get(each, llm.dispatcher) for each in settings.lora_modules
        }
        self.names = (*settings.served_model_name, *self.adapters)
        self.created = int(time.time())
        self.responses = ResponseStore(len(settings.api_key))

        matchers = self.dispatcher.matchers
        matchers.seconds, matchers.patience = GRAMMAR_SECONDS, GRAMMAR_PATIENCE
        self._vocabulary = None
        if self.tokenizer.exists:
            try:
                self._vocabulary = matchers.vocabulary
            except ValueError as error:
                log.warning("Structured output is off: %s", error)
        self.spelling = Spelling(self.tokenizer, self._vocabulary)

        llm.chat_template.compile()
        parsers = settings.tool_call_parser, settings.reasoning_parser
        self.chat_format = llm.chat_format = ChatFormat(llm.chat_template, self.tokenizer, *parsers)

    def check_name(self, name: str) -> str:
        if name not in self.names:
            message = f"model is {shown(name)}; this server has {', '.join(self.names)}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return name

    def read_name(self, fields: Fields) -> str:
        return self.check_name(fields.get("model", str) or self.settings.served_model_name[0])

    def check_text(self, text: str, param: str, fields: Fields, *, must_fit: bool = True) -> None:
        """Refuses a text that is far too long, before all of it is tokenized."""
        context = self.llm.info.max_model_len
        must_fit &= fields.raw("truncate_prompt_tokens") is None
        most = context if must_fit else max(context, MOST_TOKENIZED)
        if len(text) > MOST_CHARACTERS_PER_TOKEN * most:
            size = f"{len(text)} characters"
        elif has_more_tokens(text, most, self.tokenizer):
            size = f"over {most} tokens"
        else:
            return
        if must_fit:
            raise overflow(param, size, context)
        raise ApiError(f"{param} has {size}; expected at most {most} tokens", param)

    def special_token(self, text: str) -> int | None:
        return None if self._vocabulary is None else self.dispatcher.matchers.special_token(text)

    def checked_grammar(self, source: str, param: str) -> Grammar:
        if self._vocabulary is None:
            raise ApiError(f"{param} needs a tokenizer that llguidance can read", param)
        if len(source) > LONGEST_GRAMMAR:
            message = f"{param} makes a grammar of {len(source)} characters; expected at most"
            raise ApiError(f"{message} {LONGEST_GRAMMAR}", param)
        return Grammar(source, param)
