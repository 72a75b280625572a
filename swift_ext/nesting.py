"""The one limit on how deeply lists and objects may nest, in rows, configs and annotation files.

Copying or printing a value takes a few of Python's 1,000 stack frames for each level, in every library on its way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from swift_ext.errors import Origin, RowError

MOST_LEVELS = 100
_HOLDERS = (dict, list, tuple)

Source = TypeVar("Source")
Value = TypeVar("Value")


def too_deep(origin: Origin | None = None) -> RowError:
    """The error for a value that nests beyond the limit."""
    return RowError(
        "too_deep", f"Lists and objects are nested over {MOST_LEVELS} levels deep.", "Flatten them.", origin
    )


def check_nesting(value: object) -> None:
    """Raise `too_deep` if `value` nests beyond the limit, or holds itself, as YAML's aliases let it."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        # By identity, since aliases can name one list a billion times.
        holders = {id(each): each for each in level if isinstance(each, _HOLDERS)}
        if not holders:
            return
        level = []
        for holder in holders.values():
            level += holder.values() if isinstance(holder, dict) else holder
    raise too_deep()


def parse_nested(parse: Callable[[Source], Value], source: Source) -> Value:
    """Return `parse(source)`, or raise `too_deep`, also where the parser itself runs out of stack."""
    try:
        value = parse(source)
    except RecursionError:
        raise too_deep() from None
    check_nesting(value)
    return value
