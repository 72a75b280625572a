"""What a row says is right: its answers, with their boxes, points and tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from swift_ext.errors import SOURCE_KEY, Origin, RowError
from swift_ext.metrics import lengths
from swift_ext.metrics.boxes import Match, Target, match_boxes
from swift_ext.metrics.calls import Call, read_calls, with_targets
from swift_ext.metrics.fields import fields_of, reference_document
from swift_ext.metrics.objects import Notation, Objects
from swift_ext.metrics.places import Box, Corners, Places
from swift_ext.metrics.replies import unboxed, without_reasoning

Columns = Mapping[str, Any]
Message = dict[str, Any]

REPLY_COLUMNS = ("response", "output", "completion")
TRUTH_COLUMNS = ("labels", "answer", "ground_truth", "gt_answer", "correct_answer", "solution", "answers")
"""Beside one of these, a column of replies holds a model's."""
_DENIAL = re.compile(r"\b(no|none|not|nothing|nowhere|absent|cannot|null|n/a)\b|n['’]t\b|[没无未不]", re.IGNORECASE)


@dataclass(frozen=True)
class Reference:
    """The right answers to one row, without their reasoning and trimmed. Boxes, points and calls are the first's."""

    answers: tuple[str, ...]
    boxes: tuple[Box, ...] = ()
    row: Columns = field(default_factory=dict)
    """All the row's columns, for a metric of your own."""
    names_follow: bool = False
    """Whether the answer names each box after it, and not before."""
    points: tuple[Box, ...] = ()
    targets: tuple[Target, ...] = ()
    """Where a reply should point: one for each box and point."""
    calls: tuple[Call, ...] = ()
    nothing_to_find: bool = False
    """Whether the answer says that there is no box or point."""
    votes: tuple[str, ...] = ()
    """The answers with their repeats."""
    written: str = ""
    """The first answer with all that stands around its `\\boxed{}`."""
    others: tuple[Reference, ...] = ()
    """Each further answer, as a reference of its own."""
    notation: Notation = Notation()
    """How the model writes this row's boxes."""

    @property
    def text(self) -> str:
        """The first answer."""
        return self.answers[0]

    @property
    def each(self) -> tuple[Reference, ...]:
        """One reference for each right answer."""
        return (self, *self.others)

    @classmethod
    def of(
        cls,
        given: Reference | str | Sequence[object] | Columns,
        notation: Notation | None = None,
        *,
        reply_first: bool = False,
    ) -> Reference:
        """From an answer, a list of answers, or a dataset row.

        A row's answer is its `solution`, else its last reply, else its `answer`, else its `objects`. An `answers`
        column adds more. `notation` is needed where `objects` holds boxes in pixels. With `reply_first`, the last
        reply comes before the `solution`.
        """
        if isinstance(given, Reference):
            return given
        row = given if isinstance(given, Mapping) else _as_row(given)
        try:
            return _of_row(row, notation or Notation(), reply_first)
        except RowError as error:
            error.origin = error.origin or Origin.of(row)
            raise

    def places(self, reply: str, *, pairs_are_points: bool = False) -> Places:
        """Read the boxes and points of `reply`, under this answer's names."""
        known = [each.name for each in (*self.boxes, *self.points)]
        return Places(reply, known, names_follow=self.names_follow, pairs_are_points=pairs_are_points)

    def match(self, reply: str) -> list[Match]:
        """The boxes of `reply`, each with the true box that it stands for in the answer that it is nearest to."""
        options = [match_boxes(each.places(reply).boxes, each.boxes) for each in self.each]
        return max(options, key=lambda matches: sum(match.overlap for match in matches))


