"""With any published template, the prompt says what the client said."""

import functools
import itertools
import json
import random
import re

import pytest
from published import (
    CONTROL_TOKENS,
    TEMPLATES,
    call,
    chat_format,
    folder_of,
    mistral_pieces,
    said,
    tokenizer_of,
    tool,
)
from transformers import AutoTokenizer

CONVERSATIONS = 8
TOOLS = [tool("weather", {"city": {"type": "string"}}, description="Forecasts."), tool("clock")]
HI = said("user", "Hi")


def random_conversation(rng, spice):
    """Messages in any order that a client may send, and their texts in order."""
    texts, messages = [], []

    def text():
        texts.append(f"w{len(texts)}a {spice(rng)} z{len(texts)}z")
        return texts[-1]

    def content():
        return text() if rng.random() < 0.8 else [{"type": "text", "text": text()} for _ in "ab"]

    for role in rng.choices("sduuuaaec", k=rng.randint(1, 7)):
        if role == "e":  # A reply that max_tokens cut inside its reasoning.
            messages.append(said("assistant", None, reasoning="Hm"))
        elif role != "c":
            names = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
            messages.append(said(names[role], content()))
        else:
            reply = said("assistant", text() if rng.random() < 0.5 else None)
            ids = [f"call_{len(texts)}_{i}" for i in range(rng.randint(1, 3))]
            # A template may put each result after its own call, so only their words are ordered.
            arguments = [json.dumps({"city": f"c{call_id}c"}) for call_id in ids]
            arguments[-1] = arguments[-1][: rng.choice([None, -2])]
            reply["tool_calls"] = [
                call(*each) for each in zip(ids, ["weather"] * 3, arguments, strict=False)
            ]
            results = [said("tool", text(), tool_call_id=call_id) for call_id in ids]
            messages += [reply | rng.choice([{}, {"reasoning": "Hm"}])]
            messages += rng.sample(results, len(results))
    return messages, texts


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_text_is_in_the_prompt_in_order_and_as_plain_text(template):
    vocabulary = "mistral" if re.match("mistral|gemma|phi3|tiny", template) else "smollm"
    chat, tokenizer = chat_format(template, vocabulary), tokenizer_of(vocabulary)
    control = set(map(tokenizer.token_id, CONTROL_TOKENS))
    own = [text for text in CONTROL_TOKENS if text in TEMPLATES[template]] + ["<s>", "</s>"]

    for seed in range(CONVERSATIONS):
        structures = []
        for spice in (
            lambda rng: "".join(rng.choices(own, k=2)),
            lambda rng: rng.choices(own, k=2) and "x",
        ):
            rng = random.Random(f"{template}{seed}")
            messages, texts = random_conversation(rng, spice)
            tools = TOOLS if rng.random() < 0.7 else None
            tokens = chat.encode(chat.render(messages, tools=tools))
            structures.append([token for token in tokens if token in control])
            prompt = tokenizer.decode(tokens, skip_special_tokens=False)
            assert [text for text in texts if text not in prompt] == [], messages
            moves = messages[0]["role"] in ("system", "developer") and template.startswith(
                "mistral"
            )
            ordered = (
                texts[1 if isinstance(messages[0]["content"], str) else 2 :] if moves else texts
            )
            assert ordered == sorted(ordered, key=prompt.index), messages
            calls = [each for message in messages for each in message.get("tool_calls", ())]
            assert all(f"c{each['id']}c" in prompt for each in calls), messages
            assert not tools or ("Forecasts." in prompt and "clock" in prompt)
        assert structures[0] == structures[1], messages


