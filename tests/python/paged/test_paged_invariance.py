"""With batch_invariant, a token's bits depend only on its query and on the keys that it sees."""

import pytest
import torch
from cases import each
from paged import Cache, PagedCase, append, assert_same_bits, attend, each_cache_dtype, offsets

LENGTH, NEW = 4500, 300
each_window = each("window", {"all_keys": (None, None), "window": (1000, 0)})


class Prompt:
    """One long sequence, and the results of its last NEW tokens when they are one chunk alone."""

    def __init__(self, target, dtype=torch.bfloat16, window=(None, None), **shape):
        self.target, self.dtype = target, dtype
        self.case = PagedCase((NEW,), (LENGTH,), **shape)
        self.q, self.cache, options = self.case.for_attention(target, dtype)
        self.options = options | {"window": window, "batch_invariant": True}
        self.out, self.lse = attend(target, self.q, self.cache, **self.options)

    def check(self, rows, out, lse):
        __tracebackhide__ = True
        assert_same_bits("out", out, self.out[rows])
        assert_same_bits("lse", lse, self.lse[:, rows])

    def attend(self, q, cache, new=None):
        packing = None if new is None else offsets(self.target, new)
        return attend(self.target, q, cache, **self.options | {"cu_seqlens_q": packing})

    def check_chunks(self, sizes):
        __tracebackhide__ = True
        end = NEW - sum(sizes)
        for size in sizes:
            rows = slice(end, end := end + size)
            cache = self.cache._replace(lengths=self.target.ints([LENGTH - NEW + end]))
            out, lse = self.attend(self.q[None, rows], cache)
            self.check(rows, out[0], lse[0])


CHUNKS = (1, 1, 2, 5, 64, 1, 17, 129, 16, 3, 60, 1)


@each_window
@each_cache_dtype
def test_chunks_and_decode_steps(target, dtype, window, fp8):
    Prompt(target, dtype, window, fp8=fp8).check_chunks(CHUNKS)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(2, 2, 128), (7, 1, 40), (16, 1, 32), (2, 1, 256)]
)
def test_chunks_for_other_heads(target, heads, kv_heads, dim):
    Prompt(target, heads=heads, kv_heads=kv_heads, dim=dim).check_chunks(CHUNKS)


NEIGHBOURS = {
    "one_short": ((1,), (5,)),
    "one_longer": ((2,), (12_000,)),
    "prefills": ((200, 0, 33), (200, 9, 1500)),
    "many_decodes": ((1,) * 150, tuple(range(1, 151))),
}


@each("neighbours", NEIGHBOURS)
@each_window
def test_neighbours(target, neighbours, window):
    prompt = Prompt(target, window=window)
    other_new, other_lengths = neighbours
    others = prompt.case.but(new=other_new, lengths=other_lengths)
    other_q, other_cache, _ = others.for_attention(target)
    for own, first in ((1, True), (1, False), (70, False)):
        order = 1 if first else -1
        k, v = (
            torch.cat(pair[::order])
            for pair in zip(prompt.cache.read(), other_cache.read(), strict=True)
        )
        lengths = (LENGTH, *other_lengths) if first else (*other_lengths, LENGTH)
        new = (own, *other_new) if first else (*other_new, own)
        q = torch.cat((prompt.q[-own:], other_q)[::order])
        out, lse = prompt.attend(q, Cache.holding(target, k, v, lengths, 16), new)
        rows = slice(own) if first else slice(-own, None)
        prompt.check(slice(-own, None), out[rows], lse[:, rows])


@each_cache_dtype
def test_the_places_and_sizes_of_pages(target, fp8):
    prompt = Prompt(target, fp8=fp8)
    for page_size in (16, 1, 7, 256, LENGTH):
        cache = Cache.holding(target, *prompt.cache.read(), [LENGTH], page_size)
        for own in (1, 40):
            prompt.check(slice(-own, None), *prompt.attend(prompt.q[-own:], cache, [own]))


def test_the_width_of_the_table(target):
    prompt = Prompt(target)
    wide = torch.nn.functional.pad(prompt.cache.page_table, (0, 8000))
    results = prompt.attend(prompt.q[-1:], prompt.cache._replace(page_table=wide), [1])
    prompt.check(slice(-1, None), *results)


def test_the_number_of_threads(cpu):
    prompt = Prompt(cpu)
    before = torch.get_num_threads()
    try:
        for threads in (1, 3, 8):
            torch.set_num_threads(threads)
            prompt.check_chunks((40, 1))
    finally:
        torch.set_num_threads(before)


@each_cache_dtype
def test_appending_in_chunks_stores_the_same_bits(target, fp8):
    (k, v), whole, options = PagedCase(NEW, (NEW,), fp8=fp8).for_append(target, rotary_dim=48)
    q, pieces = options.pop("q"), whole.clone()
    rotated = append(target, k, v, whole, q=q, **options)
    pieces.lengths.zero_()
    for parts in zip(*(x.split(CHUNKS, 1) for x in (k, v, q, rotated)), strict=True):
        pieces.lengths.add_(parts[0].shape[1])
        assert_same_bits("q", append(target, *parts[:2], pieces, q=parts[2], **options), parts[3])
    assert_same_bits("k_pages", pieces.k_pages, whole.k_pages)
    assert_same_bits("v_pages", pieces.v_pages, whole.v_pages)
