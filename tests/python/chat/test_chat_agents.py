"""/v1/responses and /v1/messages, with their real clients, on a model that recites its replies."""

import asyncio
import json

import openai
import pydantic
import pytest
from servers import MODEL, SLOW_STEPS, Server, eventually, pad_prompts, save_scripted

from fulmen.server.errors import ApiError
from fulmen.server.responses import store

anthropic = pytest.importorskip("anthropic")

PARIS = '{"city": "Paris"}'
REPLIES = {
    "call": "<think>\nAsk.\n</think>\n\nWait.\n"
    f'<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>',
    "answer": "It rains.",
    "patch": '<tool_call>\n{"name": "a.edit", "arguments": {"input": "+é\\n"}}\n</tool_call>',
    "json": PARIS,
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
TOOL = {"name": "weather", "input_schema": SCHEMA}
ASK = [{"role": "user", "content": "Weather?"}]
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GOOD = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": ASK, "max_tokens": 9}}


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    lengths = save_scripted(folder, REPLIES, start=320)
    pad_prompts(folder, "</think> <tool_call>", lengths["call"], lengths["answer"])
    flags = ["--api-key", "one", "two", "--max-body-bytes=50000"]
    with Server(folder, *flags, key="one", prelude=SLOW_STEPS.replace("0.004", "0.0005")) as server:
        server.pick = lambda reply: {"chat_template_kwargs": {"length": lengths[reply]}}
        yield server


@pytest.fixture(autouse=True)
def _clients_on_loopback(server, monkeypatch):
    for name, value in {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "ANTHROPIC_BASE_URL": server.url,
        "OPENAI_API_KEY": "one",
        "ANTHROPIC_API_KEY": "one",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "OTEL_SDK_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def claude():
    with anthropic.Anthropic(max_retries=0) as client:
        yield client.messages


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: without_ids(item) for key, item in value.items() if not key.endswith("id")}


def events_in(text):
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def respond(server, **body):
    """The response, once its stream is known to be valid and to give the same."""
    status, whole = server.post(RESPONSES, body)
    assert status == 200, whole
    openai.types.responses.Response.model_validate(whole)
    events = events_in(server.send("POST", RESPONSES, body | {"stream": True})[1])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == f"response.{whole['status']}"
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    for item in done:
        text = (
            item["content"][0]["text"]
            if "content" in item
            else item.get("input", item.get("arguments"))
        )
        assert "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) == text
    return whole


def prompt_of(server, path, body, show="Rain"):
    """The prompt that a request makes, from the template's error."""
    status, answer = server.post(path, body | {"chat_template_kwargs": {"show": show}})
    assert status == 400
    return answer["error"]["message"].partition("failed: ")[2]


def test_openai_finishes_a_streamed_tool_loop_by_ids_and_by_items(server):
    client = server.client.responses
    with client.stream(model=MODEL, input=ASK, tools=[FUNCTION]) as stream:
        first = stream.get_final_response()
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, call.arguments) == ("Ask.", "Wait.", PARIS)
    assert first.usage.output_tokens_details.reasoning_tokens == 6
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    items = [item.to_dict() for item in first.output]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    for body in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*ASK, *items, result]},
        {"input": [*ASK, *references, result]},
    ):
        assert prompt_of(server, RESPONSES, body | {"instructions": "Be brief."}) == (
            "[system]Be brief.[user]Weather?[assistant]Ask.Wait."
            f'{{"name": "weather", "arguments": {PARIS}}}[tool]Rain'
        )
        with client.stream(model=MODEL, tools=[FUNCTION], **body) as stream:
            assert stream.get_final_response().output_text == "It rains."


