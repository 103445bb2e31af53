"""Bad requests, the key, the limits, and clients that leave or stall."""

import json
import math
import socket

import openai
import pytest
from checkpoints import VOCABULARY
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import HELLO, SLOW_STEPS, Server, eventually, save_chat_model

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    TEXT: {"prompt": "Hello", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [1]},
}
LONG = {"prompt": "Hello", "max_tokens": 3000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"), context=4096)


@pytest.fixture(scope="module")
def server(folder):
    limits = ["--max-body-bytes=100000", "--max-n=4", "--max-num-queued-reqs=3", "--max-num-seqs=1"]
    flags = [*limits, "--kv-cache-memory-bytes=1200000", "--enable-log-requests"]
    with Server(folder, *flags, prelude=SLOW_STEPS, key="sesame") as server:
        yield server


def tool(**function):
    return {"type": "function", "function": {"name": "f"} | function}


def said(**message):
    return {"messages": [{"role": "user", "content": "x"} | message]}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize(
    ("path", "fields", "param", "message"),
    [
        (TEXT, {"prompt": None}, "prompt", "is missing"),
        (TEXT, {"prompt": ""}, "prompt", "is empty"),
        (TEXT, {"prompt": []}, "prompt", "an empty list"),
        (TEXT, {"prompt": ["a", []]}, "prompt[1]", "is empty"),
        (TEXT, {"prompt": [1, True]}, "prompt[1]", "is true; expected an integer"),
        (TEXT, {"prompt": [[1], [VOCABULARY]]}, "prompt[1]", "expected 0 to 299"),
        (TEXT, {"prompt": [2**40]}, "prompt", "expected a list of token ids"),
        (TEXT, {"prompt": "a\ud800"}, "prompt", "lone surrogate"),
        (TEXT, {"prompt": "a" * 5000}, "prompt", "prompt has 5001 tokens"),
        (TEXT, {"prompt": "a" * 4000}, "prompt", "in the key/value cache"),
        (TEXT, {"prompt": ["a"] * 3, "n": 2}, "prompt", "at most 4 completions"),
        (TEXT, {"temperature": math.nan}, "temperature", "is nan"),
        (TEXT, {"temperature": "0.5"}, "temperature", 'is "0.5"; expected a number'),
        (TEXT, {"temperature": 10**400}, "temperature", "expected a number"),
        (TEXT, {"top_p": 1.5}, "top_p", "expected 0 to 1"),
        (TEXT, {"n": 5}, "n", "expected 1 to 4"),
        (TEXT, {"max_tokens": -1}, "max_tokens", "is -1"),
        (TEXT, {"max_tokens": 2**31}, "max_tokens", "32 bits"),
        (TEXT, {"max_tokens": 1.5}, "max_tokens", "expected an integer"),
        (TEXT, {"logprobs": 21}, "logprobs", "expected 0 to 20"),
        (TEXT, {"logit_bias": {"300": 1}}, "logit_bias", "the model's vocabulary"),
        (TEXT, {"logit_bias": {"one": 1}}, "logit_bias", "expected a token id"),
        (TEXT, {"logit_bias": {"1": "x"}}, "logit_bias.1", "expected a number"),
        (TEXT, {"stop": ["a", ""]}, "stop[1]", "1 to 256 characters"),
        (TEXT, {"stop": ["a"] * 33}, "stop", "at most 32"),
        (TEXT, {"stop_token_ids": [-1]}, "stop_token_ids", "the token -1"),
        (TEXT, {"allowed_token_ids": []}, "allowed_token_ids", "is empty"),
        (TEXT, {"allowed_token_ids": [300]}, "allowed_token_ids", "expected 0 to 299"),
        (TEXT, {"bad_words": [" "]}, "bad_words", "blank"),
        (TEXT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1, or at least 1"),
        (TEXT, {"priority": 2**40}, "priority", "32 bits"),
        (TEXT, {"request_id": "a\nb"}, "request_id", "visible ASCII"),
        (TEXT, {"stream": "yes"}, "stream", "true or false"),
        (TEXT, {"stream_options": {"usage": 1}}, "stream_options.usage", "not a known field"),
        (TEXT, {"temprature": 1}, "temprature", "did you mean temperature?"),
        (TEXT, {"suffix": "end"}, "suffix", "not supported"),
        (TEXT, {"best_of": 2}, "best_of", "not supported"),
        (TEXT, {"structured_outputs": {"regex": "("}}, "structured_outputs", "can't be enforced"),
        (TEXT, {"structured_outputs": {"choice": []}}, "structured_outputs", "list of strings"),
        (TEXT, {"structured_outputs": {}}, "structured_outputs", "exactly one of"),
        (TEXT, schema({}) | {"ignore_eos": True}, "ignore_eos", "with a grammar"),
        (CHAT, {"messages": []}, "messages", "at least one message"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]", "expected an object"),
        (CHAT, said(role="user]["), "messages[0].role", 'expected "system" or'),
        (CHAT, said(content=None), "messages[0].content", "is missing"),
        (CHAT, said(content=[{"type": "image_url"}]), "messages[0].content[0].type", '"text"'),
        (CHAT, said(content="a" * 5000), "messages", "maximum context length is 4096"),
        (
            CHAT,
            said(tool_calls=[tool(arguments=1)]),
            "messages[0].tool_calls[0].function.arguments",
            "expected a string",
        ),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens", "is -1"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "expected 0 to 20"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        (CHAT, {"chat_template_kwargs": {"tools": 1}}, "chat_template_kwargs.tools", "not allowed"),
        (CHAT, {"tools": [tool(name='a"b')]}, "tools[0].function.name", "letters"),
        (CHAT, {"tools": [tool(), tool()]}, "tools[1].function.name", "a name of its own"),
        (CHAT, {"tools": [tool()]}, "tool_choice", "--tool-call-parser"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"tool_choice": tool()}, "tool_choice.function.name", "one of the tools"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type", "json_schema"),
        (CHAT, schema(None), "response_format.json_schema.schema", "is missing"),
        (CHAT, schema({"type": "strang"}), "response_format", "strang"),
        (CHAT, schema({"$ref": "#/nowhere"}), "response_format", "nowhere"),
        (CHAT, schema({"uniqueItems": True}), "response_format", "uniqueItems"),
        ("/tokenize", {"prompt": 5}, "prompt", "expected a string"),
        (TEXT, {"bad_words": ["a" * 256] * 99}, "bad_words", "too many tokens"),
        ("/detokenize", {"tokens": [1, -1]}, "tokens", "the token -1"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_field_is_named(server, path, fields, param, message):
    status, answer = server.post(path, GOOD[path] | fields)
    error = answer["error"]
    assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert param in error["message"]
    assert message in error["message"]


def test_the_client_raises_with_the_field_and_the_code_and_nothing_stays_behind(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.complete(["a", "a" * 4095], max_tokens=100, stream=True)
    assert (caught.value.param, caught.value.code) == ("prompt[1]", "context_length_exceeded")
    for known_words in ("This model's maximum context length is", "prompt is too long"):
        assert known_words in str(caught.value)  # To LiteLLM, and to LangChain.
    eventually(server.is_idle)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b"[]", 400, "not a JSON object"),
        (b'{"metadata": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "nested more than 64 deep"),
        (b"[" * 90_000, 400, "nested more than 64 deep"),
        (b" " * 100_001, 413, "limit of 100000 bytes"),
        ([b" " * 50_000] * 3, 413, "limit of 100000 bytes"),
    ],
    ids=["empty", "latin-1", "list", "deep", "endless", "large", "chunked"],
)
def test_a_bad_body_is_refused(server, body, status, message):
    came, answer = server.post(TEXT, body)
    assert (came, message in answer["error"]["message"]) == (status, True)


def test_harmless_spellings_are_taken(server):
    body = {"prompt": "a", "max_tokens": 2.0, "stop": None, "user": "u", "best_of": 1, "x": None}
    assert server.post(TEXT, b"\xef\xbb\xbf" + json.dumps(body).encode())[0] == 200


def test_wrong_routes_have_the_same_shape(server):
    for method, path, status in (("GET", "/v1/nothing", 404), ("GET", TEXT, 405)):
        came, text = server.send(method, path)
        assert (came, set(json.loads(text)["error"])) == (
            status,
            {"message", "type", "param", "code"},
        )


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "function", "json", "regex", "1"]), inner
        )
    ),
    max_leaves=4,
)
NAMES = """model prompt messages n min_tokens temperature top_k top_p min_p seed logit_bias stop
stop_token_ids repetition_penalty logprobs top_logprobs prompt_logprobs echo best_of stream_options
tools tool_choice response_format structured_outputs chat_template_kwargs reasoning_effort tokens
cache_salt priority request_id truncate_prompt_tokens bad_words allowed_token_ids
thinking_token_budget"""


