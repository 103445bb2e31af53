"""Random combinations of every variant, at sizes around the edges of tiles."""

import random

import pytest
from cases import Case
from variants import dropout_options, random_mask, score_options

from fulmen import BlockMask

LENGTHS = (1, 2, 15, 17, 47, 49, 127, 130, 255, 257, 300, 520)


@pytest.mark.parametrize("seed", range(15))
def test_a_random_combination(target, dtype, seed):
    dice = random.Random(f"{seed} {dtype}")
    kv_heads = dice.randint(1, 3)
    case = Case(
        *dice.choices(LENGTHS[2:], k=2),
        heads=kv_heads * dice.choice((1, 2, 5)),
        kv_heads=kv_heads,
        dim=dice.choice((8, 33, 64, 100)),
        causal=dice.random() < 0.3,
        window=(dice.choice((None, None, 40, 200)), dice.choice((None, 9))),
        q_offset=dice.choice((None, 0, (-9, 70))),
    )
    (q, k, _), options = case.build(target, dtype)
    v = target.randn(*k.shape[:-1], dice.choice((case.dim, 5, 80)), dtype=dtype)

    def broadcast_shape():
        return [dice.choice((1, n, n)) for n in (2, case.heads, case.q_len, case.k_len)]

    mask = random_mask(target, *broadcast_shape(), share=0.7)
    mask[..., dice.choice(LENGTHS) : dice.choice(LENGTHS), dice.choice(LENGTHS) :] = False
    variants = [
        *({name: x} for name, x in score_options(target, case.heads).items()),
        dropout_options(target),
        {"bias": target.randn(*broadcast_shape(), dtype=dtype)},
        {"mask": dice.choice((mask, BlockMask.from_dense(mask, dice.choices(LENGTHS, k=2))))},
    ]
    for variant in dice.sample(variants, dice.randint(1, len(variants))):
        options |= variant
    target.check_all(q, k, v, **options)
