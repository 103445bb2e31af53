"""Reads replies, and follows their grammars, with a token for each byte."""

import functools
import json

import llguidance
import pytest
from checkpoints import EOS, byte_tokenizer
from tokenizers import Tokenizer

from fulmen.chat.formats import CALL_FORMATS

EACH_FORMAT = pytest.mark.parametrize("calls", CALL_FORMATS, ids=lambda each: each.parsers[0])


def read(pieces, reply, is_cut=False):
    reader = reply.reader()
    given = [each for piece in pieces for each in reader.push(piece, is_last=False)]
    given += reader.push("", is_last=True, is_cut=is_cut)
    for part in reader.parts:
        assert "".join(text for owner, text in given if owner is part) == part.text
    return reader.parts


def summary(text, reply):
    """Reasoning, content and calls, once it is known that a stream gives the same."""
    parts = read([text], reply)
    assert parts == read(text, reply)
    reasoning, content = (
        "".join(part.text for part in parts if part.kind == kind)
        for kind in ("reasoning", "content")
    )
    return reasoning, content, [(part.name, json.loads(part.text)) for part in parts if part.name]


@functools.cache
def vocabulary(tags):
    tokenizer = Tokenizer.from_str(byte_tokenizer().to_str())
    tokenizer.add_special_tokens(sorted(tags))
    return tokenizer, llguidance.LLTokenizer(tokenizer.to_str(), eos_token=EOS)


def matcher_for(reply, answer, tags_are_tokens):
    tokenizer, tokens = vocabulary(frozenset(reply.tags if tags_are_tokens else ()))
    source = reply.grammar(answer, lambda tag: tokenizer.token_to_id(tag))
    matcher = llguidance.LLMatcher(
        tokens, llguidance.LLMatcher.grammar_from_lark(source), log_level=0
    )
    assert not matcher.is_error(), matcher.get_error()
    return tokenizer, matcher
