"""`python -m fulmen.demo`: attention from PyTorch beside torch's, and then text from GPT-2."""

import shlex

import torch
from torch.nn.functional import scaled_dot_product_attention

import fulmen
from fulmen import cli
from fulmen.bench import machine, timing
from fulmen.bench.attention.shapes import Shape
from fulmen.bench.cases import Method
from fulmen.bench.inputs import DTYPES
from fulmen.llm.hub import Source

GPU_SHAPE = Shape(lengths=(4096,) * 4, heads=16, kv_heads=16, head_dim=128, causal=True)
CPU_SHAPE = Shape(lengths=(1024,), heads=8, kv_heads=8, head_dim=64, causal=True, dtype="fp32")
MODEL = "openai-community/gpt2"


def compare(shape: Shape, device: str) -> None:
    """Prints the error and speed of Fulmen and of torch's own choice of kernel."""
    torch.manual_seed(0)
    size = (shape.batch, shape.length, shape.heads, shape.head_dim)
    q, k, v = (torch.randn(size, dtype=DTYPES[shape.dtype], device=device) for _ in range(3))
    heads_first = [x.transpose(1, 2).contiguous() for x in (q, k, v)]

    def run_fulmen() -> torch.Tensor:
        return fulmen.attention(q, k, v, causal=shape.causal)

    def run_torch() -> torch.Tensor:
        q, k, v = heads_first
        return scaled_dot_product_attention(q, k, v, is_causal=shape.causal).transpose(1, 2)

    q64, k64, v64 = (x[-1:, -1:].double() for x in heads_first)
    exact = scaled_dot_product_attention(q64, k64, v64, is_causal=shape.causal)[0, 0]
    runs = {"fulmen": run_fulmen, "torch": run_torch}
    errors = {name: float((run()[-1, :, -1] - exact).abs().max()) for name, run in runs.items()}

    entrants = {name: timing.Entrant(run, shape.flops()) for name, run in runs.items()}
    timing.take_turns(list(entrants.values()), timing.clock_for(device), Method(rounds=5))

    print(f"{'':8}{'error':>10}{'ms':>10}{'TFLOP/s':>10}")
    for name, entrant in entrants.items():
        if entrant.failure:
            raise entrant.failure
        milliseconds, tflops = entrant.seconds * 1e3, entrant.rate / 1e12
        print(f"{name:8}{errors[name]:10.1e}{milliseconds:10.3f}{tflops:10.3g}")
    ratio = entrants["fulmen"].rate / entrants["torch"].rate
    print(f"Fulmen runs at {ratio:.2f}x the speed of torch's scaled_dot_product_attention.")
    print("The error is the largest over one head, against float64.")


def main() -> None:
    """Runs on the GPU if both torch and this build can use it, and otherwise on the CPU."""
    problem = machine.gpu_problem()
    if problem:
        print(f"Using the CPU: {problem}.")
    device, shape = ("cpu", CPU_SHAPE) if problem else ("cuda", GPU_SHAPE)
    print(f"Attention on {machine.device_name(device)}: {shape}\n")
    compare(shape, device)


def tell_a_story() -> int:
    """Runs `fulmen generate`, unless the model can't be downloaded."""
    command = ["generate", MODEL, "Once upon a time", "--max-tokens", "80", "--top-k", "40"]
    print(f"\n$ fulmen {shlex.join(command)}", flush=True)
    try:
        Source(MODEL).folder(with_weights=True)
    except OSError as error:
        print(f"Skipped: {error}")
        return 0
    return cli.main(command)


if __name__ == "__main__":
    main()
    raise SystemExit(tell_a_story())
