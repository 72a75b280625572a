"""Compares JSON field by field. A field is a value that holds no others, named by its path."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from swift_ext.metrics.documents import Document, Json, documents
from swift_ext.metrics.replies import composed
from swift_ext.metrics.tally import MAIN, Share, Tally

Path = tuple[str | int, ...]
Fields = dict[Path, Json]

FAULTS = ("unparsable", "invented")
"""The parts of which less is better."""
WHOLE = "whole"
"""The part that counts documents with every field right and none invented."""
FIELD = "field "
"""Begins the name of the part for one field."""

_OPEN_FENCE = re.compile(r"```[A-Za-z0-9]*\s*\Z")


def reference_document(answer: str, *, within_prose: bool = True) -> Json:
    """Return the object or list that a right answer is, or has in a code fence. None if there is none.

    An object also counts `within_prose`. A list there is more often a citation or a box.
    """
    candidates = []
    for document in documents(answer):
        is_object = isinstance(document.value, dict) and bool(document.value)
        if document.end - document.start == len(answer) or _is_fenced(document, answer) or (within_prose and is_object):
            candidates.append(document)
    return _likeliest(candidates, answer, dict)


def json_fields(reply: str, answers: Sequence[str]) -> Tally:
    """The share of an answer's fields that the reply has right, with each field's own share."""
    found = list(documents(reply))
    given: dict[type, Json] = {kind: _likeliest(found, reply, kind) for kind in (dict, list)}
    tallies = []
    for wanted in map(reference_document, answers):
        if isinstance(wanted, dict | list):
            tallies.append(_compare(given[type(wanted)], fields_of(wanted)))
    return max(tallies, key=lambda tally: (tally[MAIN].amount / tally[MAIN].total, tally[WHOLE]), default={})


def _likeliest(candidates: Sequence[Document], text: str, kind: type) -> Json:
    """Pick the document that is meant. How right it is plays no part, or a reply could list guesses."""

    def rank(document: Document) -> tuple[bool, bool, int, int]:
        size = len(fields_of(document.value)) if document.value else 0
        return isinstance(document.value, kind), _is_fenced(document, text), size, document.start

    return max(candidates, key=rank).value if candidates else None


def _is_fenced(document: Document, text: str) -> bool:
    return bool(_OPEN_FENCE.search(text, max(document.start - 40, 0), document.start))


def _compare(document: Json, wanted: Fields) -> Tally:
    given = {} if document is None else fields_of(document)
    right = Counter(_name(path) for path, value in wanted.items() if path in given and _same(given[path], value))
    totals = Counter(map(_name, wanted))
    # An empty list where the answer has entries is a lack, and no invention.
    known = {path[:length] for path in wanted for length in range(len(path) + 1)}
    invented = len(given.keys() - known)
    return {
        MAIN: Share(right.total(), len(wanted)),
        WHOLE: Share(right.total() == len(wanted) and not invented),
        "unparsable": Share(document is None),
        "invented": Share(invented, len(given)),
        **{FIELD + name: Share(right[name], total) for name, total in totals.items()},
    }


def fields_of(value: Json) -> Fields:
    """Return each field of `value` by its path."""
    return dict(_leaves(value, ()))


def same_value(given: Json, wanted: Json) -> bool:
    """Whether two values have the same fields."""
    left, right = fields_of(given), fields_of(wanted)
    return left.keys() == right.keys() and all(_same(left[path], right[path]) for path in left)


def _leaves(value: Json, path: Path) -> Iterator[tuple[Path, Json]]:
    if isinstance(value, str):
        yield path, composed(value).strip()
    elif value and isinstance(value, dict):
        for key, each in value.items():
            yield from _leaves(each, (*path, composed(key)))
    elif value and isinstance(value, list):
        for index, each in enumerate(value):
            yield from _leaves(each, (*path, index))
    else:
        yield path, value


def _same(given: Json, wanted: Json) -> bool:
    """Python takes `true` for 1, and JSON does not."""
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def _name(path: Path) -> str:
    """A list's entries share one name, such as `items[].price`."""
    return "".join("[]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".") or "(empty)"
