"""What to score, on which rows, and how."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from swift_ext.errors import SetupError
from swift_ext.forms import ReplyForm
from swift_ext.settings import positive

USAGE = "Give --dataset, and --adapters, --model or --predictions, or a server with --endpoint."
_SAMPLE = "Write --dataset FILE#N to score N rows."
_STORED = "Store its replies with `swift infer`, and score that file with --predictions."
_ALL_ROWS = "Every row of --dataset is read in order, and one that fails counts as wrong."
_REPLIES = "--json holds every reply."
REFUSED = {
    "val_dataset": "Give the rows with --dataset.",
    **dict.fromkeys(("val_dataset_sample", "split_dataset_ratio"), _SAMPLE),
    **dict.fromkeys(("infer_backend", "vllm", "sglang", "lmdeploy", "merge_lora"), _STORED),
    **dict.fromkeys(("result_path", "write_batch_size", "stream", "logprobs", "top_logprobs"), _REPLIES),
    **dict.fromkeys(("load_data_args", "cached", "interleave_prob"), _ALL_ROWS),
}
"""Flags of `swift infer` that would do nothing here, by their name or its first word, each with what to do instead."""


@dataclass(frozen=True)
class ScoreOptions:
    """Each field is the flag of `swift-ext score` that has its name."""

    dataset: Sequence[str]
    adapters: Sequence[str] = ()
    model: Sequence[str] = ()
    predictions: Sequence[str] = ()
    metric: Sequence[str] = ()
    against: str | None = None
    control: Literal["blank"] | None = None
    by: Sequence[str] = ()
    box_scale: str | None = None
    choices: Sequence[str] = ()
    schema: str | None = None
    no_worse_than: float | None = None
    corpus: Sequence[str] = ()
    endpoint: str | None = None
    served_model_name: str | None = None
    max_requests: int | None = None
    timeout: float | None = None
    max_batch_size: int = 16
    fresh: bool = False

    @property
    def runs_a_model(self) -> bool:
        return bool(self.adapters or self.model)

    @cached_property
    def form(self) -> ReplyForm | None:
        return ReplyForm.of_flags(self.choices, self.schema)

    def __post_init__(self) -> None:
        if not self.dataset or not (self.runs_a_model or self.predictions or self.endpoint):
            raise SetupError(USAGE)
        needing_a_model = self.control or self.against == "base" or self.corpus
        if self.predictions and (self.runs_a_model or self.endpoint or needing_a_model or self.form):
            raise SetupError(
                "--predictions runs no model, so it takes no --adapters, --model, --control or --against base, "
                "and no --endpoint, --choices, --schema or --corpus."
            )
        if self.endpoint and not self.runs_a_model and (needing_a_model or self.against):
            raise SetupError("--against, --control and --corpus need --adapters or --model beside --endpoint.")
        if self.form and self.form.choices and self.endpoint:
            raise SetupError("A server cannot score --choices. Leave them out, or give a --schema with an enum.")
        for name in ("served_model_name", "max_requests", "timeout"):
            if getattr(self, name) is not None and not self.endpoint:
                raise SetupError(f"--{name} would do nothing without --endpoint.")
        for name in ("max_requests", "timeout"):
            if getattr(self, name) is not None:
                positive(f"--{name}", getattr(self, name))
        if self.no_worse_than is not None and not (self.against and 0 <= self.no_worse_than < 1):
            raise SetupError("--no_worse_than needs --against, and takes a share: 0.02 is two points.")
        if self.box_scale and self.runs_a_model:
            raise SetupError("--box_scale is for --predictions and --endpoint. A model's own scale is known.")
        if self.max_batch_size < 1:
            raise SetupError("--max_batch_size must be 1 or more.")


def is_idle(name: str) -> bool:
    """Whether a flag of `swift infer` does nothing in a command that runs a model over every row, in its own way."""
    return _remedy(name) is not None


def _remedy(name: str) -> str | None:
    return REFUSED.get(name) or REFUSED.get(name.partition("_")[0])


def refuse_idle_flags(words: Sequence[str]) -> None:
    """Raise a `SetupError` for a flag of `swift infer` that scoring would ignore."""
    for word in words:
        if not word.startswith("--"):
            continue
        flag = word.partition("=")[0]
        name = flag.removeprefix("--").replace("-", "_")
        if remedy := _remedy(name):
            raise SetupError(f"`swift-ext score` does not take {flag}. {remedy}")
