"""Each family's notation: found from its template, read however it is cut, and enforced."""

import json
import random
import re

import jsonschema
import pytest
from checkpoints import EOS
from published import TEMPLATES, call, chat_format, said, tool
from replies import EACH_FORMAT, matcher_for, read, summary

from fulmen.chat.formats import (
    deepseek,
    gemma4,
    glm,
    glm4,
    granite,
    harmony,
    hermes,
    llama,
    minimax,
    mistral,
    olmo,
    phi,
    pythonic,
    qwen_xml,
    think,
)
from fulmen.chat.literals import arguments_of
from fulmen.chat.reader import Stage
from fulmen.chat.reply import ReplyFormat
from fulmen.chat.tools import Tool, ToolUse

PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 0, "maximum": 99},
    "deep": {"$ref": "#/$defs/deep"},
    "label": {"type": "string", "pattern": "^[a-c]{2}$"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "sure": {"type": "boolean"},
    "unit": {"enum": ["1", "°F"]},
}
DEEP = {"type": "array", "items": {"enum": [{"a": ["x", 1.5]}, None]}, "maxItems": 2}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["count", "unit"]}
SCHEMA |= {"$defs": {"deep": DEEP}, "additionalProperties": False}
ARGUMENTS = {
    "code": "\n if a < b:\n\tprint(\"}\\é\", '</x>')\n",
    "count": 12,
    "deep": [{"a": ["x", 1.5]}, None],
    "label": "ab",
    "note": "12",
    "sure": True,
    "unit": "1",
}
CALLS = [("f", ARGUMENTS), ("f.g", {})]
EMPTY = {"type": "object", "additionalProperties": False}


def reply_format(calls, stage=Stage.OPEN, *, strict=False, required=False, reasoning=None):
    tools = [Tool("f", SCHEMA, strict), Tool("f.g", EMPTY, strict)]
    reasoning = reasoning or (harmony if calls is harmony.CALLS else think).REASONING
    return ReplyFormat(reasoning, stage, calls and ToolUse(tools, calls, required, True))


# The start of a template's name, and its formats.
FAMILIES = {
    "gptoss": (harmony.CALLS, harmony.REASONING),
    "gemma4": (gemma4.CALLS, gemma4.REASONING),
    "glm4moe": (glm.LINED_CALLS, think.REASONING),
    "glm4_7": (glm.CALLS, think.REASONING),
    "deepseekv3_v[56]": (deepseek.CALLS, think.REASONING),
    "deepseekv3(_v2)?$": (deepseek.FENCED_CALLS, think.REASONING),
    "llama3_[12]$": (llama.CALLS, None),
    "mistral_(7b|nemo)": (mistral.LISTED_CALLS, None),
    "mistral_(medium|large)": (mistral.CALLS, mistral.REASONING),
    "olmo3_instruct": (olmo.CALLS, None),
    "qwen2_5(_v2)?$|qwen3_instruct_2507$": (hermes.CALLS, None),
    "qwen3(_v2|_thinking|$)": (hermes.CALLS, think.REASONING),
    "qwen3_coder(?!_v2)": (qwen_xml.CALLS, None),
    "qwen3_[568]": (qwen_xml.CALLS, think.REASONING),
}


