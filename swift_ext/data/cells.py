"""Keeps a CSV cell's text as it is, in a spreadsheet that would run it or take it for a number or a date."""

from __future__ import annotations

import re

GUARD = "'"
"""A spreadsheet takes a cell that begins with this for text."""

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_VALUE = re.compile(rf"true|false|#\S+|(?=.*\d)([\d\s.,:/%$€£¥()+e-]|{_MONTH}|[ap]m)+", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"0|[1-9]\d{0,10}")
"""One that every spreadsheet saves as it was written."""
LONGEST_VALUE = 40


def as_cell(text: str) -> str:
    """`text` with a guard in front if it needs one."""
    return GUARD + text if _needs_guard(text.lstrip(GUARD)) else text


def from_cell(cell: str) -> str:
    """The text of a cell. A spreadsheet may have kept its guard, or dropped it."""
    return cell.removeprefix(GUARD) if _needs_guard(cell.lstrip(GUARD)) else cell


def _needs_guard(text: str) -> bool:
    looks_like_value = len(text) <= LONGEST_VALUE and _VALUE.fullmatch(text) and not _WHOLE_NUMBER.fullmatch(text)
    return bool(_FORMULA.match(text) or looks_like_value)
