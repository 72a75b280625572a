"""Reads a row's several right answers, which may be the votes of several people, and picks the one to train on."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from typing import TypeGuard

from swift_ext.nesting import parse_nested

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)+\]")
"""As Python prints one, or as NumPy does, without commas."""


def is_list_of_texts(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def as_votes(value: object) -> object:
    """The column `answers` as a list of texts, where it lists texts, numbers or VQAv2's objects."""
    if not isinstance(value, list):
        return value
    votes = []
    for each in value:
        vote = each.get("answer") if isinstance(each, dict) else each
        if not isinstance(vote, str | int | float):
            return value
        votes.append(vote if isinstance(vote, str) else json.dumps(vote))
    return votes


def commonest_first(votes: list[str]) -> list[str]:
    """The votes, led by the commonest. Spellings that differ only in case or spacing count together."""
    alike, spelled = Counter(map(_plain, votes)), Counter(votes)
    return sorted(votes, key=lambda vote: (not vote.strip(), -alike[_plain(vote)], -spelled[vote]))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def listed_in_cell(cell: object, json_too: bool) -> object:
    """The list that a CSV cell spells, or else the cell. Without `json_too`, JSON stays text: a reply may be JSON."""
    if not isinstance(cell, str) or not cell.lstrip().startswith("["):
        return cell
    text = cell.strip()
    try:
        value = parse_nested(json.loads, text)
    except json.JSONDecodeError:
        return _python_list(text, cell, json_too)
    return value if json_too else cell


def _python_list(text: str, cell: str, of_any_kind: bool) -> object:
    try:
        if _LIST_OF_TEXTS.fullmatch(text):
            return [ast.literal_eval(each) for each in re.findall(_QUOTED, text)]
        return parse_nested(ast.literal_eval, text) if of_any_kind else cell
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return cell
