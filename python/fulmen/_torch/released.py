"""The released schemas of `torch.ops.fulmen`, which eager calls and exported programs both use.

Nothing here is ever reordered or removed. An argument that is not listed is added to the end of its
operation's last operator, with its default; a release appends those here. The first operator of an
operation serves the calls that fit it, as the dispatcher charges for each argument.
"""

from typing import NamedTuple


class Released(NamedTuple):
    arguments: str
    results: int | None = None
    """How many of the operation's results it returns, if not all."""


_PLAIN = (
    "cu_seqlens_q cu_seqlens_k q_offsets q_offset causal scale window_left window_right "
    "deterministic backend"
)
_VARIANT = (
    "bias sinks alibi_slopes mask block_states dropout_seed q_scales k_scales v_scales q_scale "
    "k_scale v_scale softcap dropout block_queries block_keys"
)
_BACKWARD = "q k v out_dtype out lse dout dlse"
_CACHE = "k_pages v_pages page_table lengths"
_SCALES = "k_scales v_scales k_scale v_scale backend"
_PAGED = f"q {_CACHE} cu_seqlens_q {_SCALES} causal scale window_left window_right batch_invariant"
_PRODUCT = "activation allow_tf32 batch_invariant backend"

OPERATORS: dict[str, dict[str, Released]] = {
    "attention": {
        "attention": Released(f"q k v out_dtype {_PLAIN}"),
        "attention_variant": Released(f"q k v out_dtype {_PLAIN} {_VARIANT}"),
    },
    "attention_backward": {
        "attention_backward": Released(f"{_BACKWARD} {_PLAIN}", results=3),
        "attention_variant_backward": Released(
            f"{_BACKWARD} wants_dbias wants_dsinks {_PLAIN} {_VARIANT}"
        ),
    },
    "paged_attention": {
        "paged_attention": Released(_PAGED),
        "paged_attention_variant": Released(f"{_PAGED} sinks alibi_slopes softcap"),
    },
    **{
        name: {name: Released(arguments)}
        for name, arguments in {
            "merge_attention": "out_a lse_a out_b lse_b",
            "merge_attention_backward": "dout dlse out_a lse_a out_b lse_b",
            "append_kv": f"k v {_CACHE} q q_out cu_seqlens {_SCALES} cos sin interleaved",
            "gemm": f"a b out_dtype bias c a_scales b_scales a_scale b_scale alpha beta {_PRODUCT}",
            "linear": f"x weight out_dtype bias residual weight_scale block_scale {_PRODUCT}",
            "quantize": "weight format",
            "grouped_gemm": "a b out_dtype group_ends bias weight_scale block_scale activation "
            "batch_invariant backend",
            "mixture_of_experts": "x up down router_logits up_bias down_bias up_scales "
            "up_block_scales down_scales down_block_scales top_k renormalize gate_slope up_offset "
            "swiglu_limit batch_invariant backend",
        }.items()
    },
}
