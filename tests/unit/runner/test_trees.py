"""Which rows share what, and the packs that they go into."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_ext.geometry import packing
from swift_ext.geometry.plan import RowPlan, Span
from swift_ext.runner.prefixes import Tokens, TokensFile, common_length
from swift_ext.runner.trees import find_groups, sharing_summary
from tests.unit.geometry.test_geometry import media, rows


def start_of(plan):
    return Tokens.of(plan, lambda each: each.sources[0].encode().hex()).shareable()


def written(*parts):
    """A row of lists of ids, and of names that each stand for an image of five tokens."""
    ids, spans = [], []
    for part in parts:
        if isinstance(part, str):
            spans.append(Span(len(ids), 5, (1,), media(part, 3)))
        ids += [30, 100, 100, 100, 30] if isinstance(part, str) else part
    return RowPlan(ids, spans=tuple(spans))


def grouped(plans, most, seed=0):
    return find_groups([*map(start_of, plans)], [*map(len, plans)], most, 10**6, seed)


@given(
    st.lists(rows(), min_size=1, max_size=30), st.integers(1, 5), st.integers(60, 120), st.integers(1, 4), st.booleans()
)
def test_packs_hold_every_row_once_and_share_only_what_is_common(plans, most, capacity, ranks, in_order):
    lengths, starts = [len(plan) for plan in plans], TokensFile()
    for plan in plans:
        starts.append(start_of(plan))
    groups = find_groups(starts, lengths, most, capacity, seed=0)
    assert groups == find_groups([*map(start_of, plans)], lengths, most, capacity, seed=0)
    packs = packing.divisible(packing.fill_packs(groups, lengths, capacity, in_order), lengths, ranks)
    assert sorted(row for pack in packs for group in pack for row in group.rows) == list(range(len(plans)))
    assert len(packs) % ranks == 0 or len(packs) == len(plans)
    for pack in packs:
        assert 0 < sum(group.cost(lengths) for group in pack) <= capacity
        for group in [*pack, *(each.only(lambda row: row % 2) for each in pack)]:
            assert len(group.rows) <= most
            for (before, row), shared in zip(pairwise(group.rows), group.shared, strict=True):
                assert plans[before].ids[:shared] == plans[row].ids[:shared]
                assert shared <= common_length(starts[before], starts[row]) < min(lengths[before], lengths[row])
                assert not any(span.start < shared < span.end for span in plans[row].spans)


def test_the_seed_draws_the_groups():
    plans = [written("a", [question, 1]) for question in range(8)]
    draws = [grouped(plans, 4, seed) for seed in (0, 0, 1)]
    assert draws[0] == draws[1]
    assert {frozenset(group.rows) for group in draws[0]} != {frozenset(group.rows) for group in draws[2]}
    assert [group.saved for group in draws[0]] == [15, 15]


@pytest.mark.parametrize("system", [100, 1500, 50_000])
def test_a_system_prompt_of_any_length_and_each_page_behind_it_are_computed_once(system):
    plans = [written([7] * system, page, [question, 1]) for page in "ab" for question in range(4)]
    (group,) = grouped(plans, 8)
    assert group.cost([*map(len, plans)]) == system + 2 * 5 + 8 * 2


def test_a_trajectory_costs_about_its_last_row():
    steps = [part for step in range(15) for part in (f"screen {step}", [step, 2, 3])]
    plans = [written(*steps[: 2 * count]) for count in range(1, 16)]
    (group,) = grouped(plans, 15)
    assert group.cost([*map(len, plans)]) == len(plans[-1]) + 14


def test_the_summary_says_when_the_image_should_go_first():
    late, first = [written([n], "a", [1]) for n in range(4)], [written("a", [n, 1]) for n in range(4)]
    assert "about 15 more" in sharing_summary([*map(start_of, late)], [7] * 4, 0, 4)
    assert "first" not in sharing_summary([*map(start_of, first)], [7] * 4, 15, 4)


def test_long_text_after_the_last_image_branches_too():
    plans = [written("a", [turn] * 100, [question, 1]) for turn in (4, 5) for question in range(3)]
    (group,) = grouped(plans, 6)
    assert group.cost([*map(len, plans)]) == 5 + 2 * 100 + 6 * 2