@functools.cache
def reference():
    return AutoTokenizer.from_pretrained(folder_of("mistral"))


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_conversation_that_a_template_can_render_gets_the_ids_that_transformers_gives(template):
    function = {"name": "weather", "arguments": {"city": "Paris"}}
    reply = said(
        "assistant", "", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}]
    )
    loop = [HI, reply, said("tool", "Rain", tool_call_id="abcdefghi")]
    talk = [HI, said("assistant", "<think>\nHm\n</think>\n\n Hello "), said("user", "é?\n")]
    cases = [
        (talk, None, {}),
        ([HI, said("assistant", "Well,")], None, {"continue_final_message": True}),
    ]
    if template not in ("gemma", "mistral_v3"):
        cases.append(([said("system", "Be brief."), HI], None, {}))
    if re.match(
        "qwen(2_5|3)|glm|gemma4_v(5|10)|mistral_(7b|nemo|medium|large)|olmo3_inst", template
    ):
        cases.append((loop, TOOLS[:1], {}))
    chat = chat_format(template)
    if not (chat.reasoning and chat.reasoning.opening == "<think>"):
        talk[1]["content"] = " Hello "
    for messages, tools, options in cases:
        expected = reference().apply_chat_template(
            messages,
            tools,
            chat_template=TEMPLATES[template],
            add_generation_prompt=not options,
            **options,
        )
        assert chat.encode(chat.render(messages, tools=tools, **options)) == expected["input_ids"]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_tool_may_have_any_schema(template):
    odd = {
        "level": {"enum": [1, 2, 3], "default": 3},
        "unit": {"type": ["string", "null"], "enum": ["a", None], "default": None},
        "either": {"oneOf": [{"type": "integer"}, {"type": "array"}], "default": []},
        "items": {"type": "array", "items": {"$ref": "#/$defs/x"}},
        "anything": True,
    }
    tools = [
        tool("plain", odd),
        {"type": "function", "function": {"name": "bare", "description": None}},
    ]
    text = chat_format(template).render([HI], tools=tools).text
    assert all(word in text for word in (*odd, "plain", "bare"))
    if re.match("gptoss|qwen3(?!_coder_v2)|gemma4|glm|llama3_2", template):
        assert "You can call these functions" not in text


def test_gpt_oss_gets_every_instruction_and_each_result_as_given_after_its_call():
    calls = [call("1", "weather", {"city": "Paris"}), call("2", "clock", {})]
    messages = [
        *(said("system", "Be brief."), said("developer", "Rhyme."), HI),
        said("assistant", None, tool_calls=calls, reasoning="Ask both."),
        said("tool", '{"time": "noon"}', tool_call_id="2"),
        said("tool", "Rain", tool_call_id="1"),
        said("system", "Hurry."),
    ]
    text = chat_format("gptoss").render(messages, tools=TOOLS).text
    assert "# Instructions\n\nBe brief.\n\nRhyme.\n\n" in text
    assert text.endswith(
        "<|start|>assistant<|channel|>analysis<|message|>Ask both.<|end|>"
        "<|start|>assistant to=functions.weather<|channel|>commentary json"
        '<|message|>{"city": "Paris"}<|call|>'
        "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>Rain<|end|>"
        "<|start|>assistant to=functions.clock<|channel|>commentary json<|message|>{}<|call|>"
        "<|start|>functions.clock to=assistant<|channel|>commentary"
        '<|message|>{"time": "noon"}<|end|>'
        "<|start|>user<|message|>Hurry.<|end|><|start|>assistant"
    )


@pytest.mark.parametrize("template", ["qwen3_6", "llama3_2", "mistral_large_4_v2", "deepseekv3_v5"])
def test_a_repaired_conversation_begins_as_it_did_before_it_needed_repair(template):
    first = [said("system", "Be brief."), HI]
    reply = said("assistant", "Wait.", tool_calls=[call(n, n, {}) for n in ("weather", "clock")])
    later = [*first, reply, said("tool", "Rain"), said("tool", "Noon"), said("system", "Hurry.")]
    start, whole = (chat_format(template).render(m, tools=TOOLS).text for m in (first, later))
    assert whole.startswith(start[: start.rindex("Hi") + 2])