def test_responses_stream_what_they_give_whole(server):
    assert len(respond(server, input="Hi", tools=[FUNCTION | {"strict": True}])["output"]) == 3
    cut = respond(server, input="Hi", tools=[FUNCTION], max_output_tokens=62)
    assert cut["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in cut["output"]] == ["completed", "completed", "incomplete"]
    assert respond(server, input="Hi", previous_response_id=cut["id"])["status"] == "completed"
    assert respond(server, input="Hi", max_output_tokens=1)["output"][0]["content"][0]["text"] == ""


def test_a_free_form_tool_in_a_namespace(server):
    lark = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/ LF\n%import common.LF"}
    edit = {"type": "custom", "name": "edit", "format": lark}
    tools = [{"type": "namespace", "name": "a", "description": "Files.", "tools": [edit]}]
    (call,) = respond(server, input="Hi", tools=tools, **server.pick("patch"))["output"]
    assert [call[key] for key in ("type", "namespace", "name", "input")] == [
        "custom_tool_call",
        "a",
        "edit",
        "+é\n",
    ]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    prompt = prompt_of(server, RESPONSES, {"input": [call, result]}, "Done")
    assert prompt == '[assistant]{"name": "a.edit", "arguments": {"input": "+é\\n"}}[tool]Done'


@pytest.mark.parametrize(
    ("syntax", "definition"), [("lark", 'start: "-" "é" /"/ "\\n"'), ("regex", '-é"\n')]
)
def test_a_free_form_tool_s_grammar_is_enforced(server, syntax, definition):
    def tools(definition):
        wanted = {"type": "grammar", "syntax": syntax, "definition": definition}
        return [{"type": "custom", "name": "a.edit", "format": wanted}]

    (call,) = respond(
        server,
        input="Hi",
        tools=tools(definition),
        **server.pick("patch"),
        tool_choice={"type": "custom", "name": "a.edit"},
    )["output"]
    assert call["input"] == '-é"\n'
    status, answer = server.post(RESPONSES, {"input": "Hi", "tools": tools("start: /[/")})
    assert (status, answer["error"]["param"]) == (400, "tools[0].format.definition")


def test_structured_output_on_both_routes(server, claude):
    parsed = server.client.responses.parse(
        model=MODEL, input="Hi", text_format=Place, extra_body=server.pick("json")
    )
    assert parsed.output_parsed == Place(city="Paris")
    wanted = {"format": {"type": "json_schema", "name": "x", "schema": {"enum": [[1]]}}}
    assert respond(server, input="Hi", text=wanted)["output"][-1]["content"][0]["text"] == "[1]"
    message = claude.create(model=MODEL, messages=ASK, max_tokens=99, output_config=wanted)
    assert message.content[-1].text == "[1]"


def test_a_stored_response_is_for_its_own_key_alone(server):
    own, other = server.client.responses, server.client.with_options(api_key="two").responses
    first = own.create(model=MODEL, input="Hi", max_output_tokens=2)
    unstored = own.create(model=MODEL, input="Hi", max_output_tokens=2, store=False)
    assert own.retrieve(first.id) == own.retrieve(first.id, stream=False) == first
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        own.retrieve(first.id, stream=True)
    for attempt in (
        lambda: other.retrieve(first.id),
        lambda: other.delete(first.id),
        lambda: other.create(model=MODEL, input="Hi", previous_response_id=first.id),
        lambda: other.create(
            model=MODEL, input=[{"type": "item_reference", "id": first.output[0].id}]
        ),
        lambda: own.retrieve(unstored.id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()
    own.delete(first.id)
    assert server.send("GET", f"{RESPONSES}/{first.id}")[0] == 404


def test_a_repeated_request_id_replaces_no_stored_response(server):
    client = server.client.with_options(default_headers={"X-Request-Id": "trace"}).responses
    first, _ = (client.create(model=MODEL, input=x, max_output_tokens=1) for x in ("Rain", "Snow"))
    assert first.id.startswith("resp_trace-")
    body = {"input": "So?", "previous_response_id": first.id}
    assert prompt_of(server, RESPONSES, body, "So?") == "[user]Rain[assistant][user]So?"


def test_the_store_is_bounded_for_each_key(monkeypatch):
    entry = store.Stored("a" * 1000, "b")
    monkeypatch.setattr(store, "MOST_BYTES", 4 * entry.size)
    kept = store.ResponseStore(key_count=2)
    kept.put("other", "1", entry)
    for response_id in "123":
        kept.put("own", response_id, entry)
        assert kept.get("own", "1", "id") == entry
    assert kept.get("other", "1", "id") == kept.get("own", "3", "id") == entry
    with pytest.raises(ApiError, match="no response"):
        kept.get("own", "2", "id")


def converse(claude, messages, **options):
    """The message, once its stream is known to give the same."""
    options = {"model": MODEL, "messages": messages, "max_tokens": 99} | options
    whole = claude.create(**options)
    with claude.stream(**options) as stream:
        gathered = stream.get_final_message()
    dumped = [
        [block.model_dump(exclude_none=True) for block in m.content] for m in (whole, gathered)
    ]
    assert without_ids(dumped[0]) == without_ids(dumped[1])
    assert (whole.stop_reason, whole.stop_sequence) == (
        gathered.stop_reason,
        gathered.stop_sequence,
    )
    assert whole.usage.output_tokens == gathered.usage.output_tokens
    return gathered


def test_anthropic_finishes_a_streamed_tool_loop(server, claude):
    first = converse(claude, ASK, tools=[TOOL], thinking={"type": "enabled", "budget_tokens": 50})
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input) == ("Ask.", "Wait.", {"city": "Paris"})
    assert first.stop_reason == "tool_use"
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "Rain"}],
    }
    blocks = [block.model_dump(exclude_none=True) for block in first.content]
    messages = [
        *ASK,
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [result]},
    ]
    assert prompt_of(server, MESSAGES, {"messages": messages, "system": "Be brief."}) == (
        "[system]Be brief.[user]Weather?[assistant]Ask.Wait."
        f'{{"name": "weather", "arguments": {PARIS}}}[tool]Rain'
    )
    last = converse(claude, messages, tools=[TOOL])
    assert (last.content[0].text, last.stop_reason) == ("It rains.", "end_turn")
    counted = claude.count_tokens(model=MODEL, messages=messages, tools=[TOOL]).input_tokens
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens


