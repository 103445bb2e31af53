"""Good, malformed and abandoned requests at once, in a pool that forces preemption.

FULMEN_SOAK_REQUESTS=10000 makes it the long run.
"""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import openai
import pytest
from checkpoints import BOS
from servers import Server, eventually, save_chat_model

from fulmen import LLM, SamplingParams

REQUESTS = int(os.environ.get("FULMEN_SOAK_REQUESTS", 500))
ROUNDS = 5
CLIENTS = 24
MOST_GROWTH = 2 * 2**20

FAULTS = [
    {"temperature": -1},
    {"logit_bias": {"9999": 1}},
    {"max_tokens": "many"},
    {"n": 0},
    {"stop": [""]},
    {"max_tokens": 400},  # The pool is too small for it.
    {"structured_outputs": {"regex": "["}},
]


class Case(NamedTuple):
    fate: str
    prompt: object
    """A string, token ids, or a message."""
    options: dict
    stream: bool
    route: str | None
    """A path for a message, other than that of chat completions."""


def new_case(rng):
    # Few distinct words: the tokenizer's cache of 10,000 would look like a leak while it fills.
    words = " ".join(str(rng.randrange(100)) for _ in range(6))
    text = rng.choice(["", "A prefix that many prompts have in common. "]) + words
    prompt = rng.choice([text, [BOS, *text.encode()], {"role": "user", "content": text}])
    options = {
        "seed": rng.getrandbits(40),
        "max_tokens": rng.randint(1, 40),
        "n": rng.randint(1, 2),
    }
    options |= rng.choice(
        [
            {"temperature": 0},
            {"top_k": 20, "top_p": 0.9},
            {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
            {"stop": ["ab", "é"], "logit_bias": {97: 4, 98: 4}},
            {"prompt_logprobs": 1},
            {"structured_outputs": {"regex": f"[a-z]{{3,{rng.randint(3, 30)}}}"}},
        ]
    )
    fate = rng.choices(["good", "malformed", "dropped"], [8, 1, 1])[0]
    if fate == "malformed":
        options |= rng.choice(FAULTS)
    elif fate == "dropped":
        options = {"max_tokens": 150, "n": 2, "ignore_eos": True}
    route = None
    if isinstance(prompt, dict) and not options.keys() & {"prompt_logprobs", "structured_outputs"}:
        route = rng.choice([None, "/v1/responses", "/v1/messages"])
        options["n"] = min(options["n"], 1)
    return Case(fate, prompt, options, rng.random() < 0.5, route)


def agent_s_outcome(server, case):
    """These routes give no tokens, so only the text counts."""
    key = "input" if case.route == "/v1/responses" else "messages"
    body = {key: [case.prompt], "store": False, "stream": case.stream} | case.options
    if case.fate == "dropped":
        with server.open_socket(case.route, body):
            server.send("GET", "/health")
        return None
    status, text = server.send("POST", case.route, body)
    assert status == (200 if case.fate == "good" else 400), text
    if case.fate == "malformed":
        return None
    if case.stream:
        events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]
        deltas = [event["delta"] for event in events if "delta" in event]
        return "".join(each if isinstance(each, str) else each.get("text", "") for each in deltas)
    answer = json.loads(text)
    items = answer.get("output", [answer])
    return "".join(part["text"] for item in items for part in item["content"])


def ask(server, case, stream):
    extra = case.options | {"return_token_ids": True}
    if isinstance(case.prompt, dict):
        return server.chat([case.prompt], stream=stream, extra_body=extra)
    return server.complete(case.prompt, stream=stream, extra_body=extra)


def outcome_of(server, case):
    """For a good request, each choice's text, tokens and finish reason."""
    if case.route:
        return agent_s_outcome(server, case)
    if case.fate == "malformed":
        with pytest.raises(openai.BadRequestError):
            ask(server, case, case.stream)
        return None
    if case.fate == "dropped":
        if case.stream:
            with ask(server, case, stream=True) as stream:
                next(stream)
        else:
            with server.open_socket("/v1/completions", {"prompt": "a"} | case.options):
                server.send("GET", "/health")  # By now it has been read.
        return None
    answer = ask(server, case, case.stream)
    found = [("", [], None)] * case.options["n"]
    for response in answer if case.stream else [answer]:
        for choice in response.choices:
            if isinstance(case.prompt, dict):
                new = (choice.delta if case.stream else choice.message).content or ""
            else:
                new = choice.text
            text, tokens, ended = found[choice.index]
            assert ended is None
            found[choice.index] = text + new, tokens + choice.token_ids, choice.finish_reason
    return found


def expected_of(llm, case):
    if case.fate != "good":
        return None
    prompt = llm.chat_prompt([case.prompt]) if isinstance(case.prompt, dict) else case.prompt
    completions = llm.generate([prompt], SamplingParams(**case.options))
    if case.route:
        return completions[0].text
    return [(each.text, each.token_ids, each.finish_reason) for each in completions]


def test_every_good_request_is_answered_and_nothing_leaks(tmp_path):
    folder = save_chat_model(tmp_path)
    llm = LLM(folder, device="cpu", reproducible=True, enable_prefix_caching=False, threads=1)
    rng = random.Random(0)
    memory = []
    flags = ["--reproducible", "--num-gpu-blocks-override=16", "--max-num-batched-tokens=48"]
    flags.append("--async-scheduling")  # As on a GPU.
    with Server(folder, *flags) as server, ThreadPoolExecutor(CLIENTS) as clients:
        for _ in range(ROUNDS):
            cases = [new_case(rng) for _ in range(REQUESTS // ROUNDS)]
            outcomes = list(clients.map(lambda case: outcome_of(server, case), cases))
            for case, outcome in zip(cases, outcomes, strict=True):
                assert outcome == expected_of(llm, case), case
            eventually(server.is_idle)
            memory.append(server.metric("process_resident_memory_bytes"))

        counts = {
            "preemptions": server.metric("num_preemptions_total"),
            "cached tokens": server.metric("prefix_cache_hits_total"),
            "aborted completions": server.metric("completions_total", finish_reason="abort"),
            "refusals": server.metric("http_responses_total", status="400"),
        }
        print(counts, "resident MiB:", [round(size / 2**20, 1) for size in memory])
        assert all(counts.values()), counts
        assert memory[-1] - memory[1] < MOST_GROWTH
        # Every page is free again: one request can take them all.
        usage = server.complete([1] * 200, max_tokens=57, extra_body={"ignore_eos": True}).usage
        assert usage.total_tokens == 16 * 16 + 1
