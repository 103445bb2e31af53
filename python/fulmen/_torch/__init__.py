"""The PyTorch front. Importing it registers every operator under `torch.ops.fulmen`."""

from fulmen._torch import (  # noqa: F401
    attention,
    experts,
    gemm,
    linear_attention,
    logprobs,
    merge,
    paged,
    quantize,
)