@settings(deadline=None, max_examples=300, derandomize=True, database=None)
@given(path=st.sampled_from(list(GOOD)), name=st.sampled_from(NAMES.split()), value=VALUES)
def test_no_value_of_any_field_is_a_server_error(server, path, name, value):
    status, answer = server.post(path, GOOD[path] | {name: value})
    assert status == 200 or (status in (400, 404) and answer["error"]["param"]), answer


def test_banning_every_token_fails_that_request_alone(server):
    body = GOOD[TEXT] | {"logit_bias": dict.fromkeys(range(VOCABULARY), -math.inf)}
    status, answer = server.post(TEXT, body)
    assert (status, answer["error"]["code"]) == (500, "no_token")
    assert '"no_token"' in server.send("POST", TEXT, body | {"stream": True})[1]
    assert server.post(TEXT, GOOD[TEXT])[0] == 200


def test_the_key_guards_everything_but_health(server):
    for wrong in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer s\xe9same"):
        headers = {"Authorization": wrong} if wrong else {}
        for path in (*GOOD, "/v1/models", "/metrics", "/version", "/health/../metrics", "/x"):
            method = "POST" if path in GOOD else "GET"
            assert server.send(method, path, GOOD.get(path), headers)[0] == 401
        assert server.send("GET", "/health", headers=headers)[0] == 200
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="open").models.list()
    assert server.send("GET", "/v1/models", headers={"Authorization": "bearer sesame"})[0] == 200


