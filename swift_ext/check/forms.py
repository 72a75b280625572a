"""The form of a reply, and the replies that break the form of the rest."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from swift_ext.nesting import parse_nested

FEWEST_ROWS = 4
"""Fewer replies than this have no form in common."""
MOST, NEARLY_ALL = 0.75, 0.9
"""The shares of the replies that must agree: on JSON and its fields, and on anything looser."""
DEEPEST, MOST_FIELDS = 4, 200
"""How much of a JSON reply is compared."""
LABEL_WORDS, LABEL_CHARACTERS = 3, 40
"""A reply up to this long may be a class's name."""

OBJECT, LIST, FENCED, BROKEN = "a JSON object", "a JSON list", "JSON in a code block", "broken JSON"
BOXES, NUMBER, LABEL, PHRASE, SENTENCE = "boxes", "a number", "a short label", "a phrase", "a sentence"
_JSON = (OBJECT, LIST, FENCED)
_TYPES = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class Field(NamedTuple):
    """A key of a JSON object, such as `price` within `items[].`."""

    within: str
    name: str
    kind: str
    """Empty for null, and "absent" where another object in the same list lacks the key."""


@dataclass(frozen=True, slots=True)
class Form:
    """What a reply looks like, without its content. Equal forms are judged once."""

    kind: str
    fields: frozenset[Field] = frozenset()
    label: str = ""
    """The reply itself, if it may be a class's name."""

    @classmethod
    def of(cls, reply: str) -> Form:
        text = reply.rpartition("</think>")[2].strip()
        fenced = _FENCE.fullmatch(text)
        code = fenced[1].strip() if fenced else text
        if code.startswith(("{", "[")):
            try:
                value = parse_nested(json.loads, code.replace("<bbox>", "0"))
            except ValueError:
                return cls(BROKEN)
            kind = FENCED if fenced else OBJECT if isinstance(value, dict) else LIST
            return cls(kind, frozenset(_fields([value], "", DEEPEST)))
        if "<bbox>" in text:
            return cls(BOXES)
        if _NUMBER.fullmatch(text):
            return cls(NUMBER)
        words = len(text.split(maxsplit=3 * LABEL_WORDS))
        if words <= LABEL_WORDS and len(text) <= LABEL_CHARACTERS:
            return cls(LABEL, label=text)
        return cls(PHRASE if words <= 2 * LABEL_WORDS else SENTENCE)


def _fields(values: list[object], within: str, depth: int) -> Iterator[Field]:
    """The fields of the objects that stand at one place in a reply."""
    if not depth:
        return
    if items := [item for value in values if isinstance(value, list) for item in value]:
        yield from _fields(items, f"{within.removesuffix('.')}[].", depth - 1)
    objects = [value for value in values if isinstance(value, dict)]
    names = list(dict.fromkeys(name for each in objects for name in each))
    if objects:
        yield Field(within, "", "")
    for name in names[:MOST_FIELDS]:
        present = [each[name] for each in objects if name in each]
        if len(present) < len(objects):
            yield Field(within, name, "absent")
        for kind in set(map(type, present)):
            yield Field(within, name, _TYPES.get(kind, ""))
        yield from _fields(present, f"{within}{name}.", depth - 1)


def odd_forms(counts: Mapping[Form, int], one_question: bool) -> dict[Form, str]:
    """What is wrong with each form that breaks the habit of the rest.

    Replies to different questions may well differ, so among those only JSON is expected to keep its form.
    """
    kinds = Counter[str]()
    for form, count in counts.items():
        kinds[form.kind] += count
    total, (usual, most) = kinds.total(), kinds.most_common(1)[0]
    as_json = sum(kinds[kind] for kind in _JSON)
    odd = _odd_fields({form: count for form, count in counts.items() if form.kind in _JSON})
    if one_question and total >= FEWEST_ROWS:
        odd |= _odd_spellings(counts)
    unexpected = _unexpected_kinds(usual, most / (total - kinds[BROKEN] or 1), one_question)
    for form in counts:
        if form.kind == BROKEN and as_json >= max(kinds[BROKEN], total / 10):
            odd[form] = f"The reply is not valid JSON, unlike {as_json:,} of the {total:,} like it."
        elif form.kind in unexpected and total >= FEWEST_ROWS:
            odd[form] = f"The reply is {form.kind}, and {most:,} of the {total:,} like it are {usual}."
    return odd


def _unexpected_kinds(usual: str, share: float, one_question: bool) -> set[str]:
    others = {*_JSON, BOXES, NUMBER, LABEL, PHRASE, SENTENCE} - {usual}
    if usual in _JSON and share >= (MOST if one_question else (MOST + NEARLY_ALL) / 2):
        return others
    if not one_question or share < NEARLY_ALL:
        return set()
    return {NUMBER: others, LABEL: {*_JSON, BOXES, SENTENCE}}.get(usual, set())


def _odd_fields(counts: Mapping[Form, int]) -> dict[Form, str]:
    """Replies that lack a field that most have, or give it a value of another type."""
    holders, typed = Counter[tuple[str, str]](), defaultdict[tuple[str, str], Counter[str]](Counter)
    for form, count in counts.items():
        holders.update(dict.fromkeys({field[:2] for field in form.fields}, count))
        for within, name, kind in form.fields:
            if kind not in ("", "absent"):
                typed[within, name][kind] += count
    usual: dict[str, list[str]] = defaultdict(list)
    for (within, name), count in sorted(holders.items()):
        if name and holders[within, ""] >= FEWEST_ROWS and count >= MOST * holders[within, ""]:
            usual[within].append(name)

    def faults(form: Form) -> Iterator[str]:
        held = {field[:2] for field in form.fields} - {field[:2] for field in form.fields if field.kind == "absent"}
        for within in sorted({field.within for field in form.fields}):
            for name in usual.get(within, ()):
                if (within, name) not in held:
                    others = f"{holders[within, name]:,} of the {holders[within, '']:,} like it"
                    yield f"The reply lacks the field {within}{name}, which {others} have."
        for within, name, kind in sorted(form.fields):
            kinds = typed.get((within, name))
            if kinds and kind in kinds:
                common, most = kinds.most_common(1)[0]
                if kind != common and most >= NEARLY_ALL * kinds.total():
                    yield f"The field {within}{name} is {kind}, and in {most:,} other replies {common}."

    return {form: fault for form in counts if (fault := next(faults(form), None))}


def _odd_spellings(counts: Mapping[Form, int]) -> dict[Form, str]:
    """Labels such as "Cat." where nearly all the others say "cat"."""
    spellings: dict[str, Counter[Form]] = defaultdict(Counter)
    for form, count in counts.items():
        if form.label:
            spellings[form.label.casefold().rstrip(".! ")][form] = count
    odd = {}
    for forms in spellings.values():
        usual, most = forms.most_common(1)[0]
        for form in forms.keys() - {usual} if most >= NEARLY_ALL * forms.total() else ():
            odd[form] = f"The reply is spelled {form.label!r}, and in {most:,} other rows {usual.label!r}."
    return odd
