"""The metrics by name, ours and users' own."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from swift_ext.errors import SetupError
from swift_ext.metrics import boxes, fields, retrieval, text
from swift_ext.metrics.intervals import Score, summarise
from swift_ext.metrics.reference import Reference
from swift_ext.metrics.tally import MAIN, Share, Tally

Measure = Callable[[str, Reference], float | Share | Tally | None]
Given = Reference | str | Sequence[str] | Mapping[str, Any]
"""An answer, several answers, or a dataset row."""
M = TypeVar("M", bound=Measure)


@dataclass(frozen=True)
class Metric:
    """A way to compare a reply with a reference."""

    name: str
    measure: Measure
    higher_is_better: bool = True
    own_reward: Callable[[Tally], float] | None = None
    """Where a row's plain value would be a reward that is easy to cheat."""

    def tally(self, reply: str | None, reference: Reference) -> Tally:
        """What one row adds to the score. A `reply` of None is a row that failed, which is wrong throughout."""
        result = self.measure(text.final_answer(reply or ""), reference)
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
    return lambda reply, reference: measure(reply, reference.answers)


def _iou(reply: str, reference: Reference) -> Tally:
    return boxes.overlap(reference.match(reply), reference.boxes)


_BUILT_IN = (
    Metric("exact", _of_answers(text.exact)),
    Metric("anls", _of_answers(text.anls)),
    Metric("cer", _of_answers(text.cer), higher_is_better=False),
    Metric("wer", _of_answers(text.wer), higher_is_better=False),
    Metric("json", _of_answers(fields.json_fields)),
    Metric("iou", _iou, own_reward=boxes.overlap_reward),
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
    metric = get(name)
    return metric.reward(metric.tally(reply, Reference.of(reference)))