def split_reply(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """Split a conversation into its prompt and its last reply: an assistant's text, its tool calls, or both."""
    start = len(messages)
    while start and messages[start - 1].get("role") == "tool_call":
        start -= 1
    if start and messages[start - 1].get("role") == "assistant":
        start -= 1
    return list(messages[:start]), list(messages[start:])


def reply_text(reply: Sequence[Message]) -> str:
    """Return the messages of a reply as one text, with each tool call as JSON in `<tool_call>` tags."""
    pieces = []
    for message in reply:
        content, calls = message.get("content"), list(message.get("tool_calls") or ())
        if message["role"] == "tool_call":
            calls = [content]
        elif content is not None:
            pieces.append(_text(content))
        pieces += [f"<tool_call>\n{_text(call)}\n</tool_call>" for call in calls]
    return "\n".join(filter(None, pieces))


def named_columns(row: Columns) -> dict[str, Any]:
    """Return the row's columns by their names in lower case, also those that became its messages."""
    columns = {**(row.get(SOURCE_KEY) or {}), **row}
    return {name.lower(): value for name, value in columns.items() if value is not None}


def truth_column(row: Columns) -> str | None:
    """Return the column that holds the right answer in a row whose last reply is a model's. None for other rows."""
    columns = named_columns(row)
    if not columns.keys() & REPLY_COLUMNS:
        return None
    if {"file", "line", "response"} <= columns.keys():
        # `infer` wrote this row, and left `labels` empty if it had no reply.
        return "labels"
    # ChartQA lists its answer under `label`. A single label is a class, or KTO's verdict.
    listed = ["label"] if isinstance(columns.get("label"), list) else []
    return next((name for name in (*TRUTH_COLUMNS, *listed) if name in columns), None)


def _as_row(given: str | Sequence[object]) -> Columns:
    if isinstance(given, list | tuple) and _are_numbers(given) and len(given) != 4:
        # Two numbers are a point, or two answers.
        return {"solution": given if len(given) == 2 else None, "answers": given}
    return {"solution": given}


def _of_row(row: Columns, notation: Notation, reply_first: bool) -> Reference:
    prompt, reply = split_reply(row.get("messages") or ())
    objects = Objects(row, "".join(_text(message.get("content")) for message in prompt), notation)
    columns = named_columns(row)
    if column := truth_column(row):
        replied = [] if column == "answers" else _texts(columns.get(column))
    else:
        replied = [reply_text(reply)] if reply else []
    votes = _several(columns.get("answers"))
    solution = [] if replied and reply_first else _texts(row.get("solution"))
    texts = [*(solution or replied or _texts(columns.get("answer"))), *votes]
    # A blank among other answers is a gap in the table.
    texts = [text for text in texts if text.strip()] or texts or objects.as_answer()
    if not texts:
        remedy = 'End "messages" with the right reply, or add a "solution".'
        raise RowError("no_reference", "The row has no answer to compare with.", remedy)
    distinct = list(dict.fromkeys(texts))
    lengths.check_reference([text.rpartition("</think>")[2] for text in distinct])
    read = {text: _of_answer(text, row, objects) for text in distinct}
    first, *others = read.values()
    answers = tuple(dict.fromkeys(each.text for each in read.values()))
    voted = tuple(read[text].text for text in votes or texts if text in read)
    return replace(first, answers=answers, votes=voted, others=tuple(others), notation=notation)


def _of_answer(given: str, row: Columns, objects: Objects) -> Reference:
    written = without_reasoning(objects.fill(given))
    text = unboxed(written)
    places, names_follow = objects.places_in(given)
    lengths.check_places(len(places))
    tagged = {place.taught: place for place in places if place.taught}

    def target_of(corners: Corners, by_key: bool) -> Target | None:
        if corners not in tagged and not by_key:
            return None
        return objects.target(replace(tagged.get(corners, Box(corners)), name=""), given)

    return Reference(
        (text,),
        tuple(place for place in places if not place.is_point),
        row,
        names_follow,
        points=tuple(place for place in places if place.is_point),
        targets=tuple(objects.target(place, given) for place in places),
        calls=tuple(with_targets(call, target_of, bool(row.get("images"))) for call in read_calls(text)),
        nothing_to_find=not places and (objects.are_none or not given.strip() or _denies(text)),
        written=written,
    )


def _denies(text: str) -> bool:
    """Whether an answer without a box says so, rather than holding one that cannot be read."""
    if len(re.findall(r"\d+", text)) > 2:
        return False
    document = reference_document(text)
    is_empty = document is not None and any(value in ([], {}, None) for value in fields_of(document).values())
    return is_empty or bool(_DENIAL.search(text))


def _texts(value: object) -> list[str]:
    """Return the answers in a column for one answer. A list of texts is several, and any other list is one."""
    if value is None:
        return []
    if isinstance(value, list | tuple) and any(isinstance(each, str) for each in value):
        return _several(value)
    return [_text(value)]


def _several(value: object) -> list[str]:
    """Return the answers in a column for several. VQAv2 has an object for each."""
    entries = value if isinstance(value, list | tuple) else [value]
    answers = [each.get("answer", each) if isinstance(each, dict) else each for each in entries]
    return [_text(each) for each in answers if each is not None]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _are_numbers(values: Sequence[object]) -> bool:
    return bool(values) and all(isinstance(each, Real) for each in values)