@pytest.mark.parametrize(
    ("template", "formats"),
    [(t, formats) for start, formats in FAMILIES.items() for t in TEMPLATES if re.match(start, t)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calls_are_read_as_their_template_writes_them(template, formats):
    chat = chat_format(template, "bytes")
    assert (chat.calls, chat.reasoning) == formats
    calls = CALLS[:1] if chat.calls.is_alone else CALLS
    reply = said("assistant", "", tool_calls=[call(f"{i:09}", *c) for i, c in enumerate(calls)])
    messages = [said("user", "Begin"), reply]
    text = chat.render(messages, add_generation_prompt=False).text.partition("Begin")[2]
    start = {harmony.CALLS: " to=", llama.CALLS: "{"}.get(chat.calls, chat.calls.trigger)
    ends = r"<\|(im_end|eot_id|call)\|>|<\|tool_response>|<turn\|>|</s>|<.end▁of▁sentence.>"
    text = re.split(ends, text[text.index(start) :])[0]
    assert summary(text, reply_format(chat.calls)) == ("", "", calls)


@pytest.mark.parametrize("template", ["gemma3", "smollm2", "phi4_mini", "llama3", "smollm3"])
def test_a_model_whose_template_has_no_calls_is_shown_hermes(template):
    chat = chat_format(template, "bytes")
    assert chat.calls is hermes.CALLS
    assert '<tool_call>\n{"name": ' in chat.render([said("user", "Hi")], tools=[tool("f")]).text


def test_glm_4_s_calls_are_turns_and_its_results_are_observations():
    chat = chat_format(
        "{% if tools %}可用工具{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role != 'tool' %}<|{{ m.role }}|>{{ m.metadata }}:{{ m.content }}{% endif %}"
        "{% endfor %}"
    )
    reply = said("assistant", "Wait.", tool_calls=[call("1", "f", {"a": 1}), call("2", "g", {})])
    results = [said("tool", "B", tool_call_id="2"), said("tool", "A", tool_call_id="1", name="f")]
    assert chat.calls is glm4.CALLS
    assert chat.render([said("user", "Hi"), reply, *results]).text == (
        '<|user|>:Hi<|assistant|>:Wait.<|assistant|>f:{"a": 1}<|assistant|>g:{}'
        "<|observation|>:A<|observation|>:B"
    )


def test_minimax_s_calls_as_its_guide_gives_them():
    text = """<think>\nHm\n</think>\n\nWait.\n<minimax:tool_call>
<invoke name="f">\n<parameter name="deep">[null]</parameter>\n<parameter name="code">7</parameter>
</invoke>\n<invoke name="f.g">\n</invoke>\n</minimax:tool_call>"""
    calls = [("f", {"deep": [None], "code": "7"}), ("f.g", {})]
    assert summary(text, reply_format(minimax.CALLS)) == ("Hm", "Wait.", calls)


G = '<tool_call>\n{"name": "f.g", "arguments": {}}\n</tool_call>'
XML = "<tool_call>\n<function=f>\n<parameter=code>\n"


def hermes_call(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("calls", "text", "content", "arguments"),
    [
        (hermes, "  a <tool b <think> ", None, []),
        (hermes, f"{G}\n", "", [{}]),
        (hermes, f"a\n{G}\nb", "a\nb", [{}]),
        (hermes, '<tool_call>{"arguments": {"a": 1}, "name": "f"}', "", [{"a": 1}]),
        (hermes, hermes_call('"{\\"a\\": 1}"'), "", [{"a": 1}]),
        (hermes, '<tool_call>{"name": "f"}</tool_call>', "", [{}]),
        (hermes, hermes_call('{},"id":"}"'), "", [{}]),
        (hermes, '<tool_call>{"name": "f", "arguments": {"a": [1\n</tool_call>', "", [{"a": [1]}]),
        (hermes, hermes_call('{"a": "</tool_call>\\\\"}'), "", [{"a": "</tool_call>\\"}]),
        (hermes, hermes_call('{"a": "one\n\ttwo \\d"}'), "", [{"a": "one\n\ttwo \\d"}]),
        (hermes, hermes_call('{"a": "f("x") \\u00e9",}'), "", [{"a": 'f("x") é'}]),
        (hermes, hermes_call("{'a': 'it\\'s', b: None}"), "", [{"a": "it's", "b": None}]),
        (hermes, G.replace("f.g", "h"), None, []),
        (hermes, '<tool_call>{"name": "f", "count": 1}</tool_call>', None, []),
        (hermes, "<tool_call>f(1)</tool_call>", None, []),
        (llama, '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "", [{}]),
        (llama, '{"name": "f"}; {"name": "f.g"}', "", [{}, {}]),
        (llama, '{"name": ["f"]} and so on', None, []),
        (llama, 'See {"name": "f", "parameters": {}}', None, []),
        (
            phi,
            'functools[{"name": "f", "arguments": {"a": 1}}, {"name": "f.g"}]',
            "",
            [{"a": 1}, {}],
        ),
        (phi, "functools has partial", None, []),
        (
            pythonic,
            "[f(a='x, y', b=[True, None]), f.g()]",
            "",
            [{"a": "x, y", "b": [True, None]}, {}],
        ),
        (pythonic, "[1, f(2)] is a list", None, []),
        (glm4, 'f\n{"a": 1}<|assistant|>f.g\n{}', "", [{"a": 1}, {}]),
        (glm4, "Wait.<|assistant|>f \n{}", "Wait.", [{}]),
        (glm4, "f is a function.\n{}", None, []),
        (mistral, '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", [{"a": 1}]),
        (
            qwen_xml,
            f"{XML}a</parameter>b\n</parameter></function>",
            "",
            [{"code": "a</parameter>b"}],
        ),
        (qwen_xml, f"{XML}a\n</function>\n</tool_call>", "", [{"code": "a"}]),
        (qwen_xml, XML.replace("code", "count") + "many</parameter>", "", [{"count": "many"}]),
        (qwen_xml, XML.replace("code", "note") + "null</parameter>", "", [{"note": None}]),
        (qwen_xml, "<tool_call><function=f>1</function></tool_call>", "", [{"": "1"}]),
        (
            qwen_xml,
            f"Yes.\n{XML[12:]}007\n</parameter>\n</function>\n</tool_call>",
            "Yes.",
            [{"code": "007"}],
        ),
        (qwen_xml, "<function=h> and <functions>", None, []),
        (harmony, " to=functions.f<|channel|>commentary<|message|>", "", [{}]),
        (harmony, "<|channel|>final<|message|>a<|end|><|channel|>final<|message|>b", "a\nb", []),
    ],
)
def test_odd_calls_are_read_and_what_is_no_call_is_content(calls, text, content, arguments):
    _, found, read_calls = summary(text, reply_format(calls.CALLS))
    assert (found, [given for _, given in read_calls]) == (
        text if content is None else content,
        arguments,
    )


def test_a_call_in_reasoning_is_a_draft_only_if_the_reasoning_closes_or_is_cut():
    reply = reply_format(hermes.CALLS)
    assert summary(f"<think>Hm\n{G}", reply) == ("Hm", "", [("f.g", {})])
    assert summary(f"<think>Hm\n{G} no</think>Yes", reply) == (f"Hm\n{G} no", "Yes", [])
    assert [part.kind for part in read([f"<think>Hm\n{G}"], reply, is_cut=True)] == ["reasoning"]


@pytest.mark.parametrize(
    ("reasoning", "text"),
    [
        (gemma4, "<|channel>thought\nHm\n<channel|>  Yes"),
        (mistral, "[THINK]Hm[/THINK]  Yes"),
        (granite, "Here is my thought process:\nHm\n\nHere is my response:  Yes"),
    ],
)
def test_other_tags_for_reasoning(reasoning, text):
    reply = reply_format(None, reasoning=reasoning.REASONING)
    assert summary(text, reply) == ("Hm", "  Yes", [])
    tokenizer, matcher = matcher_for(reply, '"  Yes"', tags_are_tokens=True)
    assert matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False).ids)
    assert matcher.is_accepting()


def test_a_parameter_s_grammar_has_only_the_definitions_that_it_needs():
    def grammar(definition):
        properties = {f"p{i}": {"$ref": f"#/$defs/{i % 2}~1"} for i in range(600)}
        definitions = {"0/": {"items": {"$ref": "#/$defs/0~1"}}, "1/": definition}
        use = ToolUse([Tool("f", {"properties": properties, "$defs": definitions}, False)], *rest)
        return ReplyFormat(None, Stage.OPEN, use).grammar(None, lambda _tag: None)

    rest = qwen_xml.CALLS, True, True
    rules = re.findall("%json (.*), .x-guidance", grammar({"type": "null"}))
    assert rules == [
        '{"$ref": "#/$defs/0", "$defs": {"0": {"type": "null"}}',
        '{"$ref": "#/$defs/0", "$defs": {"0": {"items": {"$ref": "#/$defs/0"}}}',
    ]
    with pytest.raises(ValueError, match="too large"):
        grammar({"const": "a" * 20_000})
    named = {"properties": {"$id": {"type": "null"}}}
    assert f'{{"0": {json.dumps(named)}}}' in grammar(named | {"$id": "a"})


@EACH_FORMAT
def test_any_reply_is_read_the_same_however_it_is_cut_and_finished_calls_parse(calls):
    rng, reply = random.Random(0), reply_format(calls)
    whole = calls.write(CALLS)
    words = [*re.findall(r"\w+|\W", whole), *sorted(reply.tags), "\\u12", "[" * 70]
    for _ in range(120):
        text = rng.choice(["", "Wait. ", reply.reasoning.opening]) + whole
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", *words]) + text[at + rng.choice([0, 1, 9]) :]
        is_cut = rng.random() < 0.4
        text = text[: rng.randrange(len(text)) if rng.random() < 0.5 else None]
        parts = read([text], reply, is_cut)
        assert parts == read(re.findall(f"(?s).{{1,{rng.randint(1, 7)}}}", text), reply, is_cut), (
            text
        )
        for part in parts:
            if part.name:
                assert part.is_finished or is_cut, text
                assert not part.is_finished or arguments_of(part.text) == json.loads(part.text), (
                    text
                )
                assert arguments_of(part.text) != {"arguments": part.text}, text


@EACH_FORMAT
@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_whatever_a_grammar_allows_is_read_as_calls_that_follow_their_schemas(
    calls, tags_are_tokens
):
    reply = reply_format(calls, strict=True, required=True)
    tokenizer, start = matcher_for(reply, None, tags_are_tokens)
    rng, names, keys = random.Random(1), set(), set()
    # Free text ends only with a tag, which chance alone would not spell.
    tags = [tokenizer.encode(tag, add_special_tokens=False).ids for tag in sorted(reply.tags)]
    letters = list(b' \n"<1ae\\')
    for _ in range(20):
        matcher, tokens = start.deep_copy(), []
        while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.6)):
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            allowed = [token for token in allowed if token != EOS]
            step = [rng.choice(allowed)]
            if len(allowed) > 100:
                step = rng.choice([[rng.choice(letters)], rng.choice(tags)])
            tokens += step[: matcher.try_consume_tokens(step)]
        text = tokenizer.decode(tokens, skip_special_tokens=False)
        _, content, found = summary(text, reply)
        assert found, text
        assert not content, text
        for name, arguments in found:
            assert jsonschema.Draft202012Validator(SCHEMA if name == "f" else EMPTY).is_valid(
                arguments
            ), text
            names, keys = names | {name}, keys | arguments.keys()
    assert names == {"f", "f.g"}
    assert len(keys) > 5


