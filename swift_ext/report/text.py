"""Text for the terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """A dataset's text must not move the cursor or change the colours."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
