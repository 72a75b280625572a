"""Packs, rounds and the record of progress, as pure functions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.geometry.plan import RowPlan
from swift_ext.runner.prefixes import Tokens
from swift_ext.runner.progress import PROGRESS_FILE, Progress
from swift_ext.runner.sampler import ENOUGH_TO_BALANCE, Dealing
from swift_ext.runner.schedule import Options, schedule


@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 5))
def test_rounds_deal_every_place_once(count, batch_size, ranks):
    rounds = Dealing(batch_size, ranks).rounds(count)
    batches = [[places[rank::ranks] for rank in range(ranks)] for places in rounds]
    assert sorted(place for each in batches for batch in each for place in batch) == list(range(count))
    assert all(0 < max(map(len, each)) <= batch_size for each in batches)
    assert len(rounds) == len(Dealing(batch_size * ranks).rounds(count))
    assert len(Dealing(batch_size, ranks, drop_last=True).rounds(count)) == count // (batch_size * ranks)


@pytest.mark.parametrize(
    ("options", "packs", "saved", "obstacle"),
    [
        ({"packing": True}, 1, 240, ""),
        ({"packing": True, "ranks": 2}, 2, 160, ""),
        ({"packing": True, "full_logits": True}, 4, 0, "this run's loss needs full logits"),
        ({}, 4, 0, "--packing is off"),
    ],
)
def test_a_schedule_shares_where_it_can(options, packs, saved, obstacle):
    options = Options(capacity=150, share=4, **options)
    planned = schedule([82] * 4, [Tokens.of(RowPlan([7] * 80 + [n])) for n in range(4)], options)
    assert (len(planned.packs), planned.saved, options.obstacle) == (packs, saved, obstacle)
    assert planned.sharing == (1 if obstacle else 4)


def test_progress_is_saved_whole(tmp_path):
    assert Progress.load(tmp_path) is None
    done = np.arange(13) % 3 == 0
    Progress(2, done, "hash", Options().described()).save(tmp_path)
    loaded = Progress.load(tmp_path)
    assert (loaded.epoch, loaded.data, loaded.packing) == (2, "hash", Options().described())
    assert loaded.done.tolist() == done.tolist()
    (tmp_path / PROGRESS_FILE).write_text('{"format": 2}')
    with pytest.raises(SetupError, match="ignore_data_skip"):
        Progress.load(tmp_path)


def test_a_row_is_named_once_by_all_processes_and_only_a_broken_one_is_fatal(tmp_path):
    long, gone = (RowError(cause, "Found.", "Mend it.", Origin("a.jsonl", 1)) for cause in ("too_long", "missing_file"))
    for skipped in (SkippedRows(tmp_path, strict=True), SkippedRows(tmp_path, strict=True)):
        skipped.skip(long)
        with pytest.raises(RowError, match="missing_file"):
            skipped.skip(gone)
    assert len(skipped.path.read_text().splitlines()) == 1 and skipped.counts() == {"too_long": 1}


@given(st.integers(0, 300), st.integers(1, 4), st.integers(2, 4), st.integers(1, 20), st.integers(0, 9))
def test_balancing_keeps_every_item_and_a_large_steps_own(count, batch_size, ranks, accumulation, seed):
    rng = np.random.default_rng(seed)
    order, work = rng.permutation(count).tolist(), rng.lognormal(size=count).tolist()
    dealt = Dealing(batch_size, ranks).balanced(order, work, accumulation, seed)
    assert sorted(dealt) == sorted(order)
    step = batch_size * ranks * accumulation
    if batch_size * accumulation >= ENOUGH_TO_BALANCE:
        assert all({*dealt[at : at + step]} == {*order[at : at + step]} for at in range(0, count, step))


@pytest.mark.parametrize(("batch_size", "ranks", "accumulation"), [(1, 2, 1), (1, 8, 2), (4, 4, 1), (2, 8, 16)])
def test_balanced_ranks_hardly_wait_for_each_other(batch_size, ranks, accumulation):
    """Every round lasts as long as its busiest rank. The rows are photos, pages and text."""
    rng, dealing = np.random.default_rng(0), Dealing(batch_size, ranks)
    work = rng.choice([450, 1300, 250], 4096, p=[0.55, 0.25, 0.2]) * rng.uniform(0.7, 1.3, 4096)

    def time(order):
        return work[order].reshape(-1, batch_size, ranks).sum(1).max(1).sum() * ranks / work.sum()

    order = list(range(len(work)))
    assert time(dealing.balanced(order, work.tolist(), accumulation, 0)) < 1.05 < 1.25 < time(order)
