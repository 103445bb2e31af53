"""Grammars: a random model has to write what they ask for, offline and through the server."""

import json
import os
import re

import jsonschema
import pydantic
import pytest
from checkpoints import EOS, byte_tokenizer
from llguidance import LLTokenizer
from servers import HELLO, MODEL, TAGS, TEMPLATE, Server, eventually, save_chat_model
from tokenizers import Tokenizer

from fulmen import LLM, SamplingParams
from fulmen.llm.grammar import json_rule
from fulmen.llm.grammar_worker import first_matcher

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 5},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 3},
        "unit": {"enum": ["°C", "°F"]},
    },
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "time"}},
]
THINK, END_THINK, TOOL_CALL, _ = range(EOS + 1, EOS + 5)


def save_tokenizer(folder, tags):
    tokenizer = Tokenizer.from_str(byte_tokenizer().to_str())
    tokenizer.add_tokens(tags)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("model"), context=1024)
    save_tokenizer(folder, TAGS)
    (folder / "chat_template.jinja").write_text(
        TEMPLATE + "{# <tool_call> #}{{ '<think>' if ending }}"
    )
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, device="cpu", reproducible=True, threads=1)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--reproducible") as server:
        yield server


@pytest.mark.parametrize(
    ("wanted", "is_right"),
    [
        (
            {"json": SCHEMA},
            lambda t: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(t)),
        ),
        ({"json": '{"type": "boolean"}'}, lambda text: text in ("true", "false")),
        ({"regex": r"\d{2}/[é-ü]\n"}, lambda text: re.fullmatch(r"[0-9]{2}/[é-ü]\n", text)),
        ({"choice": ['a "b"', "🦊", "a"]}, lambda text: text in ('a "b"', "🦊", "a")),
        ({"grammar": 'start: "(" start ")" | "x"'}, lambda text: text.strip("()") == "x"),
        (
            {"grammar": 'root ::= "x" two-digits\ntwo-digits ::= [0-9]{2}', "json_object": False},
            lambda text: re.fullmatch("x[0-9]{2}", text),
        ),
    ],
    ids=["schema", "schema text", "regex", "choice", "grammar", "GBNF"],
)
def test_each_kind_of_grammar_holds_offline_and_served(llm, server, wanted, is_right):
    options = {"n": 12, "seed": 1, "max_tokens": 300, "temperature": 5}
    free = SamplingParams(seed=1, max_tokens=20)
    *completions, beside = llm.generate(
        ["a", "a"], [SamplingParams(structured_outputs=wanted, **options), free]
    )
    assert all(c.finish_reason == "stop" and is_right(c.text) for c in completions), completions
    assert len({completion.text for completion in completions}) > 1
    assert [beside] == llm.generate("a", free)
    served = server.complete("a", extra_body={"structured_outputs": wanted}, **options)
    assert [choice.text for choice in served.choices] == [c.text for c in completions]


