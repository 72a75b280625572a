"""Every reader refuses deep nesting at one limit, with an error that names the row."""

import gzip
import json

import pytest
import yaml

from swift_ext.data import layouts, readers
from swift_ext.data.form import check_form
from swift_ext.errors import RowError
from swift_ext.nesting import MOST_LEVELS, check_nesting, parse_nested


def nested(levels):
    return "[" * levels + "]" * levels


def test_the_limit_itself_is_allowed():
    assert parse_nested(json.loads, nested(MOST_LEVELS))


@pytest.mark.parametrize("parse", [json.loads, yaml.safe_load])
@pytest.mark.parametrize("levels", [MOST_LEVELS + 1, 1200])
def test_past_the_limit_comes_one_error_whether_or_not_the_parser_copes(parse, levels):
    with pytest.raises(RowError, match=r"\[too_deep\] .* over 100 levels"):
        parse_nested(parse, nested(levels))


def test_aliases_are_not_followed_one_by_one():
    shared = []
    for _ in range(60):
        shared = [shared, shared]
    check_nesting(shared)
    with pytest.raises(RowError, match="too_deep"):
        parse_nested(yaml.safe_load, "a: &a [*a]")


@pytest.mark.parametrize("levels", [MOST_LEVELS, 600, 100_000])
def test_a_deep_line_is_that_rows_error(tmp_path, levels):
    path = tmp_path / "rows.jsonl.gz"
    path.write_bytes(gzip.compress(f'{{"a": 1}}\n{{"tools": {nested(levels)}}}\n{{"a": 3}}\n'.encode()))
    first, deep, last = readers.read(str(path))
    assert (first["a"], deep.cause, deep.origin.line, last["a"]) == (1, "too_deep", 2, 3)


@pytest.mark.parametrize("cell", [nested(600), nested(100_000), "[" * 150 + "'a'" + "]" * 150])
def test_a_deep_cell_is_that_rows_error(cell):
    with pytest.raises(RowError, match="too_deep"):
        layouts.parse_cells({"images": cell})


def test_json_within_a_text_has_the_same_limit():
    asked = [{"role": "user", "content": nested(600)}]
    check_form({"messages": asked, "tools": ["Not JSON", nested(5)]})
    for row in ({"messages": asked, "tools": [nested(600)]}, {"messages": [{**asked[0], "role": "tool_call"}]}):
        with pytest.raises(RowError, match="too_deep"):
            check_form(row)
