"""Log-probabilities of given tokens, computed by the engine's sampler."""

import ctypes
import math
from collections.abc import Collection
from numbers import Real

import torch
from torch import Tensor

from fulmen import _core
from fulmen._arguments import refuse, require_tensors
from fulmen._torch.bridge import new_like
from fulmen._torch.operation import Operation, Result
from fulmen._torch.options import Argument, Scalars, Tensors

_NAME = "token_logprobs"


def _score(tensors: Tensors, scalars: Scalars, results: Tensors) -> None:
    logits, ids, out = tensors["logits"], tensors["token_ids"].flatten(), results["out"].view(-1)
    size = logits.shape[-1]
    outside = (ids < 0) | (ids >= size)
    if ids.is_cpu and outside.any():
        raise ValueError(f"{_NAME}: token_ids has {ids[outside][0]}; expected 0 to {size - 1}")
    if not len(ids):
        return
    logits = logits.float()
    if (temperature := ctypes.c_float(scalars["temperature"]).value) != 1:
        # As the sampler rounds it. On a GPU, torch would multiply by a number's reciprocal.
        logits = (logits - logits.amax(-1, keepdim=True)).div_(logits.new_full((1,), temperature))
    settings = ids.new_zeros(len(ids), _core.SAMPLING_ROW_WORDS, dtype=torch.int32)
    settings[:, 0] = ids.clamp(0, size - 1)
    chosen = new_like(ids, torch.int32)
    rows = {"logits": logits.contiguous().view(-1, size), "settings": settings}
    _core.score_tokens(rows, {}, {"tokens": chosen, "logprobs": out})
    out.masked_fill_(outside | (chosen < 0), math.nan)


def _gradients(tensors: Tensors, scalars: Scalars, _: Collection[str]) -> Tensors:
    logits, temperature = tensors["logits"].float(), scalars["temperature"]
    ids = tensors["token_ids"].long().clamp(0, logits.shape[-1] - 1)[..., None]
    dout = tensors["dout"][..., None] / temperature
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(-1)
    return {"dlogits": (probabilities * -dout).scatter_add_(-1, ids, dout)}


_SCORE = Operation(
    "score_tokens",
    inputs={
        "logits": Argument(axes="bs.", gradient=True),
        "token_ids": Argument(axes="bs"),
        "temperature": Argument(type="float"),
    },
    results={"out": Result(lambda x, _: new_like(x["token_ids"], torch.float32), "bs")},
    gradients=_gradients,
    shardable=lambda *_: "bs",
    kernel=_score,
)


def token_logprobs(logits: Tensor, token_ids: Tensor, *, temperature: float = 1.0) -> Tensor:
    """Computes log_softmax(logits / temperature) at each token, with the engine's own arithmetic.

    From the same logits on the same device it gives the bits that `LLM` reports: at temperature 1
    its raw log-probabilities, and at any temperature its processed ones, if no other sampling
    option is in use.

    Args:
        logits: [..., V]. float16, bfloat16 or float32.
        token_ids: int32 or int64 [...]. One outside 0 to V - 1 raises ValueError on the CPU, and
            gives NaN on a GPU.
        temperature: A positive number.

    Returns:
        float32, with the shape of token_ids, and differentiable in the logits. A row that holds NaN
        or +inf, or only -inf, gives NaN.

    Example:
        >>> fulmen.token_logprobs(torch.zeros(2, 4), torch.tensor([0, 3])).exp()
        tensor([0.2500, 0.2500])
    """
    require_tensors(_NAME, logits=logits, token_ids=token_ids)
    if logits.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"{_NAME}: logits is {logits.dtype}; expected float16, bfloat16 or float32")
    if token_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{_NAME}: token_ids is {token_ids.dtype}; expected int32 or int64")
    if not logits.dim() or logits.shape[:-1] != token_ids.shape or not logits.shape[-1]:
        raise ValueError(
            f"{_NAME}: logits has shape {list(logits.shape)} and token_ids has shape "
            f"{list(token_ids.shape)}; expected [..., V] and [...], with V at least 1"
        )
    if token_ids.device != logits.device:
        raise ValueError(
            f"{_NAME}: token_ids is on {token_ids.device}; expected {logits.device}, as logits is"
        )
    if isinstance(temperature, bool) or not isinstance(temperature, (float, Real)):
        refuse(_NAME, "temperature", "a number", temperature)
    if not 0 < temperature < math.inf:
        raise ValueError(f"{_NAME}: temperature is {temperature}; expected a positive number")
    scalars = {"temperature": float(temperature)}
    return _SCORE({"logits": logits, "token_ids": token_ids}, scalars)["out"]
