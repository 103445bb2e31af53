"""Random attention problems for Hypothesis."""

from dataclasses import dataclass

import torch
from cases import HEAD_DIMS, LAYOUTS, Case, random_lse
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

NEAR_TILE_EDGES = [edge + step for edge in (64, 128, 192, 256, 384) for step in (-1, 0, 1)]
lengths = st.sampled_from(NEAR_TILE_EDGES) | st.integers(1, 400) | st.integers(0, 9)
bounds = st.none() | st.integers(0, 300)
offsets = st.integers(-300, 400)
layouts = st.none() | st.sampled_from(list(LAYOUTS))


@st.composite
def cases(draw):
    packed = draw(st.booleans())
    batch = draw(st.integers(1, 5 if packed else 3))
    length = st.tuples(*[lengths] * batch) if packed else lengths
    kv_heads = draw(st.integers(2, 3))
    return Case(
        q_len=draw(length),
        k_len=draw(length),
        batch=batch,
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        # With fewer dims a result can be so few numbers that plain attention is exact by luck.
        dim=draw(st.sampled_from(HEAD_DIMS) | st.integers(8, 256)),
        causal=draw(st.booleans()),
        window=(draw(bounds), draw(bounds)),
        scale=draw(st.none() | st.sampled_from([0.0, -0.1, 0.02, 0.25])),
        q_offset=draw(st.none() | offsets | st.tuples(*[offsets] * batch)),
        spare=draw(st.tuples(*[st.sampled_from([0, 1, 130])] * 2)) if packed else (0, 0),
    )


@dataclass(frozen=True)
class Problem:
    case: Case
    dtype: torch.dtype
    wide_output: bool
    layouts: tuple[str | None, ...]  # Of q, k, v and dout.
    with_dlse: bool
    deterministic: bool
    seed: int

    def build(self, target):
        """(q, k, v, dout), dlse and the options."""
        torch.manual_seed(self.seed)
        (q, k, v), options = self.case.build(target, self.dtype)
        out_dtype = torch.float32 if self.wide_output else self.dtype
        options |= {"out_dtype": out_dtype, "deterministic": self.deterministic}
        tensors = (q, k, v, target.randn_like(q).to(out_dtype))
        tensors = [
            LAYOUTS[layout](tensor) if layout else tensor
            for layout, tensor in zip(self.layouts, tensors, strict=True)
        ]
        dlse = random_lse(target, q) if self.with_dlse else None
        return tensors, dlse, options


def for_all_problems(target, check):
    dtypes = [torch.bfloat16, torch.float16] + ([] if target.on_gpu else [torch.float32])
    problems = st.builds(
        Problem,
        case=cases(),
        dtype=st.sampled_from(dtypes),
        wide_output=st.booleans(),
        layouts=st.tuples(*[layouts] * 4),
        with_dlse=st.booleans(),
        deterministic=st.booleans(),
        seed=st.integers(0, 999),
    )
    for_all(target, problems, check, examples=80)


def for_all(target, problems, check, examples):
    """Calls `check` on the same problems in every run. Only the CPU shrinks one that fails."""
    configure = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate] if target.on_gpu else [Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    configure(given(problems)(check))()
