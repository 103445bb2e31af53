from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from fulmen._options import Option

def version() -> str: ...
def built_backends() -> list[str]: ...
def devices() -> list[tuple[str, str, str | None, str]]: ...
def connect_torch(
    exchange_api: object,
    to_dlpack: Callable[[Tensor], object],
    current_stream: Callable[[int], int],
    new_workspace: Callable[[int, str, int], Tensor],
    thread_count: Callable[[], int],
) -> bool: ...
def attention(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, options: tuple[Option, ...]
) -> None: ...
def attention_backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    outputs: tuple[Tensor, ...],
    options: tuple[Option, ...],
    force_deterministic: bool,
) -> None: ...
def merge_attention(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None: ...
def merge_attention_backward(
    dout: Tensor, dlse: Tensor | None, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]
) -> None: ...
def paged_attention(
    q: Tensor,
    cache: tuple[Tensor, ...],
    out: Tensor,
    lse: Tensor | None,
    options: tuple[Option, ...],
) -> None: ...
def append_kv(
    k: Tensor,
    v: Tensor,
    cache: tuple[Tensor, ...],
    q: Tensor | None,
    q_out: Tensor | None,
    options: tuple[Option, ...],
) -> None: ...
def gemm(a: Tensor, b: Tensor, out: Tensor, *options: Option) -> None: ...
def linear(x: Tensor, weight: Tensor, out: Tensor, *options: Option) -> None: ...
def quantize(weight: Tensor, values: Tensor, scales: Tensor) -> None: ...

_Logprobs: TypeAlias = tuple[int, float, list[tuple[int, float]]]
# The members of fulmen::Update, in order.
Update: TypeAlias = tuple[int, int, int | None, _Logprobs | None, list[_Logprobs], int, str | None]

class Engine:
    def add(self, prompt: Sequence[int], params: dict[str, object]) -> int: ...
    def cancel(self, request: int, index: int | None = None) -> None: ...
    def allow(self, request: int, index: int, allowed_tokens: bytes) -> None: ...
    def step(self) -> list[Update]: ...
    def info(self) -> tuple[Any, ...]: ...
    def stats(self) -> tuple[int, ...]: ...

def check_family(folder: bytes) -> None: ...
def open_engine(
    folder: bytes, options: dict[str, object], progress: Callable[[int, int], None]
) -> Engine: ...
