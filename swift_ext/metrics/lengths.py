"""The limit on the texts that a metric compares. Edit distances take time in proportion to both lengths multiplied."""

from __future__ import annotations

from collections.abc import Sequence

from swift_ext.errors import RowError

MOST_CHARACTERS = 100_000
"""About 30 dense pages."""


def check_reference(answers: Sequence[str]) -> None:
    """Raise a `RowError` if a row's right answers are together too long to compare with."""
    _check("reference", sum(map(len, answers)), "Split the row, such as into one for each page.")


def check_reply(reply: str) -> None:
    """Raise a `RowError` if a reply, without its reasoning, is too long to compare."""
    _check("reply", len(reply), "Shorten it, or lower --max_new_tokens.")


def _check(kind: str, length: int, remedy: str) -> None:
    if length > MOST_CHARACTERS:
        detail = f"The {kind} has {length:,} characters, and the limit for scoring is {MOST_CHARACTERS:,}."
        raise RowError(f"{kind}_too_long", detail, remedy)
