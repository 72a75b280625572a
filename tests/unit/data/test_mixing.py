"""Several files give every row, mixed, and each file's share is told."""

from collections import Counter
from pathlib import Path

import pytest
from swift.dataset import load_dataset

from swift_ext.bridge.datasets.joining import file_shares
from swift_ext.bridge.datasets.skipping import reading
from swift_ext.errors import Origin
from tests.checking import check  # noqa: F401
from tests.support import chat
from tests.training import write_rows


@pytest.fixture
def files(tmp_path):
    many = [chat("Many?", str(number), channel="many") for number in range(40)]
    few = [chat("Few?", str(number)) for number in range(8)]
    return [write_rows(tmp_path / "data" / name, rows) for name, rows in (("many.jsonl", many), ("few.jsonl", few))]


def by_file(found, split="training"):
    return {Path(each["file"]).stem: (each["rows"], each["drawn"]) for each in found.files if each["split"] == split}


def test_check_gives_each_files_rows_and_share(check, files):  # noqa: F811
    found = check(files[0], dataset=files)
    assert by_file(found) == {"many": (40, 40), "few": (8, 8)}
    assert "many.jsonl: 40 rows (83%)" in found.out and "few.jsonl: 8 rows (17%)" in found.out


def test_probabilities_lose_no_row_and_repeat_none_in_validation(check, files):  # noqa: F811
    found = check(files[0], dataset=files, interleave_prob=[0.5, 0.5], split_dataset_ratio=0.25)
    assert by_file(found, "validation") == {"many": (10, 10), "few": (2, 2)}
    training = by_file(found)
    assert training["many"] == (30, 30) and training["few"][0] == 6 and training["few"][1] > 15


def test_rows_that_the_users_strategy_drops_are_named(check, files):  # noqa: F811
    found = check(files[0], dataset=files, interleave_prob=[0.5, 0.5], stopping_strategy="first_exhausted")
    dropped = [line for line, _, cause in found.named if cause == "filtered"]
    assert dropped and dropped == list(range(by_file(found)["many"][0] + 1, 41))


@pytest.mark.parametrize("probabilities", [[1, 0], [1], [0.5, 0.6], [0.000001, 0.999999]], ids=str)
def test_probabilities_that_cannot_be_followed_are_refused(check, files, probabilities):  # noqa: F811
    found = check(files[0], dataset=files, interleave_prob=probabilities)
    assert found.code == 2 and "--interleave_prob" in found.err


@pytest.mark.parametrize("as_folder", [False, True])
def test_streamed_files_are_mixed_beyond_the_shuffle_buffer(files, as_folder):
    datasets = [str(files[0].parent)] if as_folder else list(map(str, files))
    with reading(pytest.fail, shuffle_seed=1):
        stream, _ = load_dataset(datasets, streaming=True, shuffle=True, shuffle_buffer_size=1)
    origins = [Origin.of(row) for row in stream]
    assert len(origins) == len(set(origins)) == 48
    for half in (origins[:24], origins[24:]):
        assert len(Counter(origin.file for origin in half)) == 2
    assert [(Path(each.file).stem, each.rows) for each in file_shares(stream)] == [("many", 40), ("few", 8)]


def test_an_unshuffled_stream_keeps_its_order(files):
    with reading(pytest.fail):
        stream, _ = load_dataset(list(map(str, files)), streaming=True, shuffle=False)
    assert [Origin.of(row).line for row in stream] == [*range(1, 41), *range(1, 9)]
