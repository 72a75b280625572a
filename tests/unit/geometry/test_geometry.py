"""Properties of the integer rules."""

from hypothesis import assume, given
from hypothesis import strategies as st
from keye_vl_utils.vision_process import smart_resize

from swift_ext.families.nemotron.tiling import tile_grid
from swift_ext.geometry import buckets, sizes, truncation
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
