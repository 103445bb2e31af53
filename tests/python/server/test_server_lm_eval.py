"""lm-eval gets the same scores through the server as from transformers."""

import json

import pytest
from checkpoints import edit_json
from servers import Server, save_chat_model

lm_eval = pytest.importorskip("lm_eval", reason="needs pip install 'lm-eval[api,hf]'")

WORDS = ["fox", "naïve", "river", "你好", "seven", "glass", "owl", "tea"]
DOCUMENTS = [
    {"question": f"What follows {word}?", "choices": (WORDS * 2)[i + 1 : i + 4], "answer": i % 3}
    for i, word in enumerate(WORDS)
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.mark.heavy
def test_the_completions_backend_agrees_with_the_transformers_backend(tmp_path):
    folder = save_chat_model(tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    data = tmp_path / "documents.jsonl"
    data.write_text("\n".join(map(json.dumps, DOCUMENTS)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
    }

    def evaluate(backend, **arguments):
        tasks = [{"task": name, **shared, **task} for name, task in TASKS.items()]
        arguments |= {"add_bos_token": True, "max_length": 256}
        result = lm_eval.simple_evaluate(
            backend, arguments, tasks, batch_size=4, device="cpu", bootstrap_iters=0
        )
        answers = {name: [s["filtered_resps"] for s in result["samples"][name]] for name in TASKS}
        scores = [pair for document in answers["choose"] for pair in document]
        return result["results"]["choose"]["acc,none"], scores, answers["write"]

    accuracy, scores, texts = evaluate("hf", pretrained=str(folder), dtype="float32")
    with Server(folder) as server:
        url = f"{server.url}/v1/completions"
        ours = evaluate("local-completions", model="tiny", base_url=url, tokenizer=str(folder))
    assert (ours[0], ours[2]) == (accuracy, texts)
    assert [score for score, _ in ours[1]] == pytest.approx([s for s, _ in scores], abs=1e-3)
    assert [greedy for _, greedy in ours[1]] == [greedy for _, greedy in scores]
    assert len(scores) == 3 * len(DOCUMENTS)
