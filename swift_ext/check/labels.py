"""Reads the labels: rows that repeat, one prompt with different replies, and replies that break the form of the rest.

Each row is reduced to a few hashes as it is planned, so comparing them all is one pass.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from swift_ext.check.forms import FEWEST_ROWS, Form, odd_forms
from swift_ext.data.groups import leak
from swift_ext.data.records import Message, Record
from swift_ext.errors import Origin, RowError

CONTEXT = ("tools", "chat_template_kwargs")
"""The columns besides its messages that a reply may depend on."""
OTHER_SIDES = ("rejected_response", "rejected_messages", "positive_messages", "negative_messages", "label", "solution")
"""The columns in which rows for preferences, rewards and embedding differ."""
QUOTED = 60


@dataclass(frozen=True, slots=True)
class Label:
    """What one row asks and teaches, as hashes."""

    whole: bytes
    prompt: bytes
    """All that comes before the last reply, with its media."""
    question: bytes
    """The prompt's text alone."""
    reply: bytes
    start: str
    """How the reply begins."""
    form: Form | None
    """None where the reply is not what the row teaches."""
    has_media: bool

    @classmethod
    def of(cls, row: Record, media_keys: Sequence[str], teaches_reply: bool) -> Label:
        """`media_keys` identify the row's images and clips, in order."""
        messages = row["messages"]
        replies = list(takewhile(lambda each: each["role"] in ("assistant", "tool_call"), reversed(messages)))[::-1]
        asked = messages[: len(messages) - len(replies)]
        objects_asked, objects_answered = _divide_objects(row.get("objects") or {}, asked)
        question = _hash([_texts(asked), *map(row.get, CONTEXT)])
        prompt = _hash([question.hex(), objects_asked, list(media_keys)])
        texts = _texts(replies)
        reply = _hash([texts, objects_answered])
        # Plain text, as for pre-training, answers nothing.
        teaches_reply &= bool(media_keys) or any(message["role"] != "system" for message in asked)
        is_text = teaches_reply and bool(replies) and replies[-1]["role"] == "assistant"
        shown = " ".join(text for _, text in texts)
        if boxes := objects_answered["bbox"]:
            shown = str(boxes)
        return cls(
            whole=_hash([prompt.hex(), reply.hex(), *map(row.get, OTHER_SIDES)]),
            prompt=prompt,
            question=question,
            reply=reply if teaches_reply and replies else b"",
            start=shown if len(shown) <= QUOTED else f"{shown[:QUOTED]}...",
            form=Form.of(texts[-1][1]) if is_text else None,
            has_media=bool(media_keys),
        )


def _hash(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value, default=repr).encode(), digest_size=12).digest()


def _texts(messages: Iterable[Message]) -> list[tuple[str, str]]:
    return [(message["role"], str(message.get("content")).strip()) for message in messages]


def _divide_objects(objects: Record, asked: Sequence[Message]) -> tuple[Record, Record]:
    """The names and boxes that the prompt's tags take, and those that are left for the reply."""
    text = "".join(str(message.get("content")) for message in asked)
    before, after = {}, {}
    for key, tag in (("ref", "<ref-object>"), ("bbox", "<bbox>")):
        values = list(objects.get(key) or [])
        before[key], after[key] = values[: text.count(tag)], values[text.count(tag) :]
    return before, after


class LabelledRow(NamedTuple):
    split: str
    origin: Origin
    label: Label


def label_warnings(rows: Iterable[LabelledRow]) -> Iterator[RowError]:
    """The warnings about the rows' labels, each at its row."""
    # Sampling and mixing draw one row several times, which is no repeat in the data.
    distinct = sorted(set(rows), key=lambda row: (row.split, row.origin.file, row.origin.line, row.label.whole))
    yield from _repeats(distinct)
    yield from _conflicts(distinct)
    yield from _broken_forms(distinct)


def _repeats(rows: Sequence[LabelledRow]) -> Iterator[RowError]:
    firsts: dict[tuple[str, bytes], Origin] = {}
    for split, origin, label in rows:
        if (first := firsts.setdefault((split, label.whole), origin)) != origin:
            remedy = "Remove one, unless it is meant to count twice."
            yield RowError("repeated_row", f"The row repeats {first}.", remedy, origin)
        # A row with media is named by the search for shared media.
        if split == "validation" and not label.has_media and (trained := firsts.get(("training", label.whole))):
            yield leak("The row is also in the training set", trained, origin)


def _conflicts(rows: Sequence[LabelledRow]) -> Iterator[RowError]:
    """Nothing says which of two replies is right, so each row with that prompt is named."""
    firsts: dict[bytes, LabelledRow] = {}
    others: dict[bytes, LabelledRow] = {}
    replied = [row for row in rows if row.label.reply]
    for row in replied:
        if firsts.setdefault(row.label.prompt, row).label.reply != row.label.reply:
            others.setdefault(row.label.prompt, row)
    for _, origin, label in replied:
        if label.prompt in others:
            first = firsts[label.prompt]
            other = others[label.prompt] if first.label.reply == label.reply else first
            detail = f"The reply is {label.start!r}, and {other.origin} answers the same prompt {other.label.start!r}."
            yield RowError("conflicting_replies", detail, "Mend the wrong one, unless both are right.", origin)


def _broken_forms(rows: Sequence[LabelledRow]) -> Iterator[RowError]:
    """A reply is compared with those to the same question, or if that is rare, with its file's other rare ones."""
    formed = [(origin, label.question, label.form) for _, origin, label in rows if label.form]
    asked = Counter(question for _, question, _ in formed)
    peers: dict[Hashable, list[tuple[Origin, Form]]] = defaultdict(list)
    for origin, question, form in formed:
        peers[question if asked[question] >= FEWEST_ROWS else origin.file].append((origin, form))
    for key, members in peers.items():
        odd = odd_forms(Counter(form for _, form in members), one_question=key in asked)
        for origin, form in members:
            if form in odd:
                yield RowError("odd_reply", odd[form], "Mend it, or the model learns both forms.", origin)
