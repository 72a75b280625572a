"""The metrics by name, ours and users' own."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from swift_ext.errors import SetupError
from swift_ext.metrics import boxes, calls, fields, lengths, retrieval, text, votes
from swift_ext.metrics.intervals import Score, summarise
from swift_ext.metrics.reference import Reference
from swift_ext.metrics.replies import BOXED, unboxed, without_reasoning
from swift_ext.metrics.tally import MAIN, Share, Tally

Measure = Callable[[str, Reference], float | Share | Tally | None]
Given = Reference | str | Sequence[object] | Mapping[str, Any]
"""An answer, several answers, or a dataset row."""
M = TypeVar("M", bound=Measure)

_ONLY_BOXED = re.compile(r"\$*\\boxed\{((?!\\boxed).)*\}\$*", re.DOTALL)


@dataclass(frozen=True)
class Metric:
    """A way to compare a reply with a reference."""

    name: str
    measure: Measure
    higher_is_better: bool = True
    own_reward: Callable[[Tally], float] | None = None
    """Where a row's plain value would be a reward that is easy to cheat."""
    best: Callable[[Reference], float] = lambda _: 1.0
    """The highest reward that a row allows."""
    transcribes: bool = False
    """Whether it compares whole texts, in which a `\\boxed{}` may be just another formula."""

    @property
    def is_built_in(self) -> bool:
        return self in _BUILT_IN

    def tally(self, reply: str | None, reference: Reference) -> Tally:
        """What one row adds to the score. A `reply` of None is a row that failed, which is wrong throughout."""
        answer = without_reasoning(reply or "")
        if len(answer) > lengths.MOST_CHARACTERS:
            reply, answer = None, ""
        if self.transcribes and BOXED in reference.written and not _ONLY_BOXED.fullmatch(reference.written):
            result = self.measure(answer, replace(reference, answers=(reference.written,)))
        else:
            result = self.measure(unboxed(answer), reference)
        if result is None or isinstance(result, dict):
            tally = dict(result or {})
        else:
            tally = {MAIN: Share(*result) if isinstance(result, tuple) else Share(float(result))}
        if not all(math.isfinite(number) for share in tally.values() for number in share):
            raise SetupError(f"The metric {self.name} gave {result!r}. Return a finite number, or None to pass.")
        if reply is None and tally:
            tally[MAIN] = self.wrong(tally[MAIN].total)
        return tally

    def tallies(self, replies: Sequence[str | None], references: Sequence[Reference | None]) -> list[Tally]:
        """Each row's tally. A row without a reference is wrong, and weighs as much as the others do on average."""
        if len(replies) != len(references):
            raise ValueError(f"There are {len(replies)} replies for {len(references)} references.")
        found = [
            None if truth is None else self.tally(reply, truth)
            for reply, truth in zip(replies, references, strict=True)
        ]
        totals = [tally[MAIN].total for tally in found if tally] or [1]
        return [{MAIN: self.wrong(sum(totals) / len(totals))} if tally is None else tally for tally in found]

    def wrong(self, total: float) -> Share:
        """The share of a row that has nothing right."""
        return Share(0 if self.higher_is_better else max(total, 1), total)

    def reward_of(self, reply: str, reference: Reference) -> float | None:
        """One reply's reward. One that is too long to compare gets 0, even where there is nothing to find."""
        reward = self.reward(self.tally(reply, reference))
        if reward and len(reply) > lengths.MOST_CHARACTERS and len(without_reasoning(reply)) > lengths.MOST_CHARACTERS:
            return 0.0
        return reward

    def reward(self, tally: Tally) -> float | None:
        """One row's result, where higher is better: an error rate becomes 1 minus it, and at least 0."""
        if not tally:
            return None
        if self.own_reward and len(tally) > 1:
            return self.own_reward(tally)
        amount, total = tally[MAIN]
        value = amount / (total or 1)
        return value if self.higher_is_better else max(0.0, 1 - value)


