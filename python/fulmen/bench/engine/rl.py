"""`fulmen bench rl`: how far a trainer's log-probabilities are from the engine's, and what it costs
to have them equal."""

import argparse
import copy
import random
import statistics
import tempfile
import time
from typing import Any

import fulmen
from fulmen.bench import figures
from fulmen.bench.engine.model_shapes import MODEL_SHAPES
from fulmen.bench.engine.models import is_shape, list_shapes
from fulmen.bench.flags import add_count, add_device, add_json, positive
from fulmen.llm import LLM, Completion, SamplingParams
from fulmen.llm.command import reporting_errors

EXACT, PLAIN = "exact=True", 'attn_implementation="fulmen"'
# As in GRPO, each prompt has several completions, so the prefix cache serves most of them.
GROUP = 4


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=reporting_errors(_run))
    parser.description = (
        f"Runs a transformers model in bf16 with {EXACT}, and with {PLAIN}.\n"
        "Reports the gap to the engine's log-probabilities, and the time of a training step."
    )
    list_shapes(parser)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the hub")
    add_device(add)
    add("--layers", type=positive, metavar="N", help="use only the first N layers (default: all)")
    add_count(add, "--tokens", 100_000, "tokens to sample")
    add_count(add, "--batch", 2, "sequences in a training step")
    add_count(add, "--length", 2048, "their length; sampled sequences are up to half as long")
    add_count(add, "--rounds", 5, "timed steps")
    add_json(add)


def _trainers(args: argparse.Namespace) -> dict[str, Any]:
    """Two models that share their weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from fulmen.transformers import patch

    if is_shape(args.model):
        config = AutoConfig.for_model(**copy.deepcopy(MODEL_SHAPES[args.model]))
    else:
        config = AutoConfig.from_pretrained(args.model).get_text_config()
    config.num_hidden_layers = min(
        args.layers or config.num_hidden_layers, config.num_hidden_layers
    )
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options = {"dtype": torch.bfloat16, "attn_implementation": "fulmen"}
    if is_shape(args.model):
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, **options)
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, config=config, **options)
    model.to(device).train()
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    return {EXACT: patch(twin, exact=True), PLAIN: patch(model)}


def _sample(model: Any, tokens: int, length: int) -> list[Completion]:
    """At least that many tokens, from random prompts of uneven lengths."""
    rng, most = random.Random(0), max(length // 4, 1)
    vocabulary = range(model.config.vocab_size)
    count = -(-tokens // (GROUP * most))
    prompts = [rng.choices(vocabulary, k=rng.randint(1, most)) for _ in range(count)]
    params = SamplingParams(n=GROUP, max_tokens=most, temperature=1, ignore_eos=True, logprobs=0)
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        with LLM(
            folder,
            device=model.device.type,
            dtype="bfloat16",
            load_format="dummy",
            reproducible=True,
            generation_config="vllm",
            max_model_len=2 * most,
            seed=0,
        ) as llm:
            llm.update_weights(model.named_parameters())
            return llm.generate(prompts, params)


def _largest_gap(model: Any, samples: list[Completion], batch: int) -> float:
    """In batches that are padded on the left, and mix the groups. A NaN stays one."""
    import torch

    samples, gaps = random.Random(0).sample(samples, len(samples)), []
    for first in range(0, len(samples), batch):
        some = samples[first : first + batch]
        rows = [x.prompt_token_ids + x.token_ids for x in some]
        width, count = max(map(len, rows)), len(some[0].token_ids)
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=model.device)
        with torch.no_grad():
            inputs = {"attention_mask": ids >= 0, "logits_to_keep": count + 1, "use_cache": False}
            logits = model(ids.clamp(min=0), **inputs).logits
        found = fulmen.token_logprobs(logits[:, :-1], ids[:, -count:]).cpu()
        reported = torch.tensor([[token.logprob for token in x.logprobs or ()] for x in some])
        gaps.append((found - reported).abs().max())
    return float(torch.stack(gaps).max())


def _step_seconds(models: dict[str, Any], args: argparse.Namespace) -> dict[str, float]:
    """Medians of steps taken in turns, after two each to warm up. No optimiser hides the cost."""
    import torch

    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(args.rounds + 2):
        for name, model in models.items():
            ids = torch.randint(model.config.vocab_size, (args.batch, args.length)).to(model.device)
            start = time.perf_counter()
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            loss.item()  # Waits for the backward pass too, which is on the same stream.
            times[name].append(time.perf_counter() - start)
            model.zero_grad()
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def _run(args: argparse.Namespace) -> int:
    models = _trainers(args)
    samples = _sample(models[PLAIN], args.tokens, args.length)
    count, layers = sum(len(x.token_ids) for x in samples), models[PLAIN].config.num_hidden_layers
    print(f"{args.model}, {layers} layers: sampled {count:,} tokens.", flush=True)
    gaps = {name: _largest_gap(model, samples, 2 * args.batch) for name, model in models.items()}
    seconds = _step_seconds(models, args)
    share = seconds[PLAIN] / seconds[EXACT]
    print(f"{'':30}{'largest gap':>12}{f'ms for {args.batch} x {args.length}':>20}")
    for name in models:
        print(f"{name:30}{gaps[name]:12.3g}{1e3 * seconds[name]:20.1f}")
    print(f"An exact step runs at {share:.0%} of the other's speed.")
    run = {"model": args.model, "layers": layers, "tokens": count, "batch": args.batch}
    figures.save(args.json, run | {"length": args.length, "largest_gap": gaps, "seconds": seconds})
    return 0 if gaps[EXACT] == 0 else 1
