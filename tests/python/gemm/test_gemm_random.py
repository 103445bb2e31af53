"""Random shapes, strides and options."""

import torch
from hypothesis import strategies as st
from products import ACTIVATIONS, FLOATS, GATED, KINDS, LAYOUTS, SCALES, Product
from strategies import NEAR_TILE_EDGES, for_all

floats = st.sampled_from(list(FLOATS.values()))
layouts = st.sampled_from(["along_k", "across_k"]) | st.sampled_from(list(LAYOUTS))
BATCHES = [((), ()), ((), ()), ((3,), (3,)), ((2,), ()), ((), (2,)), ((1,), (2,))]


def sizes(least):
    return st.sampled_from(NEAR_TILE_EDGES) | st.integers(least, 600) | st.integers(least, 40)


@st.composite
def products(draw, exact):
    # The accuracy rule needs enough results that the largest has not cancelled.
    n = draw(sizes(0 if exact else 32))
    activation = None if exact else draw(st.sampled_from([None, *ACTIVATIONS]))
    a_batch, b_batch = draw(st.sampled_from(BATCHES))
    c = draw(st.none() | floats)
    scales = st.sampled_from([None, *SCALES] if exact else SCALES)
    product = Product(
        m=draw(sizes(0 if exact else 1)),
        n=n + n % 2 if activation in GATED else n,
        k=draw(sizes(0 if exact else 8) | st.integers(1000, 2100)),
        kind=draw(st.sampled_from(list(KINDS))),
        a_layout=draw(layouts),
        b_layout=draw(layouts),
        a_batch=a_batch,
        b_batch=b_batch,
        alpha=draw(st.sampled_from([1.0, -0.5, 2.0])),
        beta=draw(st.sampled_from([1.0, 0.0, -2.0])) if c else 0.0,
        bias=draw(st.none() | floats),
        c=c,
        c_layout=draw(layouts),
        activation=activation,
        out_dtype=draw(floats),
        batch_invariant=draw(st.booleans()),
    )
    return product.scaled(draw(scales), draw(scales))


def test_small_integers_are_exact(target):
    def check(product):
        torch.manual_seed(0)
        product.check_exact(target)

    for_all(target, products(exact=True), check, examples=200)


def test_random_numbers_follow_the_accuracy_rule(target):
    def check(product):
        torch.manual_seed(0)
        product.check(target)

    for_all(target, products(exact=False), check, examples=150)