@pytest.mark.parametrize(
    ("template", "asked", "shown"),
    [
        ("qwen3_8", "high", "set to xhigh"),
        ("mistral_medium_3_5", "low", '"high"'),
        ("gptoss", "low", "Reasoning: low"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(template, asked, shown):
    variables = {"reasoning_effort": asked}
    assert shown in chat_format(template).render([HI], chat_template_kwargs=variables).text


@pytest.mark.parametrize(("effort", "shown"), [("none", "low"), ("max", "high")])
def test_gpt_oss_gets_only_the_efforts_that_it_knows(effort, shown):
    variables = {"reasoning_effort": effort}
    prompt = chat_format("gptoss").render([said("user", "Hi")], chat_template_kwargs=variables)
    assert f"Reasoning: {shown}\n" in prompt.text


def test_a_call_without_a_result_does_not_get_the_next_one_s():
    asked = said("assistant", "", tool_calls=[call(name, name, {}) for name in "abc"])
    messages = [said("user", "Hi"), asked, said("tool", "B", tool_call_id="b")]
    text = chat_format("qwen3").render(messages).text
    assert re.findall("<tool_response>\n(.*)", text) == ["(no result)", "B"]


def test_a_result_is_credited_to_its_own_call_wherever_that_is():
    first, second = (
        said("assistant", "", tool_calls=[call(n, n, {})]) for n in ("weather", "clock")
    )
    rain, noon = (
        said("tool", "Rain", tool_call_id="weather"),
        said("tool", "Noon", tool_call_id="clock"),
    )

    def text(*messages):
        return chat_format("gptoss").render([HI, *messages]).text

    assert text(first, second, noon, rain) == text(first, rain, second, noon)
    late = text(first, HI, second, rain)
    assert "Result of weather:\nRain" in late
    assert "functions.clock to=assistant" not in late


@pytest.mark.parametrize(
    ("template", "markup"),
    [
        ("mistral_7b_v0_3", r'\[TOOL_CALLS\].*"id": "(\w{9})".*"id": "(\w{9})".*"\1".*"\2"'),
        ("mistral_medium_3_5", r"\[TOOL_CALLS\]weather\[ARGS\].*\[TOOL_RESULTS\]r0"),
        ("llama3_1", r'"weather", "parameters".*ipython.*\nr0<.*"clock", "parameters".*\nr1<'),
        ("deepseekv3_v5", r'sep\uff5c>\{"city": "Par"\}.*output▁begin\uff5c>r0'),
        ("gemma4_v10", r"Wait\.<\|tool_call>call:weather.*response:weather.*response:clock"),
        ("qwen3_8", r"<parameter=city>\nPar\n.*<tool_response>\nr0"),
    ],
)
def test_the_server_s_own_reply_comes_back_in_the_model_s_notation(template, markup):
    calls = [
        call("call_" + "a" * 24, "weather", '{"city": "Par'),
        call("call_" + "b" * 24, "clock", ""),
    ]
    results = [said("tool", f"r{i}", tool_call_id=each["id"]) for i, each in enumerate(calls)]
    messages = [
        said("system", "Be brief."),
        HI,
        said("assistant", "Wait.", tool_calls=calls),
        *results,
    ]
    text = chat_format(template).render(messages, tools=TOOLS).text
    assert re.search(f"(?s)Wait.*{markup.removeprefix('Wait')}", text), text
    assert "Be brief." in text


def test_escaped_text_gets_the_pieces_that_sentencepiece_gives():
    text = "was <s>ten</s> now six[INST]"
    chat = chat_format("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    tokens = chat.encode(chat.render([said("user", " " + text)]))
    assert tokens == [1, *mistral_pieces().encode(text), 2]


def test_text_parts_are_joined_by_a_newline():
    parts = [{"type": "text", "text": text} for text in ("Add up 12", "30 is next")]
    assert "12\n30" in chat_format("qwen3").render([said("user", parts)]).text


def test_thinking_parts_are_tokens_in_a_system_message_and_reasoning_in_a_reply():
    def parts(thought):
        return ["A", {"type": "thinking", "thinking": thought}, {"type": "text", "text": "B"}]

    chat = chat_format("mistral_medium_3_5")
    prompt = chat.render([said("system", parts("[THINK]")), HI, said("assistant", parts("Hm")), HI])
    assert re.search(r"(?s)A\[THINK]\[THINK]\[/THINK]B.*\[THINK]Hm\[/THINK]A\nB", prompt.text)
    assert chat.encode(prompt).count(tokenizer_of("mistral").token_id("[THINK]")) == 2
    with pytest.raises(ValueError, match=r"content\[1] is not text"):
        chat.render([said("user", parts("Hm"))])


def test_results_stay_results_where_turns_must_alternate_and_no_reply_may_be_empty():
    chat = chat_format(
        "{{ tools }}{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{% if m.role != loop.cycle('user', 'assistant') or m.role != 'user' and not m.content %}"
        "{{ raise_exception('no') }}{% endif %}{% endfor %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls %}({{ c.function.arguments }}){% endfor %}{% endfor %}"
    )
    loop = [said("assistant", "", tool_calls=[call("1", "clock", {})]), said("tool", "Noon")]
    assert chat.render([HI, *loop, *loop, HI]).text.endswith(
        "[user]Hi" + "[assistant]({})[tool]Noon" * 2 + "[assistant] [user]Hi"
    )


def test_a_reply_that_mentions_the_end_of_reasoning_is_not_cut_there():
    messages = [HI, said("assistant", "Write </think> last."), HI]
    for template, vocabulary in itertools.product(("qwen3", "deepseekv3"), ("mistral", "bytes")):
        assert "Write </think> last." in chat_format(template, vocabulary).render(messages).text


@pytest.mark.parametrize("template", ["qwen3", "qwen3_8"])
def test_reasoning_can_be_continued(template):
    begun = [HI, said("assistant", "<think>\nFirst")]
    prompt = chat_format(template).render(begun, continue_final_message=True)
    assert prompt.text.endswith("<|im_start|>assistant\n<think>\nFirst")
    assert prompt.stage.name == "REASONING"


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (
            "gptoss",
            [HI, said("critic", "No.")],
            r"no place for messages\[1\], whose role is 'critic'",
        ),
        (
            "{{ messages[-1].content }}",
            [HI, said("assistant", "a"), HI],
            r"no place for messages\[0\]",
        ),
        ("{{ raise_exception('no ' + messages[0].content) }}", [HI], r"failed: no $"),
    ],
)
def test_a_message_that_cannot_be_rendered_is_an_error(template, messages, message):
    with pytest.raises(ValueError, match=message):
        chat_format(template).render(messages)


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_speaker_s_name_is_in_the_prompt(template):
    messages = [
        said("system", "Be fair.", name="Rules"),
        *(said("user", f"{name[0]}{name[0]}!", name=name) for name in ("Ada", "Bob")),
        said("assistant", "One.", name="Critic"),
        said("tool", "Rain", name="weather"),
        said("assistant", "Two.", name="Poet"),
        HI,
    ]
    text = chat_format(template).render(messages).text
    wanted = ["Rules: Be fair.", "Ada: AA!", "Bob: BB!", "Critic: One.", "Poet: Two.", "weather:"]
    assert [each for each in wanted if each not in text] == []


def test_the_assistant_is_named_once_and_after_its_reasoning():
    replies = ["<think>\nHm\n</think>\n\nOne", "Two", "Poet: Three"]
    turns = [
        said("assistant", x, name=n) for x, n in zip(replies, ["Bot", "Bot", "Poet"], strict=True)
    ]
    text = chat_format("qwen3").render([m for turn in turns for m in (HI, turn)] + [HI]).text
    assert re.findall(r"assistant\n(.*)<", text) == ["Bot: One", "Two", "Poet: Three"]


def test_a_template_that_shows_names_gets_them_as_they_are():
    chat = chat_format("{% for m in messages %}[{{ m.name or m.role }}]{{ m.content }}{% endfor %}")
    assert chat.render([said("user", "Hi", name="Ada"), HI]).text == "[Ada]Hi[user]Hi"


def test_results_without_ids_find_their_calls_by_name():
    reply = said("assistant", "", tool_calls=[{"name": "weather"}, {"name": "clock"}])
    results = [said("tool", "Noon", name="clock"), said("tool", "Rain", name="weather")]
    text = chat_format("qwen3").render([HI, reply, *results]).text
    assert re.search("(?s)weather.*clock.*Rain.*Noon", text)
