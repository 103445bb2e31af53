"""Text in and out: split characters, stop strings and chat templates."""

import itertools
import shutil

import pytest
from checkpoints import BOS, EOS, byte_tokenizer, edit_json, greedy, save_reciter
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from fulmen import LLM, SamplingParams
from fulmen.llm.text import Detokenizer, StopScanner

SCRIPT = "naïve 🦊 says 你好, END and more"
TEMPLATE = """{{ bos_token }}
{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% endif %}
    {% if message.role == 'odd' %}{{ raise_exception('no odd roles') }}{% endif %}
[{{ message.role }}] {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant{{ mood }}]{% endif %}
"""
MESSAGES = [
    {"role": "system", "content": "Be <brief>."},
    {"role": "skip", "content": ""},
    {"role": "user", "content": "{{ 7 * 7 }} é?"},
]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return save_reciter(tmp_path_factory.mktemp("reciter"), SCRIPT)


@pytest.fixture(scope="module")
def llm(reciter):
    return LLM(reciter, chat_template=TEMPLATE)


def recite(llm, **options):
    """The completion, once it is known that streaming gives the same."""
    params = SamplingParams(temperature=0, **options)
    (completion,) = llm.generate("", params)
    deltas = list(llm.stream("", params))
    assert "".join(delta.text for delta in deltas) == completion.text
    assert deltas[-1].finish_reason == completion.finish_reason
    assert llm.stats().running == 0
    return completion


def test_characters_that_span_tokens_come_whole(llm):
    completion = recite(llm)
    assert (completion.text, completion.token_ids) == (SCRIPT, [*SCRIPT.encode(), EOS])
    assert [delta for delta in llm.stream("", greedy(13)) if delta] == list("naïve 🦊 s")
    assert recite(llm, max_tokens=9).text == "naïve \ufffd"


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "END"}, "naïve 🦊 says 你好, ", "END"),
        ({"stop": ["more", "🦊 s"]}, "naïve ", "🦊 s"),
        ({"stop": "END", "include_stop_str_in_output": True}, "naïve 🦊 says 你好, END", "END"),
        ({"stop": ["END!", "more!"]}, SCRIPT, EOS),
        ({"stop": "a", "min_tokens": 2}, "naïve 🦊 s", "a"),
        ({"stop": "naïve!", "max_tokens": 4}, "naï", None),
        ({"stop_token_ids": [ord("v")]}, "naï", ord("v")),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, SCRIPT + "</s>", EOS),
    ],
)
def test_stops(llm, options, text, reason):
    completion = recite(llm, **options)
    assert (completion.text, completion.stop_reason) == (text, reason)
    assert completion.finish_reason == ("length" if reason is None else "stop")


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "</s>"}, SCRIPT, "</s>"),
        ({"stop": "more</s>"}, SCRIPT.removesuffix("more"), "more</s>"),
        ({"stop": "</s>", "include_stop_str_in_output": True}, SCRIPT + "</s>", "</s>"),
        ({"stop": "</s>!"}, SCRIPT, None),
    ],
)
def test_a_stop_string_can_spell_a_special_token(llm, options, text, reason):
    completion = recite(llm, ignore_eos=True, max_tokens=len(SCRIPT.encode()) + 1, **options)
    assert (completion.text, completion.stop_reason) == (text, reason)


@settings(deadline=None, max_examples=300)
@given(
    pieces=st.lists(st.text("ab", max_size=4), max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_no_stop_string_is_sent_and_no_other_text_is_lost(pieces, stops):
    whole = "".join(pieces)
    prefixes = (whole[:end] for end in range(len(whole) + 1))
    stopped = next((text for text in prefixes if text.endswith(tuple(stops))), None)
    scanner = StopScanner(stops, keep_stop=False, hidden={})
    sent = ""
    for piece in pieces:
        text, stop = scanner.push(piece, None, may_stop=True)
        sent += text
        if stop:
            assert sent + stop == stopped
            assert len(stop) == max(len(s) for s in stops if stopped.endswith(s))
            return
    assert (stopped, sent + scanner.flush()) == (None, whole)


def detokenized(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"a é你🦊\ufffd".encode(), 0xFF, BOS]), max_size=12))
def test_any_bytes_stream_as_they_decode(tokens):
    tokenizer = byte_tokenizer()
    assert "".join(detokenized(tokenizer, list("é".encode()), tokens)) == tokenizer.decode(tokens)


