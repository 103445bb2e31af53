"""Random steps of an engine: an append, then attention over what it wrote."""

import torch
from cases import HEAD_DIMS
from hypothesis import strategies as st
from paged import SCALES, PagedCase, check_append, check_attention
from strategies import bounds, for_all, lengths


@st.composite
def paged_cases(draw):
    batch = draw(st.integers(1, 5))
    counts = st.just(1) | st.integers(0, 9) | st.integers(1, 150)
    packed = draw(st.booleans())
    new = draw(st.tuples(*[counts] * batch) if packed else counts)
    prefixes = lengths | st.integers(0, 1500)
    kv_heads = draw(st.integers(2, 3))
    return PagedCase(
        new=new,
        lengths=tuple(draw(prefixes) + count for count in (new if packed else [new] * batch)),
        page_size=draw(st.sampled_from([16, 1, 64, 256]) | st.integers(1, 70)),
        heads=kv_heads * draw(st.integers(1, 5)),
        kv_heads=kv_heads,
        dim=draw(st.sampled_from(HEAD_DIMS) | st.integers(8, 256)),
        fp8=draw(st.booleans()),
        scales=draw(st.sampled_from(list(SCALES))),
        spare=draw(st.tuples(*[st.sampled_from([0, 1, 70])] * 2)) if packed else (0, 0),
    )


masks = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "window": st.tuples(bounds, bounds),
        "scale": st.none() | st.sampled_from([0.0, -0.1, 0.02, 0.25]),
        "batch_invariant": st.booleans(),
    }
)


def test_random_steps(target, dtype):
    def step(problem):
        case, mask, rotated_share, interleaved, seed = problem
        torch.manual_seed(seed)
        rotary_dim = 2 * int(rotated_share * case.dim / 2)
        tokens, cache, options = case.for_append(target, dtype, rotary_dim)
        check_append(target, *tokens, cache, interleaved=interleaved, **options)
        scales = {name: options[name] for name in ("k_scale", "v_scale")}
        packing = options["cu_seqlens"]
        check_attention(target, options["q"], cache, cu_seqlens_q=packing, **scales, **mask)

    shares = st.sampled_from([0, 0.25, 0.5, 1])
    problems = st.tuples(paged_cases(), masks, shares, st.booleans(), st.integers(0, 999))
    for_all(target, problems, step, examples=25)
