"""Unreadable rows get their places back among the loaded ones."""

from datasets import Dataset

from swift_ext.data.in_order import RowsWithErrors
from swift_ext.data.skipped import FILTERED
from swift_ext.errors import ORIGIN_KEY, Origin, RowError


def test_each_error_stands_once_at_its_line_and_within_its_file():
    rows = Dataset.from_dict({ORIGIN_KEY: ["b:2", "b:4", "a:1", "a:3"]})
    broken = [("a", 2), ("b", 5), ("b", 1), ("only_broken", 1), ("b", 3), ("b", 1)]
    errors = [RowError("invalid_json", "Cut short.", "", Origin(*place)) for place in broken]
    errors.append(RowError(FILTERED, "By choice.", "", Origin("a", 4)))
    joined = RowsWithErrors(rows, errors)
    found = [f"{row.origin}{'!' if row.error else ''}" for row in joined]
    assert found == ["b:1!", "b:2", "b:3!", "b:4", "b:5!", "a:1", "a:2!", "a:3", "only_broken:1!"]
    assert len(joined) == len(found)
