"""Writes what users store, with the Fulmen that Python imports: `write_files.py FOLDER`.

Run it once for each release, into a folder named after the version. The files are never rewritten.
"""

import sys
from pathlib import Path

import torch

import fulmen

FORMATS = ("fp8", "int8", "mxfp4", "nvfp4")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


class Attention(torch.nn.Module):
    """Options have values unlike each other's, so that a mix-up changes a result."""

    def forward(self, q, k, v, scores, heads, offsets, starts, seed):
        plain = {"causal": True, "scale": 0.4, "window": (3, 1), "deterministic": True}
        packed = {"cu_seqlens_q": starts, "cu_seqlens_k": starts + ints(0, 1, 0), "q_offset": 1}
        changed = {
            "window": (4, 1),
            "q_offset": offsets,
            "mask": fulmen.BlockMask.from_dense(scores > -0.8, (2, 3)),
            "bias": scores,
            "softcap": 1.5,
            "alibi_slopes": heads / 4,
            "sinks": heads,
            "dropout": 0.25,
            "dropout_seed": seed,
        }
        numbers = {"q_scale": 0.5, "k_scale": 1.5, "v_scale": 2.0}
        tensors = {"q_scale": heads, "k_scale": heads + 1, "v_scale": heads + 2}
        results = [fulmen.attention(q[0], k[0], v[0], backend="cpu", **packed)]
        partials = []
        for options in (plain, changed | numbers, changed | tensors):
            out, lse = fulmen.attention(q, k, v, return_lse=True, **options)
            results += fulmen.attention_backward(v, q, k, v, out, lse, dlse=lse / 8, **options)
            partials += (out, lse)
        results += fulmen.merge_attention(*partials[:4])
        results += torch.ops.fulmen.merge_attention_backward(q, lse, *partials[2:])
        return *results, *partials


class Paged(torch.nn.Module):
    def forward(self, q, k, v, heads, angles, page_table, lengths, starts):
        cache = (q.new_zeros(4, 4, 2, 8), q.new_zeros(4, 4, 2, 8), page_table, lengths)
        rotary = {"cos": angles.cos(), "sin": angles.sin(), "interleaved": True}
        scales = {"k_scale": heads, "v_scale": 0.5}
        q = fulmen.append_kv(k, v, *cache, cu_seqlens=starts, q=q, **rotary, **scales)
        plain = {"cu_seqlens_q": starts, "causal": False, "scale": 0.3, "window": (2, 1)}
        changed = {"softcap": 1.5, "alibi_slopes": heads / 4, "sinks": heads}
        return (
            *fulmen.paged_attention(q, *cache, return_lse=True, **plain, **scales),
            fulmen.paged_attention(q, *cache, batch_invariant=True, **plain, **changed),
        )


class Products(torch.nn.Module):
    def forward(self, x, weights, bias, logits, ends):
        bytes_, nibbles = fulmen.quantize(weights[0], "int8"), fulmen.quantize(weights, "nvfp4")
        down = fulmen.quantize(weights.mT[..., :16], "fp8")
        gate = {"gate_slope": 1.7, "up_offset": 1.0, "swiglu_limit": 0.9}
        biases = {"up_bias": bias, "down_bias": bias.flip(0)}
        return (
            fulmen.gemm(x, weights[1], c=x, alpha=0.5, beta=2.0, bias=bias[0], activation="gelu"),
            fulmen.gemm(bytes_.values, bytes_.values.T, a_scale=bytes_.scales, b_scale=0.01),
            fulmen.linear(x, bytes_, bias[0], residual=x, activation="silu", allow_tf32=True),
            fulmen.linear(x, fulmen.quantize(weights[1], "mxfp4"), out_dtype=torch.float16),
            fulmen.grouped_gemm(x, weights, ends, bias=bias, activation="swiglu"),
            fulmen.grouped_gemm(x, nibbles, ends, batch_invariant=True),
            fulmen.mixture_of_experts(
                x, logits, nibbles, down, top_k=1, renormalize=False, **gate, **biases
            ),
        )


def programs():
    q, k, v = (torch.randn(1, 6, 2, 8) for _ in range(3))
    heads, starts = torch.tensor([0.5, 1.25]), ints(0, 2, 6)
    cache = (ints(0, 3, 1, 2).view(2, 2), ints(3, 6))
    weights = torch.randn(2, 32, 32) / 6
    return {
        "attention": (
            Attention(),
            (q, k, v, torch.randn(6, 6), heads, ints(1), starts, ints(1, 2, 3, 4)),
        ),
        "paged": (
            Paged(),
            (*(x[0].clone() for x in (q, k, v)), heads, torch.randn(8, 2), *cache, starts),
        ),
        "products": (
            Products(),
            (torch.randn(3, 32), weights, torch.randn(2, 32), torch.randn(3, 2), ints(1, 3)),
        ),
    }


def block_mask():
    return fulmen.BlockMask.from_dense(torch.ones(6, 6, dtype=torch.bool).tril(), (2, 3))


def write(folder):
    torch.manual_seed(0)
    folder.mkdir()
    weight = torch.randn(2, 32)
    quantized = {format: fulmen.quantize(weight, format) for format in FORMATS}
    torch.save({name: (x, x.dequantize()) for name, x in quantized.items()}, folder / "weights.pt")
    torch.save(block_mask(), folder / "mask.pt")
    results = {"torch": str(torch.__version__)}
    for name, (module, inputs) in programs().items():
        program = torch.export.export(module, inputs)
        for node in program.graph.nodes:
            node.meta = {"val": node.meta.get("val")}  # The rest is large, and holds local paths.
        torch.export.save(program, folder / f"{name}.pt2")
        results[name] = [x.clone() for x in module(*inputs)]
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
