"""What to score, on which rows, and how."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from swift_ext.errors import SetupError

_SAMPLE = "Write --dataset FILE#N to score N rows."
_STORED = "Store its replies with `swift infer`, and score that file with --predictions."
_ALL_ROWS = "Every row of --dataset is read in order, and one that fails counts as wrong."
_REPLIES = "--json holds every reply."
REFUSED = {
    "val_dataset": "Give the rows with --dataset.",
    **dict.fromkeys(("val_dataset_sample", "split_dataset_ratio"), _SAMPLE),
    **dict.fromkeys(("infer_backend", "vllm", "sglang", "lmdeploy", "merge_lora", "structured_outputs_regex"), _STORED),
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
    max_batch_size: int = 16
    fresh: bool = False

    def __post_init__(self) -> None:
        if not self.dataset or not (self.adapters or self.model or self.predictions):
            raise SetupError("Give --dataset, and --adapters, --model or --predictions.")
        if self.predictions and (self.adapters or self.model or self.control or self.against == "base"):
            raise SetupError(
                "--predictions runs no model, so it takes no --adapters, --model, --control or --against base."
            )
        if self.box_scale and not self.predictions:
            raise SetupError("--box_scale is for --predictions. A model's own scale is known.")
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