def test_how_a_message_ends_and_begins(claude):
    cut = converse(claude, ASK, tools=[TOOL], max_tokens=62)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})
    stopped = converse(claude, ASK, stop_sequences=["it."])
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Wa",
        "stop_sequence",
        "it.",
    )
    brief = converse(claude, ASK, thinking={"type": "enabled", "budget_tokens": 3})
    assert brief.content[0].thinking == "As"
    prefilled = [*ASK, {"role": "assistant", "content": "It"}]
    assert claude.count_tokens(model=MODEL, messages=prefilled).input_tokens == len(
        "[user]Weather?[assistant]It"
    )


def weather(city: str) -> str:
    """Gives the forecast."""
    return f"Rain in {city}"


def test_anthropic_s_tool_runner_finishes_its_loop_without_a_thread():
    with anthropic.Anthropic(max_retries=0) as client:
        options = {"model": MODEL, "messages": ASK, "max_tokens": 99, "stream": True}
        runner = client.beta.messages.tool_runner(tools=[anthropic.beta_tool(weather)], **options)
        assert runner.until_done().content[0].text == "It rains."


def test_openai_agents_finishes_a_streamed_tool_loop():
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def run():
        agent = agents.Agent(name="A", model=MODEL, tools=[agents.function_tool(weather)])
        result = agents.Runner.run_streamed(agent, "Weather?")
        async for _ in result.stream_events():
            pass
        return result

    result = asyncio.run(run())
    assert result.final_output == "It rains."
    assert [item.output for item in result.new_items if hasattr(item, "output")] == [
        "Rain in Paris"
    ]


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai_finishes_a_streamed_tool_loop(provider):
    pydantic_ai = pytest.importorskip("pydantic_ai", minversion="2.85")

    async def drain(_context, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[weather])
    result = asyncio.run(agent.run("Weather?", event_stream_handler=drain))
    assert result.output == "It rains."
    assert b"Rain in Paris" in result.all_messages_json()


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def test_documents_and_search_results_reach_the_prompt(server):
    text = [{"type": "text", "text": "Rain"}]
    document = {"type": "document", "title": "A", "source": {"type": "content", "content": text}}
    found = {"type": "search_result", "title": "B", "source": "b.org", "content": text}
    prompt = prompt_of(server, MESSAGES, {"messages": user(document, found)})
    assert prompt == "[user]A\nRain\nB\nb.org\nRain"


