"""Which rows to rank, and by which model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from swift_ext.errors import SetupError

USAGE = "Give a run's folder, or --adapters or --model together with --dataset."


@dataclass(frozen=True)
class AuditOptions:
    """Each field is the argument of `swift-ext audit` that has its name."""

    run: str | None = None
    adapters: str | None = None
    model: str | None = None
    dataset: Sequence[str] = ()
    top: int = 30
    max_batch_size: int = 16

    def __post_init__(self) -> None:
        if self.run and self.adapters:
            raise SetupError("A run's folder stands for its last checkpoint. Give it or --adapters, and not both.")
        if not self.run and not (self.dataset and (self.adapters or self.model)):
            raise SetupError(USAGE)
        if min(self.top, self.max_batch_size) < 1:
            raise SetupError("--top and --max_batch_size must be 1 or more.")
