"""Trains a CodeGen-shaped model with each attention implementation, and compares them.

    python examples/finetune_codegen.py                  # On a GPU: 16 heads of 256, 8k context.
    python examples/finetune_codegen.py --device cpu --heads 4 --layers 1 --context 512

Every run starts from the same random weights and reads the same text: Fulmen's Python source, with
a token for each byte. The only line that Fulmen needs is `fulmen.transformers.patch(model)`.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, CodeGenConfig, CodeGenForCausalLM

import fulmen.transformers

HEAD_DIM = 256


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    """The median, without the first step."""
    activation_bytes: int


def build(implementation: str, settings: argparse.Namespace) -> Any:
    config = CodeGenConfig(
        vocab_size=256,
        n_positions=settings.context,
        n_embd=settings.heads * HEAD_DIM,
        n_head=settings.heads,
        n_layer=settings.layers,
        rotary_dim=64,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    stock = "eager" if implementation == "fulmen" else implementation
    dtype = torch.float32 if settings.device == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    with torch.device(settings.device):
        model = AutoModelForCausalLM.from_config(config, attn_implementation=stock, dtype=dtype)
    if implementation == "fulmen":
        fulmen.transformers.patch(model)
    return model.train()


def batches(settings: argparse.Namespace) -> Tensor:
    """[steps, 1, context]."""
    files = sorted(Path(fulmen.__file__).parent.rglob("*.py"))
    text = torch.tensor(list(b"".join(file.read_bytes() for file in files)))
    places = torch.arange(settings.steps * settings.context) % len(text)
    return text[places].view(settings.steps, 1, -1).to(settings.device)


def activation_bytes(model: Any, tokens: Tensor) -> int:
    """What a forward pass keeps for the backward pass, less the weights."""
    sizes = {}

    def record(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        model(tokens, labels=tokens)
    for weight in model.parameters():
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def train(implementation: str, settings: argparse.Namespace) -> Run:
    model, data = build(implementation, settings), batches(settings)
    activations = activation_bytes(model, data[0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.learning_rate, fused=True)
    losses, seconds = [], []
    for tokens in data:
        start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # Waits for the whole step.
        seconds.append(time.perf_counter() - start)
    return Run(losses, statistics.median(seconds[1:]), activations)


def report(runs: dict[str, Run]) -> None:
    def row(label: str, values: list[float]) -> None:
        print(f"{label:<18}" + "".join(f"{value:12.4f}" for value in values))

    print(" " * 18 + "".join(f"{name:>12}" for name in runs))
    for step, losses in enumerate(zip(*(run.losses for run in runs.values()), strict=True), 1):
        row(f"loss {step}", list(losses))
    row("step, s", [run.step_seconds for run in runs.values()])
    row("activations, GiB", [run.activation_bytes / 2**30 for run in runs.values()])


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--heads", type=int, default=16, help="of 256 dims each; a multiple of 4")
    parser.add_argument("--layers", type=int, default=7, help="eager attention fits 7 in 80 GB")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    settings = parser.parse_args(arguments)
    if settings.heads < 4 or settings.heads % 4:
        parser.error("CodeGen needs --heads to be a multiple of 4")
    if settings.layers < 1 or min(settings.context, settings.steps) < 2:
        parser.error("--layers must be at least 1, and --context and --steps at least 2")
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; pass --device cpu and smaller sizes")
    return settings


def main() -> None:
    settings = parse()
    stock = ["eager", "sdpa"] if CodeGenForCausalLM._supports_sdpa else ["eager"]
    report({name: train(name, settings) for name in (*stock, "fulmen")})


if __name__ == "__main__":
    main()