WRONG = G.replace("{}", '{"a": 1}')
BARE = '{"name": "f.g", "parameters": {}}'
THOUGHT, FINAL = (
    "<|channel|>analysis<|message|>a<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
)


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize(
    ("answer", "calls", "required", "stage", "good", "bad"),
    [
        ('"1"', None, False, "OPEN", ["1", "<think></think>1", "<think>a</think>\n\n1"], ["a"]),
        ('"1"', None, False, "REASONING", ["1 < 2</think>1"], ["1", "a</think>b</think>1"]),
        ('"1"', hermes, False, "ANSWER", ["1", G], ["a", "1" + G]),
        (None, hermes, True, "ANSWER", [G, f"{G}\n{G}"], ["a" + G, WRONG, ""]),
        (None, hermes, False, "ANSWER", ["a <b", G, "a\n" + G], [WRONG, "a" + WRONG]),
        (None, hermes, False, "OPEN", ["a", "<think>a</think>\n" + G], ["a" + WRONG]),
        (None, llama, True, "ANSWER", [BARE], ["a", BARE + BARE, BARE.replace(".g", "g")]),
        (None, llama, False, "ANSWER", [BARE, " a {b}"], [' {"name": "f.g", "parameters": 1}']),
        (None, pythonic, False, "ANSWER", ["[f.g()]", "a [b]", "{"], [" [f.g(a=1)]", "[h()]"]),
        (None, glm4, False, "ANSWER", ["f.g\n{}", "f is", "{"], ['f.g\n{"a": 1}', " f {}"]),
        (None, phi, False, "ANSWER", ["fun", "{"], ['functools[{"name": "f", "arguments": {}}]']),
        ('"1"', harmony, False, "OPEN", [f"{FINAL}1", f"{THOUGHT}{FINAL}1"], ["1", f"{FINAL}a"]),
    ],
)
def test_a_reply_s_grammar(tags_are_tokens, answer, calls, required, stage, good, bad):
    reply = reply_format(calls and calls.CALLS, Stage[stage], strict=True, required=required)
    tokenizer, start = matcher_for(reply, answer, tags_are_tokens)

    def accepts(text):
        matcher = start.deep_copy()
        tokens = tokenizer.encode(text, add_special_tokens=False).ids
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    assert [text for text in good + bad if accepts(text)] == good