def _of_answers(measure: Callable[[str, Sequence[str]], float | Share | Tally]) -> Measure:
    def of_texts(reply: str, reference: Reference) -> float | Share | Tally:
        if not reference.calls:
            return measure(reply, reference.answers)
        # Each family has its own notation for the same call.
        answers = [_spelled(each.calls) or each.text for each in reference.each]
        return measure(_spelled(calls.read_calls(reply)) or reply, answers)

    return of_texts


def _spelled(found: Sequence[calls.Call]) -> str:
    return "\n".join(map(str, found))


def _json(reply: str, reference: Reference) -> Tally:
    return fields.json_fields(reply, reference.answers)


def _vqa(reply: str, reference: Reference) -> float:
    return votes.accuracy(reply, reference.votes or reference.answers)


def _iou(reply: str, reference: Reference) -> Tally:
    tallies = []
    for each in reference.each:
        if each.boxes or each.nothing_to_find:
            tallies.append(boxes.overlap(each.places(reply).boxes, each.boxes))
    return max(tallies, key=boxes.overlap_reward, default={})


def _point(reply: str, reference: Reference) -> Tally:
    tallies = []
    for each in reference.each:
        if each.targets or each.nothing_to_find:
            # Two pairs of numbers are two points, unless that makes too many and they can be a box.
            found = each.places(reply, pairs_are_points=True).all
            if each.boxes and len(found) > len(each.targets):
                found = each.places(reply).all
            tallies.append(boxes.pointing(found, each.targets))
    return max(tallies, key=_value, default={})


def _call(reply: str, reference: Reference) -> Tally:
    found = calls.read_calls(reply)
    return max(
        (calls.compare_calls(found, each.calls) for each in reference.each if each.calls), key=_value, default={}
    )


def _value(tally: Tally) -> float:
    return tally[MAIN].amount / tally[MAIN].total


_BUILT_IN = (
    Metric("exact", _of_answers(text.exact)),
    Metric("anls", _of_answers(text.anls)),
    Metric("cer", _of_answers(text.cer), higher_is_better=False, transcribes=True),
    Metric("wer", _of_answers(text.wer), higher_is_better=False, transcribes=True),
    Metric("vqa", _vqa, best=lambda reference: votes.best_accuracy(reference.votes or reference.answers)),
    Metric("relaxed", _of_answers(text.relaxed)),
    Metric("json", _json),
    Metric("iou", _iou, own_reward=boxes.overlap_reward),
    Metric("point", _point),
    Metric("call", _call),
)
_METRICS = {metric.name: metric for metric in _BUILT_IN}


def names() -> list[str]:
    """The metrics of replies that `get` knows."""
    return list(_METRICS)


def get(name: str) -> Metric:
    """The metric called `name`, or a `SetupError` that lists those there are."""
    if name not in _METRICS:
        raise SetupError(
            f"There is no metric {name!r} for replies. Choose from {', '.join(_METRICS)}, or register your own with "
            "swift_ext.metrics.register in a file given to --external_plugins."
        )
    return _METRICS[name]


def register(name: str, *, higher_is_better: bool = True) -> Callable[[M], M]:
    """A decorator that makes `function(reply, reference)` the metric `name`.

    It returns a number from 0 to 1, which is averaged over rows; or a `Share`, whose two sides are summed; or None
    where it does not apply to the row.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.@-]*", name):
        raise SetupError(f'{name!r} is no name for a metric. Write @register("my_metric").')
    if name in (retrieval.NAME, *(metric.name for metric in _BUILT_IN)):
        raise SetupError(f"The metric {name} is built in. Give yours another name.")

    def add(measure: M) -> M:
        _METRICS[name] = Metric(name, measure, higher_is_better)
        return measure

    return add


def score(
    name: str, replies: Sequence[str | None], references: Sequence[Given], groups: Sequence[Hashable] | None = None
) -> Score:
    """The metric over all rows. Rows with equal `groups`, such as those about one image, are one draw."""
    result = summarise(get(name).tallies(replies, [Reference.of(each) for each in references]), groups)
    if result is None:
        raise ValueError(f"The metric {name} applies to none of the {len(references)} references.")
    return result


def reward(name: str, reply: str, reference: Given) -> float | None:
    """One reply's result from 0 to 1, where higher is better. None if the metric does not apply to the row."""
    return get(name).reward_of(reply, Reference.of(reference))
