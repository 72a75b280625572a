"""Finds the JSON objects and lists that stand in a text, in one pass over it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from swift_ext.nesting import parse_nested

Json: TypeAlias = "dict[str, Json] | list[Json] | str | float | bool | None"

_START = re.compile(r'\{(?=\s*["}])|\[')
_TOKEN = re.compile(r'[{}\[\]]|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|[\s,:\d.eE+-]+|true|false|null')
_AFTER_KEY = re.compile(r"""["']: ?\Z""")


class Document(NamedTuple):
    """An object or a list, and where it stands in its text."""

    value: Json
    start: int
    end: int


def documents(text: str) -> Iterator[Document]:
    """Yield each outermost object or list. What lies within a broken one is no document."""
    end = 0
    while opening := _START.search(text, end):
        start = opening.start()
        end, closed = _reach(text, start)
        if not closed or _AFTER_KEY.search(text[max(start - 3, 0) : start]):
            continue
        try:
            yield Document(parse_nested(json.loads, text[start:end]), start, end)
        except ValueError:
            continue


def _reach(text: str, start: int) -> tuple[int, bool]:
    """Return where JSON's tokens end from `start` on, and whether they closed its bracket.

    Trying the parser at each bracket would take quadratic time.
    """
    depth, end = 0, start
    while token := _TOKEN.match(text, end):
        end = token.end()
        if token[0] in ("{", "["):
            depth += 1
        elif token[0] in ("}", "]"):
            depth -= 1
            if not depth:
                return end, True
    return end, False
