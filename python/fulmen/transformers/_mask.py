"""What a model passes to its attention layers in place of a mask tensor, and how it is made.

Nothing here reads a tensor on the host, so a forward pass is one graph and never waits for the GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fulmen._block_mask import BlockMask
from fulmen.transformers._packing import block_mask, read_offsets, sequences_by_position
from fulmen.transformers._predicate import Window, read_pattern

_DYNAMO_TELLS = torch.__version__ >= "2.14"  # Before, it always claims to be exporting.


def is_exporting() -> bool:
    """One exported program serves a range of lengths, so nothing may branch on the length."""
    if torch.compiler.is_dynamo_compiling():
        return _DYNAMO_TELLS and torch.compiler.is_exporting()
    return torch.compiler.is_compiling()


class Rule(NamedTuple):
    """Query i sees key j if j is in the window around i + offset, and no tensor hides it."""

    window: Window = (None, None)
    offset: int | Tensor | None = None
    """A tensor is int32 [B]: a static cache keeps its length on the device."""
    visible: Tensor | None = None
    """Boolean [B, 1, 1, Sk] for padding, or [B, 1, Sq, Sk] for any other pattern."""
    sequences: Tensor | None = None
    """Non-decreasing numbers of packed sequences, [B, S]. Only when the queries are the keys."""
    cu_seqlens: Tensor | None = None
    """The same sequences, where the host knows how many they are."""

    def dense_mask(self) -> Tensor | None:
        """All but the window, as bools."""
        if self.sequences is None:
            return self.visible
        same = self.sequences[:, None, :, None] == self.sequences[:, None, None, :]
        return same if self.visible is None else same & self.visible

    def kernel_mask(self) -> Tensor | BlockMask | None:
        """The same, in the least memory."""
        if self.sequences is None or is_exporting():
            return self.dense_mask()
        if self.visible is None:
            return block_mask(self.sequences, None)
        if self.visible.shape[2] != 1:
            return self.dense_mask()
        return block_mask(self.sequences, self.visible[:, 0, 0])


def _on_tensor(name: str) -> Callable[..., Any]:
    def method(self: "Mask", *arguments: Any) -> Any:
        return getattr(self.as_tensor(), name)(*arguments)

    return method


class Mask:
    """A rule that stands for a mask tensor, [B, 1, Sq, Sk], and turns into it when used as one.

    The tensor is eager attention's: floats to add to the scores. It is never None, as sdpa's can
    be, because a layer with attention code of its own would then lose causality without an error.
    Only a model's own mask function gives bools, which such a model may expect from sdpa.
    """

    ndim = 4

    def __init__(
        self, rule: Rule, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.rule, self.shape, self.dtype, self.device = rule, shape, dtype, device
        self.tensor: Tensor | None = None
        """Once made it replaces all but the packing, as the model may write to it."""
        self.shared: dict[str, Any] = {}
        """What the first layer has computed for the others."""

    @property
    def queries_are_keys(self) -> bool:
        offset = self.rule.offset
        return not isinstance(offset, Tensor) and offset == 0 and self.shape[2] == self.shape[3]

    def for_positions(self, position_ids: object) -> "Mask":
        """Keeps packed sequences apart.

        transformers looks for them only when there is neither a cache nor a padding mask, and
        models make a cache by default.
        """
        rule, (batch, _, length, _) = self.rule, self.shape
        if not isinstance(position_ids, Tensor):
            return self
        if rule.sequences is not None or rule.window[1] != 0 or not self.queries_are_keys:
            return self
        if length == 1 or position_ids.shape not in ((batch, length), (1, length)):
            return self

        def packed() -> Mask:
            real = None if rule.visible is None else rule.visible[:, 0, 0]
            positions = position_ids.to(self.device).expand(batch, length)
            return self.with_rule(rule._replace(sequences=sequences_by_position(positions, real)))

        mask: Mask = self.once("packed", packed)
        return mask

    def with_rule(self, rule: Rule) -> "Mask":
        return Mask(rule, self.shape, self.dtype, self.device)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        if name in self.shared:
            return self.shared[name]
        value = compute()
        if not torch.compiler.is_dynamo_compiling():  # A checkpointed layer may have no effects.
            self.shared[name] = value
        return value

    def as_tensor(self) -> Tensor:
        if self.tensor is None:
            (left, right), offset = self.rule.window, self.rule.offset
            queries, keys = (torch.arange(size, device=self.device) for size in self.shape[2:])
            first: Any = offset.view(-1, 1, 1, 1) if isinstance(offset, Tensor) else offset
            ahead = keys - (queries[:, None] + first)
            hidden = torch.zeros(self.shape, dtype=torch.bool, device=self.device)
            if left is not None:
                hidden |= ahead < -left
            if right is not None:
                hidden |= ahead > right
            if (visible := self.rule.dense_mask()) is not None:
                hidden |= ~visible
            if self.dtype == torch.bool:
                self.tensor = ~hidden
            else:
                zeros = torch.zeros_like(hidden, dtype=self.dtype)
                self.tensor = zeros.masked_fill(hidden, torch.finfo(self.dtype).min)
        return self.tensor

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Mask":
        return self

    def to(self, *arguments: Any, **keywords: Any) -> "Mask | Tensor":
        """Stays a rule between the devices of a model whose layers lie on several."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if self.tensor is not None or like.dtype != self.dtype:
            return self.as_tensor().to(*arguments, **keywords)
        if like.device == self.device:
            return self
        fields: Any = (x.to(like.device) if isinstance(x, Tensor) else x for x in self.rule)
        return Mask(Rule(*fields), self.shape, self.dtype, like.device)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_with_tensors(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute {name!r}")
        return getattr(self.as_tensor(), name)

    __getitem__, __setitem__ = map(_on_tensor, ("__getitem__", "__setitem__"))
    __add__, __radd__, __sub__ = map(_on_tensor, ("__add__", "__radd__", "__sub__"))
    __rsub__, __mul__, __rmul__ = map(_on_tensor, ("__rsub__", "__mul__", "__rmul__"))
    __eq__, __ne__, __lt__ = map(_on_tensor, ("__eq__", "__ne__", "__lt__"))
    __le__, __gt__, __ge__ = map(_on_tensor, ("__le__", "__gt__", "__ge__"))
    __invert__, __and__, __or__ = map(_on_tensor, ("__invert__", "__and__", "__or__"))
    __hash__ = object.__hash__


def call_with_tensors(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(
        lambda x: x.as_tensor() if isinstance(x, Mask) else x, (args, kwargs or {})
    )
    return function(*args, **kwargs)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> Mask | Tensor:
    """Has the keywords of transformers' `eager_mask`."""
    # For a static cache `generate` makes the masks ahead, outside the step that it compiles.
    if isinstance(attention_mask, Mask):
        return attention_mask
    # The difference is a new tensor: a static cache advances its own before attention runs.
    offset = q_offset - kv_offset
    if isinstance(offset, Tensor):
        offset = offset.to(device, torch.int32).expand(batch_size).contiguous()
    shape = (batch_size, 1, q_length, kv_length)
    mask = Mask(Rule(offset=offset), shape, dtype, torch.device(device))

    # use_vmap says that the predicate has a part of the model's own.
    pattern = None if use_vmap else read_pattern(mask_function)
    visible = cu_seqlens = None
    if pattern is not None and (sequences := pattern.sequences) is not None:
        fits = mask.queries_are_keys
        if fits and not is_tracing(sequences):
            # transformers has just read these numbers on the host, so the GPU is idle already.
            cu_seqlens = read_offsets(sequences)
            fits = cu_seqlens is not None
        pattern = pattern if fits else None
    if pattern is None:
        geometry = (batch_size, q_length, kv_length, q_offset, kv_offset)
        options = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        dense = masking_utils.sdpa_mask(*geometry, mask_function, attention_mask, **options)
        kind = torch.bool if use_vmap else dtype
        return Mask(Rule(offset=offset, visible=dense.bool()), shape, kind, mask.device)
    if attention_mask is not None:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = padded[:, kv_offset : kv_offset + kv_length].bool()
        visible = real.expand(batch_size, -1)[:, None, None]
    mask = mask.with_rule(Rule(pattern.window, offset, visible, pattern.sequences, cu_seqlens))
    # In 5.17 this model extends the mask over its compressed keys only if it is a real tensor.
    return mask.as_tensor() if getattr(config, "model_type", None) == "deepseek_v4" else mask
