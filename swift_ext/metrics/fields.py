"""Compares JSON field by field. A field is a value that holds no others, named by its path."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from swift_ext.metrics.tally import MAIN, Share, Tally

Path = tuple[str | int, ...]
Fields = dict[Path, object]

FAULTS = ("unparsable", "invented")
"""The parts of which less is better."""
FIELD = "field "
"""Begins the name of the part for one field."""


def read_fields(text: str, *, within_prose: bool = False) -> Fields | None:
    """The fields of the JSON object or list in `text` or in its code fence. None if there is none."""
    fence = re.search(r"```[A-Za-z]*(.*?)(```|\Z)", text, re.DOTALL)
    for candidate in (text, fence[1]) if fence else (text,):
        if not (start := re.search(r"[{\[]", candidate)):
            continue
        try:
            value, end = json.JSONDecoder().raw_decode(candidate, start.start())
            if within_prose or not (candidate[: start.start()] + candidate[end:]).strip():
                return dict(_leaves(value, ()))
        except (ValueError, RecursionError):
            continue
    return None


def json_fields(reply: str, answers: Sequence[str]) -> Tally:
    """The share of an answer's fields that the reply has right, with each field's own share."""
    found = read_fields(reply, within_prose=True)
    tallies = [_compare(found, wanted) for wanted in map(read_fields, answers) if wanted is not None]
    return max(tallies, key=lambda tally: tally[MAIN].amount / tally[MAIN].total, default={})


def _compare(found: Fields | None, wanted: Fields) -> Tally:
    given = found or {}
    right = Counter(_name(path) for path, value in wanted.items() if path in given and _same(given[path], value))
    totals = Counter(map(_name, wanted))
    # An empty list where the answer has entries is a lack, and no invention.
    known = {path[:length] for path in wanted for length in range(len(path) + 1)}
    return {
        MAIN: Share(right.total(), len(wanted)),
        "unparsable": Share(found is None),
        "invented": Share(len(given.keys() - known), len(given)),
        **{FIELD + name: Share(right[name], total) for name, total in totals.items()},
    }


def _leaves(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    if not value or not isinstance(value, dict | list):
        yield path, value.strip() if isinstance(value, str) else value
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(each, (*path, key))


def _same(given: object, wanted: object) -> bool:
    """Python takes `true` for 1, and JSON does not."""
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def _name(path: Path) -> str:
    """A list's entries share one name, such as `items[].price`."""
    return "".join("[]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".") or "(empty)"
