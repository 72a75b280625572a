"""What to label, and how sure its answers must be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from swift_ext.errors import SetupError
from swift_ext.forms import ReplyForm


@dataclass(frozen=True)
class LabelOptions:
    """Each field is the argument of `swift-ext label` that has its name."""

    sources: Sequence[str]
    output: str
    adapters: str | None = None
    model: str | None = None
    question: Sequence[str] = ()
    choices: Sequence[str] = ()
    schema: str | None = None
    calibrate: Sequence[str] = ()
    accuracy: float | None = None
    metric: str | None = None
    max_batch_size: int = 16
    fresh: bool = False

    @cached_property
    def form(self) -> ReplyForm | None:
        return ReplyForm.of_flags(self.choices, self.schema)

    def __post_init__(self) -> None:
        if not (self.sources and (self.adapters or self.model)):
            raise SetupError("Give a folder or a file of rows to label, and --adapters or --model.")
        if not self.output.lower().endswith((".csv", ".jsonl")):
            raise SetupError(f"--output is {self.output}. Give a name that ends in .csv or .jsonl.")
        if not all(question.strip() for question in self.question) or len(set(self.question)) < len(self.question):
            raise SetupError("A --question is empty, or is given twice.")
        if bool(self.calibrate) != (self.accuracy is not None):
            raise SetupError("--calibrate and --accuracy go together, as in --calibrate val.jsonl --accuracy 0.98.")
        if self.accuracy is not None and not 0 < self.accuracy < 1:
            raise SetupError(f"--accuracy is {self.accuracy:g}. Give a share above 0 and below 1, such as 0.98.")
        if self.metric and not self.calibrate:
            raise SetupError("--metric would do nothing without --calibrate.")
        if self.max_batch_size < 1:
            raise SetupError("--max_batch_size must be 1 or more.")
        ReplyForm.of_flags(self.choices, self.schema)
