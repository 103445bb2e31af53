"""The PyTorch front. Importing it registers every operator under `torch.ops.fulmen`."""

from fulmen._torch import attention, experts, gemm, merge, paged, quantize  # noqa: F401