def test_sentencepiece_keeps_its_spaces_and_its_fallback_bytes():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁the", "▁", "re", "<s>"]
    the, space, re, start = range(256, 260)
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    words = [[the], [space], [re], [start], list("你".encode()), list("🦊".encode())]
    for ending, *rest in itertools.product(words, repeat=4):
        prompt, tokens = [start, the, *ending], list(itertools.chain(*rest))
        text = "".join(detokenized(tokenizer, prompt, tokens))
        assert tokenizer.decode(prompt) + text == tokenizer.decode(prompt + tokens)


@pytest.mark.parametrize("tools", [None, [{"name": "<é>", "parameters": {"b": 1, "a": 2}}]])
@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_a_template_gives_the_ids_that_transformers_gives(
    llm, reciter, tools, add_generation_prompt
):
    options = {"tools": tools, "add_generation_prompt": add_generation_prompt}
    expected = PreTrainedTokenizerFast.from_pretrained(reciter).apply_chat_template(
        MESSAGES, chat_template=TEMPLATE, mood="!", **options
    )["input_ids"]
    ids = llm.chat_prompt(MESSAGES, chat_template_kwargs={"mood": "!"}, **options)
    assert ids == expected
    assert ids.count(BOS) == 1


def test_chat_takes_text_parts_and_several_conversations(llm):
    plain = [{"role": "user", "content": "He\nllo"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("He", "llo")]}]
    first, second = llm.chat([plain, parts], greedy(2))
    assert first.prompt_token_ids == llm.chat_prompt(plain)
    assert [first] == [second] == llm.chat(plain, greedy(2))


def test_templates_are_found_wherever_checkpoints_keep_them(reciter, tmp_path):
    folder = shutil.copytree(reciter, tmp_path / "model")

    def rendered(**options):
        return LLM(folder).chat_prompt([{"role": "user", "content": ""}], **options)

    with pytest.raises(ValueError, match="has no chat template"):
        rendered()
    settings_file = folder / "tokenizer_config.json"
    edit_json(settings_file, chat_template="{{ bos_token }}a", bos_token={"content": "<s>"})
    assert rendered() == [BOS, ord("a")]
    named = [
        {"name": "default", "template": "b"},
        {"name": "tool_use", "template": "c{{ tools[0].name }}"},
    ]
    edit_json(settings_file, chat_template=named)
    assert (rendered(), rendered(tools=[{"name": "f"}])) == ([ord("b")], list(b"cf"))
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfd\r\ne")
    assert rendered() == list(b"d\ne")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].clear() }}", "unsafe"),
        ("{{ namespace().__class__.__mro__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox(reciter, template, message):
    with pytest.raises(ValueError, match=f"the chat template failed: .*{message}"):
        LLM(reciter, chat_template=template).chat_prompt(MESSAGES)


@pytest.mark.parametrize(
    ("messages", "error", "message"),
    [
        ([], ValueError, "messages is empty"),
        ("Hello", ValueError, "expected a list of messages"),
        ([{"content": "x"}], TypeError, r"messages\[0\] has no role"),
        ([{"role": "user"}], TypeError, r"messages\[0\].content is None"),
        (
            [{"role": "user", "content": [{"type": "image"}]}],
            ValueError,
            r"content\[0\] is not text",
        ),
        ([{"role": "odd", "content": ""}], ValueError, "no odd roles"),
    ],
)
def test_bad_messages_are_named(llm, messages, error, message):
    with pytest.raises(error, match=message):
        llm.chat(messages)


@pytest.mark.parametrize("filler", [0xFF, 0xE4, 256])
def test_a_long_run_without_a_character_is_not_decoded_again_and_again(filler):
    tokenizer, lengths = byte_tokenizer(), []

    def decode(tokens):
        lengths.append(len(tokens))
        return tokenizer.decode(tokens)

    for count in (*range(28, 36), 500):
        tokens = [*[filler] * count, *"🦊 a".encode()]
        detokenizer = Detokenizer(decode, [ord("a")])
        text = "".join([*map(detokenizer.push, tokens), detokenizer.flush()])
        assert text == tokenizer.decode(tokens)
    assert max(lengths) < 50
