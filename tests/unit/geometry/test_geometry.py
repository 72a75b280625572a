"""Properties of the integer rules."""

from hypothesis import assume, given
from hypothesis import strategies as st
from keye_vl_utils.vision_process import smart_resize

from swift_ext.families.nemotron.tiling import tile_grid
from swift_ext.geometry import buckets, packing, sizes, truncation
from swift_ext.geometry.plan import Grid, MediaPlan, RowPlan, Span
from swift_ext.geometry.positions import spatial_positions

sides = st.integers(1, 9000)


def media(name, columns):
    return MediaPlan("image", (name,), (1, 1), ((1, 1),), (Grid(1, 2, 2 * columns),), 2)


@st.composite
def rows(draw):
    """Text tokens are 1 or 2. A span is one marker, pads, and another marker, all named after its media."""
    ids, spans = [], []
    for part in draw(st.lists(st.integers(1, 5), min_size=1, max_size=8)):
        if part > 2:
            spans.append(Span(len(ids), part + 2, (1,), media(f"{part:x}" * 16, part)))
        ids += [part] if part <= 2 else [10 * part, *[100] * part, 10 * part]
    ids.append(1)
    return RowPlan(ids, [-100, *ids[1:]], [0.0, *map(float, ids[1:])], tuple(spans))


@given(sides, sides, st.integers(1, 400), st.integers(0, 4000))
def test_fit_is_the_publishers_rule(width, height, least, more):
    assume(max(width, height) / min(width, height) <= 200)
    limits = least * 784, (least + more) * 784 + more
    assert sizes.fit((width, height), 28, *limits) == smart_resize(height, width, 28, *limits)[::-1]


@given(sides, sides, st.integers(1, 6), st.integers(0, 12))
def test_a_tile_grid_keeps_its_limits(width, height, least, more):
    columns, grid_rows = tile_grid((width, height), 512, least, least + more)
    assert least <= columns * grid_rows <= least + more


@given(st.integers(1, 200), st.sets(st.integers(1, 16), min_size=1))
def test_buckets_cover_with_less_padding_than_the_smallest(count, sizes):
    chosen = buckets.cover(count, list(sizes))
    assert set(chosen) <= sizes
    assert chosen == sorted(chosen, reverse=True)
    assert 0 <= sum(chosen) - count < min(sizes)


@given(rows())
def test_text_goes_on_from_the_largest_position(row):
    positions = spatial_positions(row, 2)
    for index, token in enumerate(row.ids):
        if token != 100:
            assert (positions[:, index] == positions[:, :index].max(initial=-1) + 1).all()


@given(rows(), st.integers(1, 30))
def test_cuts_keep_spans_whole_and_values_aligned(row, limit):
    pieces = truncation.split(row, limit)
    assert (pieces is None) == any(span.length > limit for span in row.spans)
    assert pieces is None or [token for piece in pieces for token in piece.ids] == row.ids
    for piece in filter(None, [*(pieces or []), truncation.keep_start(row, limit), truncation.keep_end(row, limit)]):
        assert len(piece) <= limit
        assert (piece.labels, piece.weights) == ([-100, *piece.ids[1:]], [0, *piece.ids[1:]])
        assert sum(token > 2 for token in piece.ids) == sum(span.length for span in piece.spans)
        assert all(piece.ids[span.start] == piece.ids[span.end - 1] == 10 * span.media.tokens for span in piece.spans)


@given(
    st.lists(rows(), min_size=1, max_size=30), st.integers(1, 5), st.integers(60, 120), st.integers(1, 4), st.booleans()
)
def test_packs_hold_every_row_once_and_share_only_what_is_common(plans, most, capacity, ranks, in_order):
    lengths = [len(plan) for plan in plans]
    signatures = [packing.Signature.of(plan, lambda each: each.sources[0]) for plan in plans]
    groups = packing.find_groups(signatures, lengths, most, capacity, seed=0)
    packs = packing.divisible(packing.fill_packs(groups, lengths, capacity, in_order), lengths, ranks)
    assert sorted(row for pack in packs for group in pack for row in group.rows) == list(range(len(plans)))
    assert len(packs) % ranks == 0 or len(packs) == len(plans)
    for pack in packs:
        assert 0 < sum(group.cost(lengths) for group in pack) <= capacity
        for group in pack:
            assert len(group.rows) <= most
            assert len({tuple(plans[row].ids[: group.prefix]) for row in group.rows}) == 1
            assert all(group.prefix < lengths[row] for row in group.rows)
            assert not any(span.start < group.prefix < span.end for row in group.rows for span in plans[row].spans)


def about(before, after):
    ids = [*before, 30, 100, 100, 100, 30, *after]
    plan = RowPlan(ids, spans=(Span(len(before), 5, (1,), media("a" * 16, 3)),))
    return packing.Signature.of(plan, lambda each: each.sources[0])


def test_the_seed_draws_the_groups():
    signatures = [about([], [question, 1]) for question in range(8)]
    draws = [packing.find_groups(signatures, [7] * 8, 4, 100, seed) for seed in (0, 0, 1)]
    assert draws[0] == draws[1]
    assert {frozenset(group.rows) for group in draws[0]} != {frozenset(group.rows) for group in draws[2]}
    assert [group.saved for group in draws[0]] == [15, 15]


def test_the_summary_says_when_the_image_should_go_first():
    late, first = [about([n], [1]) for n in range(4)], [about([], [n, 1]) for n in range(4)]
    assert "about 15 more" in packing.sharing_summary(late, [7] * 4, 0, 4)
    assert "first" not in packing.sharing_summary(first, [7] * 4, 15, 4)