def test_the_log_has_one_line_for_a_request_and_none_of_its_text(server):
    server.complete("a secret")
    server.send("GET", "/a%0AServing%1B")
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(b"GET / HTTP/1.1\r\na secret\r\n\r\n")
        assert b" 400 " in link.recv(100)
    server.wait_for(r'127\.0\.0\.1 "/a\\nServing\\u001b" 404 \d+ ms\n')
    assert "secret" not in server.log
    assert "sesame" not in server.log


def test_a_full_queue_refuses_and_clients_that_leave_free_their_places(server):
    before = server.metric("completions_total", finish_reason="abort")
    streaming = server.open_socket(TEXT, LONG | {"stream": True})
    eventually(lambda: server.metric("kv_cache_pages_in_use"))
    queued, waiting = (server.open_socket(TEXT, LONG | {"stream": s}) for s in (True, False))
    eventually(lambda: server.metric("num_requests_waiting") == 2)
    with pytest.raises(openai.RateLimitError, match="has 3 requests open") as caught:
        server.complete()
    assert caught.value.response.headers["Retry-After"] == "1"

    queued.close()
    eventually(lambda: server.metric("num_requests_waiting") == 1)
    streaming.close()
    eventually(lambda: server.metric("num_requests_waiting") == 0)
    assert server.metric("num_requests_running") == 1
    waiting.close()
    eventually(server.is_idle)
    assert server.metric("completions_total", finish_reason="abort") - before == 3
    assert server.complete().usage.completion_tokens


def test_clients_that_stall_delay_no_one_and_are_dropped(folder):
    with Server(folder, "--client-timeout=1.5") as server:
        wordy = LONG | {"max_tokens": 400, "n": 32, "logprobs": 20, "stream": True}
        with (
            server.open_socket(TEXT, wordy),
            server.open_socket(TEXT, GOOD[TEXT], missing_bytes=1) as half_sent,
        ):
            eventually(lambda: server.metric("completions_total") == 32)
            assert server.complete().usage.completion_tokens
            assert b" 408 " in half_sent.recv(100)
            eventually(server.is_idle)
            assert server.metric("http_responses_total", status="499") == 1
