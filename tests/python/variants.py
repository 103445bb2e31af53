"""The variants of attention by their definitions, for the reference."""

import math
from dataclasses import dataclass, fields

import numpy as np
import torch

import fulmen

WORD = 2**32 - 1


def philox(counter, key, rounds):
    """Philox4x32 on arrays that broadcast."""
    x, y, z, w = (np.asarray(word, dtype=np.uint64) for word in counter)
    key = [np.asarray(word, dtype=np.uint64) for word in key]
    for _ in range(rounds):
        first, second = x * 0xD2511F53, z * 0xCD9E8D57
        x, y, z, w = (
            (second >> 32) ^ y ^ key[0],
            second & WORD,
            (first >> 32) ^ w ^ key[1],
            first & WORD,
        )
        key = [(key[0] + 0x9E3779B9) & WORD, (key[1] + 0xBB67AE85) & WORD]
    return x, y, z, w


def kept_by_dropout(seed, probability, sequences, heads, queries, keys):
    """Boolean [sequences, heads, queries, keys] on the seed's device, for ranges of each."""
    i, j = (np.array(r, dtype=np.int64) for r in (queries, keys))
    rows, row_of = np.unique(i // 16 * 4 + i // 2 % 4, return_inverse=True)
    columns, column_of = np.unique(j // 16 * 2 + j // 4 % 2, return_inverse=True)
    sequence, head, row, column = np.ix_(
        *(np.array(r, dtype=np.uint64) for r in (sequences, heads, rows, columns))
    )
    words = [word & WORD for word in seed.tolist()]
    stream = philox([*words[2:], sequence, head], words[:2], 10)
    draws = (philox([2 * column + upper, row, *stream[2:]], stream[:2], 7) for upper in (0, 1))

    def moved(array):
        return torch.from_numpy(array.astype(np.int32)).to(seed.device)

    bit = moved((i % 2 * 4 + i // 8 % 2 * 16)[:, None] + j % 4 + j // 8 % 2 * 8)
    number = 0
    for n, cells in enumerate(word for draw in draws for word in draw):
        plane = moved(cells).index_select(2, moved(row_of)).index_select(3, moved(column_of))
        number |= (plane >> bit & 1) << (8 + n) | (plane >> (bit ^ 16) & 1) << (7 - n)
    return number >= round(probability * 2**16)


def spread(blocks, block_size, q_len, k_len):
    """A value for each block, as one for each score."""
    for axis, size, length in zip((-2, -1), block_size, (q_len, k_len), strict=True):
        if blocks.shape[axis] > 1:
            blocks = blocks.repeat_interleave(size, axis).narrow(axis, 0, length)
    return blocks


def of_sequences(tensor, rank, piece):
    tensor = tensor[(None,) * (rank - tensor.dim())]
    return tensor[piece.sequences] if len(tensor) > 1 else tensor


@dataclass
class Variant:
    mask: torch.Tensor | fulmen.BlockMask | None = None
    bias: torch.Tensor | None = None
    softcap: float | None = None
    alibi_slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    dropout: float = 0.0
    dropout_seed: torch.Tensor | None = None

    @staticmethod
    def take_from(options, dtype):
        names = [field.name for field in fields(Variant) if field.name in options]
        variant = Variant(**{name: options.pop(name) for name in names})
        for name in ("bias", "sinks"):
            if (tensor := getattr(variant, name)) is not None:
                setattr(variant, name, tensor.detach().to(dtype))
        return variant

    def leaves(self):
        """The tensors that have gradients, by their gradients' names."""
        tensors = {"dbias": self.bias, "dsinks": self.sinks}
        return {name: x.requires_grad_() for name, x in tensors.items() if x is not None}

    def change_scores(self, scores, piece):
        """The scores, and which are visible. A sink is one more column."""
        visible, (q_len, k_len) = piece.visible, scores.shape[2:]
        if self.softcap is not None:
            scores = self.softcap * (scores / self.softcap).tanh()
        if self.bias is not None:
            bias = of_sequences(self.bias, 4, piece)
            scores, visible = scores + bias, visible & (bias != -math.inf)
        if self.alibi_slopes is not None:
            i, j = (torch.arange(n, device=scores.device) for n in (q_len, k_len))
            distance = (piece.offsets[:, None, None, None] + i[:, None] - j).abs()
            slopes = of_sequences(self.alibi_slopes, 2, piece)[..., None, None]
            scores = scores - (slopes.double() * distance).to(scores.dtype)
        if (mask := self.mask) is not None:
            if isinstance(mask, fulmen.BlockMask):
                whole, ends = mask.dense is None, (piece.queries.stop, piece.keys.stop)
                mask = spread(mask.states > 0, mask.block_size, *ends) if whole else mask.dense
            mask = of_sequences(mask, 4, piece)
            mask = mask[:, :, piece.queries] if mask.shape[2] > 1 else mask
            visible = visible & (mask[..., piece.keys] if mask.shape[3] > 1 else mask)
        if self.sinks is not None:
            sinks = self.sinks[:, None, None].expand(*scores.shape[:3], 1)
            visible = torch.cat([visible.expand(scores.shape), sinks != -math.inf], -1)
            scores = torch.cat([scores, sinks], -1)
        return scores, visible

    def drop(self, weights, piece):
        if self.dropout == 0:
            return weights
        first = piece.sequences.start
        places = (range(first, first + len(weights)), *map(range, weights.shape[1:]))
        kept = kept_by_dropout(self.dropout_seed, self.dropout, *places).to(weights.device)
        return weights * kept * (1 / (1 - self.dropout) if self.dropout < 1 else 0)


def score_options(target, heads, names=("softcap", "alibi_slopes", "sinks")):
    """Values that each change the result a good deal."""
    options = {
        "softcap": 1.5,
        "alibi_slopes": 2 ** -torch.linspace(3, 8, heads, device=target.device),
        "sinks": 2 + target.randn(heads, dtype=torch.float32),
    }
    return {name: options[name] for name in names}


def random_mask(target, *shape, share=0.6):
    return torch.rand(shape, device=target.device) < share


def dropout_options(target, probability=0.3):
    return {"dropout": probability, "dropout_seed": fulmen.dropout_seed_on(target.device)}
