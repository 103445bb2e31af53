"""A free-form tool's grammar means the same in every notation as it does on bare text."""

import functools
import json
import random

import llguidance
import pytest
from checkpoints import EOS
from replies import EACH_FORMAT, matcher_for, summary, vocabulary

from fulmen.chat.formats import harmony
from fulmen.chat.reader import Stage
from fulmen.chat.reply import ReplyFormat
from fulmen.chat.text_grammar import TextGrammar
from fulmen.chat.tools import Tool, ToolUse

PATCH = r"""
?start: "*** Begin" LF hunk+ end -> patch  // As coding agents edit files.
hunk: "@@ " /(.+)/ LF
    | ("+" | "-") /(.*)/ LF
end: "*** End" LF?
%import common.LF
"""
LISTS = r"""
start: list
list: "(" [item ("," item)*] ")" NL?
item: list | ESCAPED_STRING | INT
%import common (ESCAPED_STRING, INT)
%import common.NEWLINE -> NL
%ignore " "
"""
ODD = r"""
start: "\x41\\"i /[^a-z\]"[:digit:]]{2}/ "\t".."\r" ~ 2 TAIL  # Ranges, flags and classes.
TAIL: /(?s:.)\/.(?i)N\s/ | /\p{Cc}"/ | /[\W&&[^\n]]./s | ""
"""
TEXTS = {
    PATCH: ['*** Begin\n@@ f("\\n")\n+\té\n-\n*** End\n', "*** Begin\n+\n*** End"],
    LISTS: ['(1,("a\\"b", 22)\n,())', "()\r\n"],
    ODD: ["a\\\\\n\n\r\n/\\n\t", 'A\\\x01é\x0b\t\x02"', 'a\\++\t\t"\n', "a\\  \n\n"],
}
EACH_GRAMMAR = pytest.mark.parametrize("source", TEXTS, ids=["patch", "lists", "odd"])


@functools.cache
def start_of(source):
    grammar = llguidance.LLMatcher.grammar_from_lark(source)
    matcher = llguidance.LLMatcher(vocabulary(frozenset())[1], grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(start, tokenizer, text):
    matcher, tokens = start.deep_copy(), tokenizer.encode(text, add_special_tokens=False).ids
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def matches(source, text):
    return accepts(start_of(source), vocabulary(frozenset())[0], text)


@EACH_GRAMMAR
def test_a_json_string_matches_exactly_if_its_value_does(source):
    rng, quoted = random.Random(0), f"start: {TextGrammar.of_lark(source).as_json}"
    results = set()
    for good in TEXTS[source]:
        assert matches(source, good)
        assert matches(quoted, json.dumps(good, ensure_ascii=False))
        for _ in range(150):
            at = rng.randrange(len(good))
            text = good[:at] + rng.choice(["", *'\n\t"\\nN1 \x02']) + good[at + rng.randrange(2) :]
            results.add(expected := matches(source, text))
            assert matches(quoted, json.dumps(text, ensure_ascii=False)) == expected, text
    assert results == {True, False}


def reply_with(calls, grammar):
    schema = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
    use = ToolUse([Tool.of({"name": "f", "parameters": schema}, grammar)], calls, True, False)
    return ReplyFormat(harmony.REASONING if calls is harmony.CALLS else None, Stage.OPEN, use)


@EACH_FORMAT
@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_the_model_can_write_a_regular_input_in_its_own_notation(calls, tags_are_tokens):
    reply = reply_with(calls, TextGrammar.of_lark(PATCH))
    tokenizer, start = matcher_for(reply, None, tags_are_tokens)
    for text in TEXTS[PATCH]:
        assert accepts(start, tokenizer, written := calls.write([("f", {"input": text})]))
        assert summary(written, reply) == ("", "", [("f", {"input": text})])
        assert not accepts(start, tokenizer, written.replace("End", "end"))


@EACH_FORMAT
@EACH_GRAMMAR
def test_whatever_the_model_may_write_is_read_as_an_input_that_matches(calls, source):
    reply = reply_with(calls, TextGrammar.of_lark(source))
    rng, liked = random.Random(0), set(b'\\n\n"*)+1')
    for tags_are_tokens in (True, False):
        tokenizer, start = matcher_for(reply, None, tags_are_tokens)
        for _ in range(3):
            matcher, tokens = start.deep_copy(), []
            while not matcher.is_accepting():
                allowed = {i for i, bias in enumerate(matcher.compute_logit_bias()) if bias} - {EOS}
                if calls is harmony.CALLS and not tokens:
                    step = tokenizer.encode(calls.before_name, add_special_tokens=False).ids
                else:
                    step = [rng.choice(sorted((rng.random() < 0.7 and allowed & liked) or allowed))]
                assert matcher.consume_tokens(step)
                tokens += step
            text = tokenizer.decode(tokens, skip_special_tokens=False)
            _, content, ((_, arguments),) = summary(text, reply)
            assert (content, matches(source, arguments["input"])) == ("", True), text


def test_a_regular_expression_may_have_anchors_slashes_and_newlines():
    quoted = "start: " + TextGrammar.of_regex('^\\d+/"\n$|^b$').as_json
    texts = ['12/"\n', "b", '\u0663/"\n', '1/"', "bb"]
    assert [x for x in texts if matches(quoted, json.dumps(x, ensure_ascii=False))] == texts[:2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("start: %json {}", "has %json"),
        ('start: A\nA: ~"a"', "has ~"),
        ("start: <think>", "has <think>"),
        ('start: "a"\n} | "b" %lark {', "has }"),
        ('start[stop="a"]: /.*/', "has ="),
        ('begin: "a"', "no rule named start"),
        ("start: " + '"\\' * 100_000, "no end for"),
        ("start: /[a/", r"\[a is not valid"),
        ("start: /a b/x", "flag x"),
        ('start: "\\q"', "unknown escape"),
        ("start: A\n%import python.A", "expected %import common"),
        ("start: /[" + "a" * 2000 + "]/", "classes are too large"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_enforced_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        TextGrammar.of_lark(source)


def test_a_request_s_grammars_share_the_limit_on_classes():
    classes = {f"[{i}]" for i in range(255)}
    TextGrammar.of_regex("[a]", classes)
    with pytest.raises(ValueError, match="classes are too large"):
        TextGrammar.of_regex("[b]", classes)