@pytest.mark.parametrize("path", GOOD)
def test_vllm_s_fields_hold_on_the_route(server, path):
    body = GOOD[path] | {"structured_outputs": {"choice": ["Snow"]}, "temperature": 0}
    body |= server.pick("answer")
    assert '"Snow"' in server.send("POST", path, body)[1]
    answer = server.post(path, GOOD[path] | {"continue_final_message": True, "max_tokens": 0})[1]
    assert answer["usage"]["input_tokens"] < 20  # The template's padding would follow.


def test_a_chat_can_leave_its_reasoning_out(server):
    fields = {"include_reasoning": False, "spaces_between_special_tokens": False}
    (choice,) = server.chat(extra_body=fields, stop="<tool").choices
    assert (choice.message.content, choice.message.model_extra) == ("Wait.\n", {})
    chunks = server.chat(extra_body=fields, stream=True)
    assert not any(chunk.choices[0].delta.model_extra for chunk in chunks)


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (RESPONSES, {"input": []}, "input is an empty list"),
        (RESPONSES, {"input": user({"type": "input_image"})}, 'content[0].type is "input_image"'),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input[0].type"),
        (RESPONSES, {"input": "a" * 999}, "maximum context length is"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, 'tools[0].type is "web_search"'),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens is -1"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "f"}}, "one of the tools"),
        (MESSAGES, {"messages": user({"type": "image"})}, 'content[0].type is "image"'),
        (MESSAGES, {"messages": user({"type": "text", "text": "a" * 999})}, "prompt is too long"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0].type"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers is not supported"),
        (MESSAGES, {"logprobs": True}, "logprobs is not supported"),
        (MESSAGES, {"messages": user({"type": "document", "citations": {"enabled": True}})}, "cit"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences[0]"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "no tools"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, fields, message):
    status, answer = server.post(path, GOOD[path] | fields)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert answer.get("type") == ("error" if path == MESSAGES else None)
    assert message in answer["error"]["message"]


NAMES = """input messages system instructions tools tool_choice text reasoning thinking include
store output_config context_management previous_response_id stop_sequences"""
VALUES = [
    1,
    "a",
    [],
    [1],
    [[]],
    {},
    [{}],
    {"type": []},
    [{"type": {}}],
    [{"role": "user"}],
    [{"id": 1}],
]


@pytest.mark.parametrize("path", GOOD)
def test_no_value_of_any_field_is_a_server_error(server, path):
    for name in NAMES.split():
        for value in VALUES:
            body = GOOD[path] | {name: value, "max_tokens": 0}
            assert server.post(path, body)[0] in (200, 400, 404), body


@pytest.mark.parametrize("path", GOOD)
def test_an_unknown_field_is_logged_once_and_ignored(server, path):
    name = f"novelty_{len(path)}"
    assert [server.post(path, GOOD[path] | {name: 1})[0] for _ in "12"] == [200, 200]
    assert server.log.count(name) == 1


@pytest.mark.parametrize("path", GOOD)
def test_keys_limits_and_cancelling_cover_the_route(server, path):
    body = GOOD[path] | {"max_tokens": 150, "ignore_eos": True, "stream": True}
    assert server.send("POST", path, body, {"x-api-key": "three"})[0] == 401
    assert server.post(path, body | {"padding": "a" * 50_000})[0] == 413
    aborted = server.metric("completions_total", finish_reason="abort")
    with server.open_socket(path, body) as link:
        assert b" 200 " in link.recv(100)
    eventually(lambda: server.metric("completions_total", finish_reason="abort") == aborted + 1)
    eventually(server.is_idle)


def test_anthropic_s_client_knows_the_errors(claude):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.create(model="other", messages=ASK, max_tokens=1)
    with (
        anthropic.Anthropic(api_key="three") as stranger,
        pytest.raises(anthropic.AuthenticationError),
    ):
        stranger.messages.create(model=MODEL, messages=ASK, max_tokens=1)


@pytest.mark.parametrize(("path", "kind"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
def test_a_failure_in_a_stream_is_its_last_event(server, path, kind):
    body = GOOD[path] | {"logit_bias": dict.fromkeys(range(300), -float("inf")), "stream": True}
    assert events_in(server.send("POST", path, body)[1])[-1]["type"] == kind
