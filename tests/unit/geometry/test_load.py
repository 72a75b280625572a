from hypothesis import given
from hypothesis import strategies as st

from swift_ext.geometry.load import Load, RowSize, batch_load, largest_batch
from swift_ext.geometry.packing import Group

lengths = st.lists(st.integers(11, 40), min_size=1, max_size=6)


@given(lengths, st.integers(1, 10))
def test_a_group_computes_its_prefix_and_its_media_once(rows, prefix):
    sizes = [RowSize((length,), supervised=1, patches=4 * prefix, patch_pairs=9) for length in rows]
    load = batch_load([Group(tuple(range(len(rows))), (prefix,) * (len(rows) - 1))], sizes, False, 4)
    seen = {
        (row if query >= prefix else -1, query, key)
        for row, n in enumerate(rows)
        for query in range(n)
        for key in range(query + 1)
    }
    repeated = prefix * len(rows) if len(rows) > 1 else 0
    continuations = len(rows) if len(rows) > 1 else 0
    tokens, chunked = sum(rows) - prefix * (len(rows) - 1), 64 * (1 + continuations)
    assert load == Load(tokens, repeated, len(seen), len(rows), 4 * prefix, 9, chunked, continuations)


@given(lengths, st.integers(1, 3), st.booleans(), st.randoms())
def test_no_order_makes_a_batch_larger_than_the_largest(rows, count, padded, rng):
    sizes, packs = [RowSize((length,)) for length in rows], [[Group((row,))] for row in range(len(rows))]
    drawn = [group for pack in rng.sample(packs, min(count, len(packs))) for group in pack]
    assert batch_load(drawn, sizes, padded, 4).tokens <= largest_batch(packs, sizes, count, padded, 4).tokens


def test_media_behind_shared_text_is_still_counted():
    """Two pages of 100 tokens behind one system prompt of 150, the first with two questions."""
    sizes = [RowSize((260,), patches=400, leading_text=150)] * 3
    assert batch_load([Group((0, 1, 2), (250, 150))], sizes, False, 4).patches == 800