def test_a_grammar_holds_through_preemption(folder, llm):
    params = SamplingParams(structured_outputs={"regex": "[a-f]{40}"}, n=6, seed=2, max_tokens=41)
    tight = LLM(folder, device="cpu", reproducible=True, num_gpu_blocks_override=5, threads=1)
    assert tight.generate("a", params) == llm.generate("a", params)
    assert tight.stats().preemptions > 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"structured_outputs": "json"}, TypeError, "not a mapping"),
        ({"structured_outputs": {"json": {"const": {1}}}}, ValueError, "not a usable JSON"),
        ({"structured_outputs": {"json": False}}, TypeError, "expected a JSON schema"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, ValueError, "not valid GBNF"),
        ({"structured_outputs": {"structural_tag": "a"}}, ValueError, "has structural_tag"),
        ({"structured_outputs": {"choice": ["\ud800"]}}, ValueError, "lone surrogate"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 2}, ValueError, "min_tokens can't"),
    ],
)
def test_bad_structured_outputs_are_refused_offline(llm, options, error, message):
    with pytest.raises(error, match=message):
        llm.generate("a", SamplingParams(**options))
    assert llm.stats().waiting == 0


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -9 * 10**18, 2**63),
        ({"type": "integer", "minimum": 2**57 + 1}, 2**58, 2**57),
        ({"type": "integer", "maximum": 2**60 - 1}, 2**59, 2**60),
        ({"type": "number", "minimum": -1.7e308, "exclusiveMaximum": 1.7e308}, 12.5, "a"),
        ({"type": "string", "maxLength": 2**63 - 1}, "a", 1),
        ({"const": {"maximum": 1e300, "pattern": "(?=a)"}}, None, {}),
        ({"properties": {"pattern": {"type": "string", "pattern": "(?!a)"}}}, {"pattern": "a"}, 0),
        ({"type": "string", "pattern": r"^\(?!a$"}, "(!a", "b"),
        ({"type": "string", "maxLength": 1, "pattern": r"^{a}\Z"}, "b", "bb"),
        ({"properties": {"a": {"type": "dict"}, "b": {"type": "null"}}}, {"a": 1}, {"b": 1}),
        ({"properties": {"a": {"$ref": "#/nowhere"}}, "required": ["a"]}, {"a": 1}, {}),
        (
            {"properties": {"a": {"type": "null", "pattern": 1}, "b": {"$ref": "#/properties/a"}}},
            {"b": None},
            {"b": 1},
        ),
        ({"type": "integer", "minimum": "5", "enum": None, "maximum": 9}, 1, 10),
        ({"properties": {"title": {"type": "null", "title": "A"}}}, {"title": None}, {"title": 1}),
        ({"patternProperties": {r"\bx": {}}, "additionalProperties": False}, {"x": 1}, 0),
    ],
)
def test_wide_bounds_hold_and_only_what_cannot_be_enforced_is_passed_over(schema, good, bad):
    rule = json_rule({"type": "object"} | schema, "schema", lenient=True)
    vocabulary = LLTokenizer("byte")

    def accepts(value):
        matcher = first_matcher(vocabulary, f"start: {rule}")
        return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()

    assert json.dumps(schema["const"]) in rule if good is None else accepts(good)
    assert not accepts(bad)


def test_more_grammars_than_keep_their_processes(llm):
    words = [f"word {i}" for i in range(24)]
    params = [SamplingParams(structured_outputs={"choice": [word]}) for word in words]
    assert [each.text for each in llm.generate(["a"] * len(words), params)] == words


def test_the_client_parses_its_own_model(server):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=4)
        is_cat: bool

    options = {"messages": HELLO, "n": 4, "seed": 1, "logit_bias": {THINK: -100}}
    parsed = server.client.chat.completions.parse(model=MODEL, response_format=Pet, **options)
    assert [type(choice.message.parsed) for choice in parsed.choices] == [Pet] * 4


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_json_object_gives_an_object(server, fields):
    bias = {THINK: -100, ord('"'): 5, ord("}"): 5}
    answer = server.chat(extra_body=fields, n=6, seed=1, logit_bias=bias)
    assert [type(json.loads(choice.message.content)) for choice in answer.choices] == [dict] * 6


@pytest.mark.parametrize("ending", ["", "<think>"])
def test_the_schema_begins_after_the_reasoning(server, ending):
    answer = server.chat(
        response_format={"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}},
        logit_bias={THINK: 100, END_THINK: 3},
        extra_body={"chat_template_kwargs": {"ending": ending}},
        n=6,
        seed=1,
    )
    assert any(getattr(choice.message, "reasoning", None) for choice in answer.choices)
    for choice in answer.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    ("options", "names", "several"),
    [
        ({"tool_choice": "required"}, {"weather", "time"}, True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "time"}, False),
        ({"tool_choice": {"type": "function", "function": {"name": "time"}}}, {"time"}, False),
        ({"logit_bias": {TOOL_CALL: 100, EOS: 50}}, {"weather", "time"}, False),
    ],
    ids=["required", "one", "named", "strict"],
)
def test_forced_and_strict_calls_follow_their_schemas(server, options, names, several):
    options = {"tools": TOOLS, "n": 16, "seed": 1, "logit_bias": {THINK: -100, EOS: 3}} | options
    options["temperature"] = 3  # So that it takes every branch.
    choices = server.chat(**options).choices
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}
    assert any(len(choice.message.tool_calls) > 1 for choice in choices) == several
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    assert {call.name for call in calls} == names
    for call in calls:
        schema = SCHEMA if call.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema)

    streamed = {}
    for chunk in server.chat(stream=True, **options):
        for part in chunk.choices[0].delta.tool_calls or ():
            key = chunk.choices[0].index, part.index
            streamed[key] = streamed.get(key, "") + part.function.arguments
    assert [streamed[key] for key in sorted(streamed)] == [call.arguments for call in calls]
    eventually(server.is_idle)


