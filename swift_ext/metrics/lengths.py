"""The limits on references and replies. Edit distances take time in proportion to both lengths multiplied."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from swift_ext.errors import RowError

MOST_CHARACTERS = 100_000
"""About 30 dense pages."""
LEAST_REPLY_TOKENS = 128


def longest_in_tokens(texts: Iterable[str], tokenize: Callable[[str], Sequence[str]]) -> int:
    """The tokens in the longest of `texts`."""
    return max((len(tokenize(text)) for text in set(texts)), default=0)


def reply_limit(longest_reference: int) -> int:
    """The most tokens that a reply gets unless the user says. An untuned model might otherwise write for hours."""
    return max(LEAST_REPLY_TOKENS, 2 * longest_reference)


MOST_PLACES = 2000
"""Of boxes and points in one reference. Each is compared with each of the reply's."""


def check_reference(answers: Sequence[str]) -> None:
    """Raise a `RowError` if a row's right answers are together too long to compare with."""
    _check("reference", sum(map(len, answers)), "Split the row, such as into one for each page.")


def check_reply(reply: str) -> None:
    """Raise a `RowError` if a reply, without its reasoning, is too long to compare."""
    _check("reply", len(reply), "Shorten it, or lower --max_new_tokens.")


def check_places(count: int) -> None:
    """Raise a `RowError` if an answer has too many boxes and points to match."""
    if count > MOST_PLACES:
        detail = f"The reference has {count:,} boxes and points, and the limit for scoring is {MOST_PLACES:,}."
        raise RowError("reference_too_long", detail, "Split the row, such as into one for each part of the image.")


def _check(kind: str, length: int, remedy: str) -> None:
    if length > MOST_CHARACTERS:
        detail = f"The {kind} has {length:,} characters, and the limit for scoring is {MOST_CHARACTERS:,}."
        raise RowError(f"{kind}_too_long", detail, remedy)
