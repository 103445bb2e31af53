"""Scripts written for vLLM's offline interface."""

import dataclasses
import json

import pytest
from checkpoints import EOS, edit_json, greedy, random_model, save, save_reciter

from fulmen.compat.vllm import LLM, EngineArgs, SamplingParams, TokensPrompt
from fulmen.compat.vllm.sampling_params import StructuredOutputsParams
from fulmen.compat.vllm.utils.argparse_utils import FlexibleArgumentParser

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save(random_model("llama"), tmp_path_factory.mktemp("model"))
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    options = {"trust_remote_code": True, "swap_space": 4, "quantization": None, "device": "cpu"}
    options |= {"scheduling_policy": "priority", "data_parallel_size": 1}
    (template := folder / "own.jinja").write_text(TEMPLATE)
    return LLM(model=str(folder), chat_template=str(template), reproducible=True, **options)


def test_each_prompt_gets_a_request_output_with_its_completions(llm):
    params = SamplingParams(n=2, logprobs=2, prompt_logprobs=1, ignore_eos=True)
    params.spaces_between_special_tokens = False
    prompts = ["Hi", {"prompt": "Ho"}, TokensPrompt(prompt_token_ids=[1, 2])]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert [output.prompt for output in outputs] == ["Hi", "Ho", None]
    assert len({output.request_id for output in outputs}) == 3
    assert outputs[2].prompt_logprobs[0] is None
    assert next(iter(outputs[2].prompt_logprobs[1])) == 2
    first, second = outputs[0].outputs
    assert (second.index, len(second.token_ids), second.finish_reason) == (1, 16, "length")
    assert first.token_ids != second.token_ids  # Its own top_k counts, and not the model's.
    chosen = [each[token] for token, each in zip(first.token_ids, first.logprobs, strict=True)]
    assert first.cumulative_logprob == sum(each.logprob for each in chosen)
    assert {each.rank for each in first.logprobs[0].values()} - {None} == {1, 2}


def test_without_params_it_follows_the_model_and_the_seed_is_0(llm, folder):
    (expected,) = llm.engine.generate("Hi", greedy(16, ignore_eos=False))
    assert llm.generate("Hi")[0].outputs[0].text == expected.text
    runs = [LLM(folder, device="cpu", generation_config="vllm").generate("Hi") for _ in range(2)]
    assert runs[0] == runs[1]
    assert runs[0][0].outputs[0].text != expected.text


def test_a_script_takes_the_engine_s_flags_beside_its_own(folder):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(folder))
    parser.add_argument("--own")
    words = "--device cpu --max_model_len 0.1k --override-generation-config.top_k 9 --swap-space 4"
    args = parser.parse_args(words.split())
    engine_args = EngineArgs.from_cli_args(args)
    del args.own
    assert vars(args) == dataclasses.asdict(engine_args)
    first, second = LLM(**vars(args)), LLM.from_engine_args(engine_args)
    assert (first.engine.info.max_model_len, first.get_default_sampling_params().top_k) == (100, 9)
    assert first.generate("Hi") == second.generate("Hi")


def test_chat_gives_the_rendered_prompt_and_takes_a_template(llm):
    messages = [{"role": "user", "content": "Hi"}]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json={"const": [1]}))
    outputs = llm.chat([messages, messages], params)
    assert [(x.prompt, json.loads(x.outputs[0].text)) for x in outputs] == [("user:Hi;", [1])] * 2
    assert llm.chat(messages, chat_template="{{ messages[0].content }}!")[0].prompt == "Hi!"
    assert llm.get_tokenizer().eos_token_id == EOS


def test_the_stop_reason_is_none_at_the_end_token(tmp_path):
    llm = LLM(save_reciter(tmp_path, "abc"), device="cpu")
    stops = [{}, {"stop": ["c"]}, {"stop_token_ids": [98]}]
    outputs = llm.generate([[1]] * 3, [SamplingParams(temperature=0, **stop) for stop in stops])
    assert [output.outputs[0].stop_reason for output in outputs] == [None, "c", 98]


def test_what_it_lacks_is_refused_by_name(llm, folder):
    with pytest.raises(ValueError, match="pipeline_parallel_size is not supported"):
        LLM(folder, pipeline_parallel_size=2)
    with pytest.raises(ValueError, match="multi_modal_data is not supported"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}})