@pytest.mark.parametrize(("strict", "status"), [(False, 200), (True, 400)])
def test_an_odd_schema_is_an_error_only_in_a_strict_tool(server, strict, status):
    schema = {"properties": {"a": {"type": "str"}}}
    odd = {"type": "function", "function": {"name": "odd", "parameters": schema, "strict": strict}}
    body = {"messages": HELLO, "tools": [TOOLS[0], odd], "max_tokens": 2}
    assert server.post("/v1/chat/completions", body)[0] == status


def chain_of(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"json": chain_of(6000)}, "is too complex"),
        ({"choice": ["a" * 2**18]}, "expected at most 262144"),
    ],
    ids=["deep", "long"],
)
def test_a_grammar_that_would_crash_or_stall_the_server_is_refused(server, wanted, message):
    status, answer = server.post("/v1/completions", {"prompt": "a", "structured_outputs": wanted})
    assert (status, answer["error"]["param"]) == (400, "structured_outputs")
    assert message in answer["error"]["message"]


def test_a_grammar_that_would_overflow_the_stack_is_refused_offline(llm):
    def generate(length):
        return llm.generate("a", SamplingParams(structured_outputs={"json": chain_of(length)}))

    with pytest.raises(ValueError, match="structured_outputs is too complex"):
        generate(6000)
    assert generate(150)[0].text == "null"


def test_large_grammars_that_are_sound_are_served(server):
    wanted = {"structured_outputs": {"json": chain_of(150)}}
    assert server.complete(extra_body=wanted).choices[0].text == "null"
    function, tools = TOOLS[0]["function"], []
    for i in range(128):
        schema = SCHEMA | {"description": f"Tool {i} is long. " * 200 * bool(i)}
        tools.append(TOOLS[0] | {"function": function | {"name": f"f{i}", "parameters": schema}})
    options = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": {THINK: -100}}
    body = {"messages": HELLO, "tools": tools, "chat_template_kwargs": {"brief": True}, "seed": 1}
    (choice,) = server.post("/v1/chat/completions", body | options)[1]["choices"]
    jsonschema.validate(
        json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]), SCHEMA
    )


@pytest.mark.parametrize("ending", ["", "<think>"])
def test_reasoning_is_closed_at_its_budget(llm, server, ending):
    fields = {"thinking_token_budget": 5, "logit_bias": {THINK: 50 * (not ending), 97: 30}}
    extra = fields | {"chat_template_kwargs": {"ending": ending}, "return_token_ids": True}
    (choice,) = server.chat(max_tokens=8, extra_body=extra).choices
    assert choice.token_ids.index(END_THINK) == 5 + (not ending)
    (plain,) = llm.generate(f"a{ending}", SamplingParams(max_tokens=8, **fields))
    assert plain.token_ids == choice.token_ids


def test_a_budget_that_ends_inside_a_character_lets_the_grammar_finish_it(server):
    fields = {"thinking_token_budget": 4, "logit_bias": {0xE4: 50, 0xB8: 30}}
    fields |= {"structured_outputs": {"choice": ["a"]}, "chat_template_kwargs": {"ending": True}}
    message = server.chat(extra_body=fields).choices[0].message
    assert (message.reasoning, message.content) == ("\u4e38" * 2, "a")


def test_grammars_work_on_a_python_built_without_memfd_create(llm, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    params = SamplingParams(structured_outputs={"choice": ["conda"]})
    assert llm.generate(["a"], params)[0].text == "conda"
